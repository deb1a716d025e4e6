//! The mailbox and the rings, as typed views of guest memory.
//!
//! The ABI's views carry no lifetime. So each is stored here beside the mapping under it, and is
//! lent out only in ways that cannot yield a copy.
#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::os::fd::BorrowedFd;

use kernel_verbs_abi::completion::{self, BadIndex, Entry, RingFlags};
use kernel_verbs_abi::mailbox::{MAILBOX_BYTES, MAILBOX_LINES, Mailbox};
use kernel_verbs_abi::shared::{LINE_BYTES, SharedLines};
use kernel_verbs_abi::submission::{self, Form, Head, MAX_PAYLOAD_WORDS};
use kernel_verbs_abi::{CONTROL_BYTES, RingMemory};
use univerbs_device::Mapping;

pub(crate) type SubmissionRing = Mapped<submission::Consumer<SharedLines>>;
pub(crate) type CompletionRing = Mapped<completion::Producer<SharedLines>>;

/// A view of guest memory, and the mapping that keeps it valid.
///
/// No view is `Clone`, so a shared reference cannot be turned into one that outlives the mapping.
/// An exclusive reference could be swapped with another, and so is never given out.
pub(crate) struct Mapped<T> {
    view: T,
    _mapping: Mapping,
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.view
    }
}

impl Mapped<Mailbox> {
    /// `file` is sealed, and as long as a mailbox.
    pub fn mailbox(file: BorrowedFd<'_>) -> io::Result<Self> {
        let mapping = Mapping::of_extents(file, &[(0, MAILBOX_BYTES)])?;
        // SAFETY: the mapping starts on a page and has this many lines. It is stored with the view.
        let lines = unsafe { SharedLines::new(mapping.start(), MAILBOX_LINES) };
        Ok(Self { view: Mailbox::new(lines), _mapping: mapping })
    }
}

impl<T> Mapped<T> {
    /// Makes one `end` of the ring that fills `mapping`, if that has `lines` cache lines of slots.
    fn ring(mapping: Mapping, lines: usize, end: fn(RingMemory<SharedLines>) -> T) -> Option<Self> {
        let fits = mapping.len() == CONTROL_BYTES + lines * LINE_BYTES && lines.is_power_of_two();
        if !fits || !mapping.start().addr().get().is_multiple_of(LINE_BYTES) {
            return None;
        }
        // SAFETY: size and alignment were just checked. The memory goes into the view and nowhere
        // else, and the mapping is stored with the view.
        let memory = unsafe { RingMemory::at(mapping.start(), lines) };
        Some(Self { view: end(memory), _mapping: mapping })
    }
}

impl SubmissionRing {
    pub fn new(mapping: Mapping, lines: usize) -> Option<Self> {
        Self::ring(mapping, lines, submission::Consumer::new)
    }

    #[inline(always)]
    pub fn take(&mut self, form: &Form, payload: &mut [u64; MAX_PAYLOAD_WORDS]) -> Option<Head> {
        self.view.take(form, payload)
    }
}

impl CompletionRing {
    pub fn new(mapping: Mapping, lines: usize) -> Option<Self> {
        Self::ring(mapping, lines, completion::Producer::new)
    }

    #[inline(always)]
    pub fn room(&mut self) -> Result<u64, BadIndex> {
        self.view.room()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        self.view.push(entry);
    }

    pub fn unread(&mut self) -> Result<Vec<Entry>, BadIndex> {
        Ok(self.view.unread()?.collect())
    }

    pub fn set_flags(&mut self, flags: RingFlags) {
        self.view.set_flags(flags);
    }
}
