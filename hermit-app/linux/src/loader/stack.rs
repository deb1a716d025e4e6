//! The first thread's stack, with the program's arguments, its environment and the auxiliary vector.

use alloc::string::String;
use alloc::vec;

use zerocopy::IntoBytes;

use crate::errno::Result;
use crate::memory::{Backing, END, Protection, Region, SPACE};
use crate::system::STACK_BYTES;
use crate::user;

/// It is filled from the top down.
pub struct Stack {
    pointer: usize,
}

impl Stack {
    pub fn new(protection: Protection) -> Result<Self> {
        let addresses = END - STACK_BYTES..END;
        SPACE.lock().map(Region { addresses, protection, backing: Backing::Zeros })?;
        Ok(Self { pointer: END - size_of::<usize>() })
    }

    /// Adds `bytes` with a zero behind them, and gives their address.
    pub fn push_string(&mut self, bytes: &[u8]) -> Result {
        self.pointer -= bytes.len() + 1;
        user::write_bytes(self.pointer, bytes).map(|()| self.pointer)
    }

    /// Adds what the program finds at its stack pointer, and gives that.
    pub fn finish(
        mut self,
        arguments: &[&str],
        environment: &[String],
        auxiliary: &[(u32, usize)],
    ) -> Result {
        // Programs that change their title count on the strings lying in this order.
        let variables = environment.iter().map(String::as_str);
        let mut words = vec![];
        for string in arguments.iter().copied().chain(variables).rev() {
            words.push(self.push_string(string.as_bytes())?);
        }
        words.push(arguments.len());
        words.reverse();
        // Each of the three lists ends with zeros.
        words.insert(1 + arguments.len(), 0);
        words.push(0);
        words.extend(auxiliary.iter().flat_map(|&(key, value)| [key as usize, value]));
        words.extend([0, 0]);

        let pointer = (self.pointer - words.as_bytes().len()) & !15;
        user::write(pointer, &words[..]).map(|()| pointer)
    }
}
