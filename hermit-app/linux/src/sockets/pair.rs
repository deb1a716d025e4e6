//! The connected Unix sockets of `socketpair`.

use linux_raw_sys::net::{SHUT_RD, SHUT_WR};

use crate::errno::Result;
use crate::files::{Object, PipeEnd, Ready, Transfer};

/// One of the two.
pub struct Pair {
    input: PipeEnd,
    output: PipeEnd,
}

impl Pair {
    pub fn new() -> [Self; 2] {
        let ([first_input, second_output], [second_input, first_output]) =
            (PipeEnd::pair(), PipeEnd::pair());
        [
            Self { input: first_input, output: first_output },
            Self { input: second_input, output: second_output },
        ]
    }

    pub fn shut_down(&self, how: u32) {
        if how != SHUT_WR {
            self.input.close();
        }
        if how != SHUT_RD {
            self.output.close();
        }
    }
}

impl Object for Pair {
    fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        self.input.read(buffer, how)
    }

    fn write(&self, bytes: &[u8], how: Transfer) -> Result {
        self.output.write(bytes, how)
    }

    fn ready(&self) -> Ready {
        let (input_has_ended, output_has_ended) = (self.input.is_broken(), self.output.is_broken());
        (self.input.ready() | self.output.ready()) & (Ready::IN | Ready::OUT)
            | (Ready::IN | Ready::READ_HANG_UP).when(input_has_ended)
            | Ready::OUT.when(output_has_ended)
            | Ready::HANG_UP.when(input_has_ended && output_has_ended)
    }

    fn edges(&self, events: Ready) -> u64 {
        self.input.edges(events) + self.output.edges(events)
    }

    fn readable_bytes(&self) -> Result {
        self.input.readable_bytes()
    }
}
