//! The only code of soft0 that touches guest memory.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use univerbs_device::{Mapping, Opcode, copy_racing};

use crate::port::MAX_SGE;

/// Bytes that stay mapped for `'a`.
#[derive(Clone, Copy)]
pub struct Span<'a, const WRITABLE: bool> {
    start: *mut u8,
    length: usize,
    lifetime: PhantomData<&'a ()>,
}

pub type Source<'a> = Span<'a, false>;
pub type Sink<'a> = Span<'a, true>;
/// A checked scatter/gather list, without its empty entries.
pub type Spans<'a, const WRITABLE: bool> = heapless::Vec<Span<'a, WRITABLE>, MAX_SGE>;

impl<'a, const WRITABLE: bool> Span<'a, WRITABLE> {
    /// The `length` bytes at `offset`, if they lie inside.
    #[inline(always)]
    pub fn within(mapping: &'a Mapping, offset: u64, length: u64) -> Option<Self> {
        (offset.checked_add(length)? <= mapping.len() as u64).then(|| Self {
            start: mapping.as_ptr().wrapping_add(offset as usize),
            length: length as usize,
            lifetime: PhantomData,
        })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }
}

impl<'a> Source<'a> {
    #[inline(always)]
    pub fn of(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), length: bytes.len(), lifetime: PhantomData }
    }
}

impl Sink<'_> {
    /// Runs the atomic `opcode` on the span, if that is an aligned word. Returns the old value.
    #[inline(always)]
    pub fn update(self, opcode: Opcode, compare_add: u64, swap: u64) -> Option<u64> {
        let word =
            Some(self.start.cast::<u64>()).filter(|word| self.length == 8 && word.is_aligned())?;
        // SAFETY: the word is mapped and aligned, and this thread makes no other access meanwhile.
        let word = unsafe { AtomicU64::from_ptr(word) };
        let (Ok(old) | Err(old)) = match opcode {
            Opcode::COMPARE_SWAP => word.compare_exchange(compare_add, swap, SeqCst, SeqCst),
            _ => Ok(word.fetch_add(compare_add, SeqCst)),
        };
        Some(old)
    }
}

/// The parts of `spans` from `offset` on.
#[inline(always)]
fn skip<const W: bool>(
    spans: &[Span<'_, W>],
    mut offset: usize,
) -> impl Iterator<Item = (*mut u8, usize)> {
    spans.iter().filter_map(move |span| {
        let skipped = offset.min(span.length);
        offset -= skipped;
        (skipped < span.length).then(|| (span.start.wrapping_add(skipped), span.length - skipped))
    })
}

/// Copies all of `from`, if it is not empty and `to` has room. The last byte becomes visible last.
#[inline(always)]
pub fn copy_whole(from: Source<'_>, to: Sink<'_>) -> Option<()> {
    // SAFETY: the length is not zero, and lies within both spans.
    (1..=to.length)
        .contains(&from.length)
        .then(|| unsafe { copy_piece(from.start, to.start, from.length) })
}

/// Copies `range` of the message in `from` to the same place in `to`, moved on by `shift` bytes.
/// It stops early if either list ends. The last byte becomes visible last.
pub fn copy(from: &[Source<'_>], to: &[Sink<'_>], range: Range<usize>, shift: usize) {
    let (mut sources, mut sinks) = (skip(from, range.start), skip(to, range.start + shift));
    let (mut source, mut sink, mut left) = (sources.next(), sinks.next(), range.len());
    while let (Some((from, available)), Some((to, room)), 1..) = (source, sink, left) {
        let length = left.min(available).min(room);
        // SAFETY: `skip` gives no empty part, and `length` is within both.
        unsafe { copy_piece(from, to, length) };
        left -= length;
        source = if length < available {
            Some((from.wrapping_add(length), available - length))
        } else {
            sources.next()
        };
        sink = if length < room {
            Some((to.wrapping_add(length), room - length))
        } else {
            sinks.next()
        };
    }
}

/// Copies so that a guest which sees the last byte finds all the others.
///
/// # Safety
/// `length` is not zero, and that many bytes are readable at `from` and writable at `to`.
#[inline(always)]
unsafe fn copy_piece(from: *const u8, to: *mut u8, length: usize) {
    macro_rules! copy_one {
        ($atomic:ty) => {{
            let value = <$atomic>::from_ptr(from.cast_mut().cast()).load(Relaxed);
            <$atomic>::from_ptr(to.cast()).store(value, Release);
        }};
    }
    // SAFETY: the caller vouches for both ranges, each atomic is aligned, and the source is only
    // loaded. A guest that changes either range meanwhile can garble only its own message.
    unsafe {
        // One store where that will do: a guest that spins on the line takes it back between two.
        match (length, (from.addr() | to.addr()) & (length - 1)) {
            (1, _) => copy_one!(AtomicU8),
            (2, 0) => copy_one!(AtomicU16),
            (4, 0) => copy_one!(AtomicU32),
            (8, 0) => copy_one!(AtomicU64),
            _ => {
                let last = length - 1;
                // Read first, in case the ranges overlap.
                let byte = AtomicU8::from_ptr(from.add(last).cast_mut()).load(Relaxed);
                copy_racing(from, to, last);
                AtomicU8::from_ptr(to.add(last)).store(byte, Release);
            }
        }
    }
}
