//! The payloads of `--verify`. Each message is a stretch of one fixed random sequence, and starts
//! at another place in it than the messages around it.

use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::Region;
use kernel_verbs::time::Instant;

use crate::failure::{Result, fail};

/// How many places a message can start at.
pub(crate) const SHIFTS: usize = 1021;
const CHUNK_BYTES: usize = 4096;

pub(crate) struct Pattern {
    bytes: Vec<u8>,
}

/// Where message `number` of QP `lane` starts.
#[inline(always)]
pub(crate) fn shift(lane: usize, number: u64) -> usize {
    ((number * 8 + lane as u64 * 97) % SHIFTS as u64) as usize
}

/// Where a message should be.
#[derive(Clone, Copy)]
pub(crate) struct Expected<'a> {
    pub region: &'a Region,
    pub offset: usize,
    pub length: usize,
    pub lane: usize,
    pub number: u64,
}

impl Pattern {
    /// For messages of up to `size` bytes.
    pub fn new(size: usize) -> Self {
        let mut bytes = alloc::vec![0; (size + SHIFTS).next_multiple_of(8)];
        let mut state = 0x756e_6976_6572_6273_u64;
        for word in bytes.as_chunks_mut().0 {
            state ^= state << 13;
            state ^= state >> 7;
            state ^= state << 17;
            *word = state.to_le_bytes();
        }
        bytes.truncate(size + SHIFTS);
        Self { bytes }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn message(&self, lane: usize, number: u64, length: usize) -> &[u8] {
        &self.bytes[shift(lane, number)..][..length]
    }

    /// A payload that no completion vouches for may still be landing, and gets `grace` to do so.
    pub fn check(&self, expected: Expected<'_>, grace: Duration) -> Result<()> {
        let Expected { region, offset, length, lane, number } = expected;
        let (mut found, mut deadline) = ([0; CHUNK_BYTES], None);
        for (index, wanted) in self.message(lane, number, length).chunks(CHUNK_BYTES).enumerate() {
            let (start, found) = (index * CHUNK_BYTES, &mut found[..wanted.len()]);
            loop {
                region.read(offset + start, found);
                if found == wanted {
                    break;
                } else if Instant::now() >= *deadline.get_or_insert_with(|| Instant::now() + grace)
                {
                    let at = found
                        .iter()
                        .zip(wanted)
                        .take_while(|(found, wanted)| found == wanted)
                        .count();
                    let (byte, found, wanted) = (start + at, found[at], wanted[at]);
                    fail!(
                        "--verify: byte {byte} of message {number} on QP {lane} is {found:#04x}, not {wanted:#04x}"
                    );
                }
                kernel_verbs::time::sleep_until(Duration::from_micros(100));
            }
        }
        Ok(())
    }
}

/// Each atomic adds one to its QP's word, so it finds its own number there.
pub(crate) fn check_atomic(found: u64, lane: usize, number: u64) -> Result<()> {
    if found != number {
        fail!("--verify: atomic {number} on QP {lane} found {found:#x}, not {number:#x}");
    }
    Ok(())
}
