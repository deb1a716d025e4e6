//! The mailbox and the rings, as typed views of guest memory.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;

use kernel_verbs_abi::mailbox::{MAILBOX_BYTES, MAILBOX_LINES, Mailbox};
use kernel_verbs_abi::shared::{LINE_BYTES, SharedLines};
use kernel_verbs_abi::{CONTROL_BYTES, RingMemory};
use univerbs_device::Mapping;

/// A view of guest memory, together with the mapping that keeps it valid.
///
/// The views are `Copy`; this crate never lets a copy outlive the whole.
#[derive(Debug)]
pub(crate) struct Mapped<T> {
    pub view: T,
    _mapping: Mapping,
}

impl Mapped<Mailbox> {
    /// `file` is sealed, and as long as a mailbox.
    pub fn mailbox(file: BorrowedFd<'_>) -> io::Result<Self> {
        let mapping = Mapping::of_extents(file, &[(0, MAILBOX_BYTES)])?;
        // SAFETY: the mapping is page-aligned, has this many lines, and is stored with the view.
        let lines = unsafe { SharedLines::new(mapping.start(), MAILBOX_LINES) };
        Ok(Self { view: Mailbox::new(lines), _mapping: mapping })
    }
}

impl<T> Mapped<T> {
    /// One end of the ring of `lines` cache lines that fills `mapping`.
    pub fn ring(
        mapping: Mapping,
        lines: usize,
        end: impl FnOnce(RingMemory<SharedLines>) -> T,
    ) -> Option<Self> {
        let fits = mapping.len() == CONTROL_BYTES + lines * LINE_BYTES;
        if !fits
            || !lines.is_power_of_two()
            || !mapping.start().addr().get().is_multiple_of(LINE_BYTES)
        {
            return None;
        }
        // SAFETY: size and alignment were just checked, and the mapping is stored with the view.
        Some(Self {
            view: end(unsafe { RingMemory::at(mapping.start(), lines) }),
            _mapping: mapping,
        })
    }
}
