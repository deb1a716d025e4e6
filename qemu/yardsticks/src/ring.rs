//! The bare ring: the least that any proxy must do for a message. The bare guest posts requests in
//! slots of 64 bytes, and this thread checks their ranges, copies the bytes and writes completions.
//! There are no QPs, keys or states, and nobody ever sleeps.
//!
//! Every entry starts with its number, counted from 1, which is written last.
//!
//! | ring | bytes | the words after the number |
//! |---|---|---|
//! | requests | 64 | operation, length, local address, remote address, inline data |
//! | receives | 64 | unused, length, local address |
//! | completions | 32 | the number of the request, or zero for a receive; length |

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};

use crate::machine::{Guest, MEASURING_TIME, Mode, Shared, beside, machine, microseconds};

// These are as in `bare.s`.
const SUBMISSIONS: usize = 0x11_0000;
const RECEIVES: usize = 0x12_0000;
const COMPLETIONS: usize = 0x13_0000;
const REGISTERED: Range<usize> = 0x14_0000..0x16_0000;
const SLOTS: usize = 1024;
const READ: u32 = 1;
const SEND: u32 = 2;
const INLINE: u32 = 4;
const SIGNALLED: u32 = 8;

/// A ring of entries of `WORDS` words.
struct Ring<'a, const WORDS: usize> {
    slots: &'a [[AtomicU32; WORDS]; SLOTS],
    count: u32,
}

impl<'a, const WORDS: usize> Ring<'a, WORDS> {
    fn at(ram: &'a Shared, address: usize) -> Self {
        Self { slots: ram.words()[address / 4..].as_chunks().0.first_chunk().unwrap(), count: 0 }
    }

    #[inline(always)]
    fn advance(&mut self) -> &'a [AtomicU32; WORDS] {
        let slot = &self.slots[self.count as usize % SLOTS];
        self.count = self.count.wrapping_add(1);
        slot
    }

    /// Waits for the next entry, and gives its first words.
    #[inline(always)]
    fn take<const N: usize>(&mut self) -> [u32; N] {
        let slot = self.advance();
        while slot[0].load(Acquire) != self.count {}
        std::array::from_fn(|index| slot[index].load(Relaxed))
    }

    #[inline(always)]
    fn complete(&mut self, id: u32, length: u32) {
        let slot = self.advance();
        slot[1].store(id, Relaxed);
        slot[2].store(length, Relaxed);
        slot[0].store(self.count, Release);
    }
}

struct Proxy<'a> {
    registered: &'a [AtomicU8],
    requests: Ring<'a, 16>,
    receives: Ring<'a, 16>,
    completions: Ring<'a, 8>,
    /// The next receive. It is fetched after a SEND, so that the following one need not wait for it.
    receive: Option<[u32; 4]>,
}

impl<'a> Proxy<'a> {
    /// The range check.
    #[inline(always)]
    fn memory(&self, address: u32, length: u32) -> &'a [AtomicU8] {
        &self.registered[(address as usize).wrapping_sub(REGISTERED.start)..][..length as usize]
    }

    #[inline(always)]
    fn serve_one(&mut self) {
        let [number, operation, length, local, remote, inline] = self.requests.take();
        let (from, to) = if operation & SEND != 0 {
            let [_, _, room, address] = self.receive.take().unwrap_or_else(|| self.receives.take());
            assert!(length <= room);
            (local, address)
        } else if operation & READ != 0 {
            (remote, local)
        } else {
            (local, remote)
        };
        let to = self.memory(to, length);
        if operation & INLINE != 0 {
            to.iter().zip(inline.to_le_bytes()).for_each(|(to, byte)| to.store(byte, Release));
        } else {
            let from = self.memory(from, length);
            to.iter().zip(from).for_each(|(to, from)| to.store(from.load(Relaxed), Release));
        }
        if operation & SEND != 0 {
            self.completions.complete(0, length);
        }
        if operation & SIGNALLED != 0 {
            self.completions.complete(number, length);
        }
        if operation & SEND != 0 {
            self.receive = Some(self.receives.take());
        }
    }
}

fn microseconds_per_request(guest: Guest, mode: Mode, batch: u32) -> f64 {
    let (command, ram) = machine(guest, mode);
    let mut proxy = Proxy {
        registered: &ram.bytes()[REGISTERED],
        requests: Ring::at(&ram, SUBMISSIONS),
        receives: Ring::at(&ram, RECEIVES),
        completions: Ring::at(&ram, COMPLETIONS),
        receive: None,
    };
    beside(command, || microseconds(MEASURING_TIME, batch, || proxy.serve_one()))
}

/// What `univerbs lat` would show, in µs: half a ping-pong, or a whole READ.
pub fn latency(guest: Guest, mode: Mode) -> f64 {
    microseconds_per_request(guest, mode, 100)
}

/// Millions of messages a second, with the benchmarks' default depths and signalling.
pub fn rate(guest: Guest, mode: Mode) -> f64 {
    1.0 / microseconds_per_request(guest, mode, 10_000)
}
