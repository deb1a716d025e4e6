//! Walking up a stack by the image's `.eh_frame`. The guest may have put anything on that stack.

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, LittleEndian, RegisterRule, UnwindContext, UnwindSection,
    UnwindTableRow, X86_64,
};
use anyhow::{Context, Result};
use elf::ElfBytes;
use hermit_app_abi::Frame;

use super::memory::Memory;

const MAX_FRAMES: usize = 256;

/// An address in the function of `frame`, and one in each call that leads to it.
pub fn callers(image: &[u8], memory: &Memory<'_>, mut frame: Frame) -> Result<Vec<u64>> {
    let elf = ElfBytes::<elf::endian::LittleEndian>::minimal_parse(image)?;
    let section = elf.section_header_by_name(".eh_frame")?.context("it has no .eh_frame")?;
    let table = EhFrame::new(elf.section_data(&section)?.0, LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.sh_addr);

    let (mut addresses, mut context) = (vec![frame.instruction], UnwindContext::new());
    while let &[.., address] = &addresses[..]
        && addresses.len() < MAX_FRAMES
    {
        let entry = table.fde_for_address(&bases, address, EhFrame::cie_from_offset);
        let was_interrupted = entry.as_ref().is_ok_and(|entry| entry.is_signal_trampoline());
        let row = entry
            .and_then(|entry| entry.unwind_info_for_address(&table, &bases, &mut context, address));
        let caller = match row {
            Ok(row) => step(row, memory, frame),
            // A call of a wild pointer, or a function in assembly such as `memcpy`.
            Err(_) if addresses.len() == 1 => step_out_of_leaf(memory, frame),
            Err(_) => None,
        };
        let Some(caller) = caller.filter(|caller| caller.instruction != 0) else { break };
        // A return address may already belong to the next line, or the next function.
        addresses.push(caller.instruction - u64::from(!was_interrupted));
        frame = caller;
    }
    Ok(addresses)
}

fn step(row: &UnwindTableRow<usize>, memory: &Memory<'_>, frame: Frame) -> Option<Frame> {
    let base = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => {
            frame.stack_pointer.wrapping_add_signed(offset)
        }
        CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => {
            frame.frame_pointer.wrapping_add_signed(offset)
        }
        _ => return None,
    };
    let saved = |register| match row.register(register) {
        RegisterRule::Offset(offset) => memory.word(base.wrapping_add_signed(offset)),
        _ => None,
    };
    Some(Frame {
        instruction: saved(X86_64::RA)?,
        stack_pointer: saved(X86_64::RSP).unwrap_or(base),
        frame_pointer: saved(X86_64::RBP).unwrap_or(frame.frame_pointer),
        ..frame
    })
}

fn step_out_of_leaf(memory: &Memory<'_>, frame: Frame) -> Option<Frame> {
    let instruction = memory.word(frame.stack_pointer)?;
    Some(Frame { instruction, stack_pointer: frame.stack_pointer.wrapping_add(8), ..frame })
}
