//! What the user is told when a signal ends the program.

use core::fmt;

use hermit_app::kernel::Context;

use super::types::name;
use crate::memory::{Fault, Protection, SPACE};
use crate::program;

/// A fault this close to the stack pointer is taken for an overflow of the stack.
const NEAR_THE_STACK: usize = 64 << 10;

pub struct Report {
    pub signal: u32,
    cause: Cause,
    instruction: usize,
    stack_pointer: usize,
}

pub(super) enum Cause {
    Sent,
    Exception(&'static str),
    Memory { fault: Fault, access: Protection, address: usize },
    NoRoomForHandler(u32),
    BadReturn,
}

impl Report {
    pub(super) fn new(signal: u32, cause: Cause, context: &Context) -> Self {
        Self {
            signal,
            cause,
            instruction: context.registers.rip,
            stack_pointer: context.registers.rsp,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { signal, instruction, stack_pointer, .. } = *self;
        write!(
            f,
            "{} was ended by {} at instruction {instruction:#x}",
            program::name(),
            name(signal)
        )?;
        if let Some(region) = SPACE.lock().regions().at(instruction)
            && let Some((file, offset)) = region.file_at(instruction)
        {
            write!(f, " ({} at offset {offset:#x})", file.path())?;
        }
        match self.cause {
            Cause::Sent => Ok(()),
            Cause::Exception(exception) => write!(f, ": {exception}"),
            Cause::NoRoomForHandler(signal) => {
                write!(f, ": the stack has no room for the handler of {}", name(signal))
            }
            Cause::BadReturn => f.write_str(": a signal handler returned to a damaged stack"),
            Cause::Memory { fault, access, address } => {
                let verb = match access {
                    Protection::WRITE => "write to",
                    Protection::EXECUTE => "execute",
                    _ => "read",
                };
                let is_near = access != Protection::EXECUTE
                    && address.abs_diff(stack_pointer) < NEAR_THE_STACK;
                let reason = match fault {
                    Fault::Unmapped | Fault::Protected if is_near => "the stack has overflowed",
                    Fault::Unmapped => "nothing is mapped there",
                    Fault::Protected => "the page's protection forbids it",
                    Fault::NotInFile => "the mapped file has no such page",
                    Fault::OutOfMemory => "the guest is out of memory; raise --memory",
                };
                write!(f, ": it cannot {verb} {address:#x}, because {reason}")
            }
        }
    }
}
