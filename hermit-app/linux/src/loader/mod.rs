//! Loading the program and its interpreter, as `execve` does. The interpreter, ld.so, loads the
//! libraries by itself.

mod object;
mod stack;
mod vdso;

use alloc::boxed::Box;
use alloc::string::String;
use core::arch::x86_64::__cpuid;

use hermit_app::kernel::{Context, VECTOR_BYTES, device_addresses};
use hermit_app_abi::linux::{AT_DOORBELL, AT_MAILBOX};
use linux_raw_sys::auxvec as aux;

pub use self::object::LoadError;
use self::object::{Object, PROGRAM_HEADER_BYTES};
use self::stack::Stack;
use crate::memory::{self, PAGE_BYTES};
use crate::program::USER;
use crate::system::fill_random;
use crate::time::CLOCK_TICKS_PER_SECOND;

/// Where a position-independent program goes, its interpreter and the vDSO. No run differs.
const PROGRAM: usize = hermit_app_abi::linux::PROGRAM_ADDRESS as usize;
const INTERPRETER: usize = 0x7f80_0000_0000;
const VDSO: usize = INTERPRETER - PAGE_BYTES;

/// Gives the state in which the first thread starts.
pub fn load(path: &str, arguments: &[&str], environment: &[String]) -> Result<Context, LoadError> {
    let program = Object::load(path.as_bytes(), PROGRAM)?;
    let interpreter = program.interpreter.as_deref().map(|path| {
        let name = String::from_utf8_lossy(path).into_owned();
        Object::load(path, INTERPRETER)
            .map_err(|error| LoadError::Interpreter(name, Box::new(error)))
    });
    let interpreter = interpreter.transpose()?;

    let (mailbox, doorbell) = device_addresses();
    memory::show_device_page(mailbox);
    memory::show_device_page(doorbell);
    vdso::map(VDSO)?;

    let mut stack = Stack::new(program.stack_protection)?;
    let mut random = [0; 16];
    fill_random(&mut random)?;
    let auxiliary = [
        (aux::AT_PHDR, program.headers),
        (aux::AT_PHENT, PROGRAM_HEADER_BYTES),
        (aux::AT_PHNUM, program.header_count),
        (aux::AT_ENTRY, program.entry),
        (aux::AT_BASE, interpreter.as_ref().map_or(0, |interpreter| interpreter.bias)),
        (aux::AT_EXECFN, stack.push_string(path.as_bytes())?),
        (aux::AT_PLATFORM, stack.push_string(b"x86_64")?),
        (aux::AT_RANDOM, stack.push_string(&random)?),
        (aux::AT_SYSINFO_EHDR, VDSO),
        (aux::AT_PAGESZ, PAGE_BYTES),
        (aux::AT_CLKTCK, CLOCK_TICKS_PER_SECOND),
        (aux::AT_HWCAP, __cpuid(1).edx as usize),
        // A signal's frame is the vector registers and less than 1 KiB more.
        (aux::AT_MINSIGSTKSZ, VECTOR_BYTES + 1024),
        (aux::AT_UID, USER as usize),
        (aux::AT_EUID, USER as usize),
        (aux::AT_GID, USER as usize),
        (aux::AT_EGID, USER as usize),
        (aux::AT_SECURE, 0),
        (AT_MAILBOX as u32, mailbox),
        (AT_DOORBELL as u32, doorbell),
    ];

    let mut context = Context::default();
    context.registers.rsp = stack.finish(arguments, environment, &auxiliary)?;
    context.registers.rip = interpreter.unwrap_or(program).entry;
    Ok(context)
}
