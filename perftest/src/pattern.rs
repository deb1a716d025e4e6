//! The payloads of `--verify`. Each message is a stretch of one fixed random sequence, and starts
//! at another offset in it than the messages around it.

use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::Region;
use kernel_verbs::time::Instant;

use crate::failure::{Result, fail};

/// How many offsets a message can start at.
pub(crate) const SHIFTS: usize = 1021;
const CHUNK_BYTES: usize = 4096;

/// The random sequence.
pub struct Pattern {
    bytes: Vec<u8>,
}

/// Where message `number` of the QP `qp_index` starts.
#[inline(always)]
pub fn shift(qp_index: usize, number: u64) -> usize {
    ((number * 8 + qp_index as u64 * 97) % SHIFTS as u64) as usize
}

/// Where a message should be.
#[derive(Clone, Copy)]
pub struct Expected<'a> {
    /// The memory that it went to.
    pub region: &'a Region,
    /// Where it starts there.
    pub offset: usize,
    /// How many of its bytes to compare.
    pub length: usize,
    /// Which QP carried it.
    pub qp_index: usize,
    /// How many messages that QP had carried before.
    pub number: u64,
}

impl Pattern {
    /// For messages of up to `size` bytes.
    pub(crate) fn new(size: usize) -> Self {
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

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The payload of message `number` of the QP `qp_index`.
    pub fn message(&self, qp_index: usize, number: u64, length: usize) -> &[u8] {
        &self.bytes[shift(qp_index, number)..][..length]
    }

    /// Compares a message with the pattern. A WRITE gives its target no completion, so its bytes
    /// may still be arriving: a mismatch counts only once `grace` has passed.
    pub fn check(&self, expected: Expected<'_>, grace: Duration) -> Result<()> {
        let Expected { region, offset, length, qp_index, number } = expected;
        let (mut found, mut deadline) = ([0; CHUNK_BYTES], None);
        for (index, wanted) in
            self.message(qp_index, number, length).chunks(CHUNK_BYTES).enumerate()
        {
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
                        "--verify: byte {byte} of message {number} on QP {qp_index} is {found:#04x}, not {wanted:#04x}"
                    );
                }
                kernel_verbs::time::sleep_until(Duration::from_micros(100));
            }
        }
        Ok(())
    }
}

/// Each atomic adds one to its QP's word, so it finds its own number there.
pub fn check_atomic(found: u64, qp_index: usize, number: u64) -> Result<()> {
    if found != number {
        fail!("--verify: atomic {number} on QP {qp_index} found {found:#x}, not {number:#x}");
    }
    Ok(())
}
