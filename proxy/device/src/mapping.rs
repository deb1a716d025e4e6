//! Guest memory in the proxy's address space. No reference to its bytes is ever formed.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use kernel_verbs_abi::PAGE_BYTES;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mremap, munmap};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Address space that is unmapped when its last [`Mapping`] goes.
#[derive(Debug)]
struct Reservation {
    start: NonNull<u8>,
    length: usize,
    /// Whether it is one mapping of consecutive pages of a file.
    is_one_extent: bool,
}

impl Reservation {
    fn new(length: usize) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length, ProtFlags::empty(), flags) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, length, is_one_extent: false })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and no `Mapping` of it is left.
        if let Err(error) = unsafe { munmap(self.start.as_ptr().cast(), self.length) } {
            tracing::error!(%error, "cannot unmap guest memory");
        }
    }
}

// SAFETY: it is a range of addresses, tied to no thread.
unsafe impl Send for Reservation {}
// SAFETY: it offers nothing through a shared reference.
unsafe impl Sync for Reservation {}

/// A contiguous view of memory that a guest may change at any moment.
///
/// The bytes stay mapped, readable and writable while any clone lives.
#[derive(Clone, Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    length: usize,
    reservation: Arc<Reservation>,
}

// SAFETY: the bytes are shared with another process anyway, and are only copied through pointers.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `extents` of `file`, each an offset and a length in whole pages, one after another.
    ///
    /// The file must be sealed against shrinking, or an access could raise `SIGBUS`.
    pub fn of_extents(file: BorrowedFd<'_>, extents: &[(u64, usize)]) -> io::Result<Self> {
        let total = extents.iter().try_fold(0_usize, |total, extent| total.checked_add(extent.1));
        let mut reservation = Reservation::new(total.ok_or(io::ErrorKind::OutOfMemory)?)?;
        reservation.is_one_extent = extents.len() == 1;
        let mut next = reservation.start.as_ptr();
        for &(offset, length) in extents {
            // SAFETY: the lengths add up to the reservation's, so only its own pages are replaced.
            unsafe {
                mmap(
                    next.cast(),
                    length,
                    READ_WRITE,
                    MapFlags::SHARED | MapFlags::FIXED,
                    file,
                    offset,
                )
            }?;
            next = next.wrapping_add(length);
        }
        Ok(Self {
            start: reservation.start,
            length: reservation.length,
            reservation: Arc::new(reservation),
        })
    }

    /// `length` new bytes, which take memory only where they are touched.
    pub fn zeroed(length: usize) -> io::Result<Self> {
        let file = memfd_create("zeroed", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, length as u64)?;
        Self::of_extents(file.as_fd(), &[(0, length)])
    }

    /// The same bytes, at addresses that no other `Mapping` uses.
    pub fn into_exclusive(self) -> io::Result<Self> {
        if Arc::strong_count(&self.reservation) == 1 {
            return Ok(self);
        } else if !self.reservation.is_one_extent {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let offset = self.start.addr().get() % PAGE_BYTES as usize;
        let (page, length) = (self.as_ptr().wrapping_sub(offset), offset + self.length);
        // SAFETY: with an old length of 0, Linux maps the pages again at an address that it picks,
        // and leaves the first mapping alone.
        let start = unsafe { mremap(page.cast(), 0, length, MremapFlags::MAYMOVE) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let reservation = Arc::new(Reservation { start, length, is_one_extent: true });
        let pages = Self { start, length, reservation };
        pages.slice(offset, self.length).ok_or(io::ErrorKind::InvalidInput.into())
    }

    /// Puts private zeros in place of the pages, for this and every `Mapping` that shares addresses
    /// with it. The file keeps its bytes. See [`into_exclusive`](Self::into_exclusive).
    pub fn replace_with_zeros(&self) -> io::Result<()> {
        let Reservation { start, length, .. } = *self.reservation;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the range is the reservation's own and stays readable and writable, and its bytes
        // may change at any moment anyway.
        unsafe { mmap_anonymous(start.as_ptr().cast(), length, READ_WRITE, flags) }?;
        Ok(())
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The first byte, which is never null.
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    fn locate(&self, offset: usize, length: usize) -> Option<NonNull<u8>> {
        // SAFETY: the offset was just found to lie inside the mapping.
        (offset.checked_add(length)? <= self.length).then(|| unsafe { self.start.add(offset) })
    }

    /// The `length` bytes at `offset`, if they lie inside.
    pub fn slice(&self, offset: usize, length: usize) -> Option<Self> {
        Some(Self {
            start: self.locate(offset, length)?,
            length,
            reservation: self.reservation.clone(),
        })
    }

    /// Fills `bytes` from `offset`, if the range lies inside.
    #[must_use]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Option<()> {
        let source = self.locate(offset, bytes.len())?;
        // SAFETY: `locate` found the range inside the mapping, and `bytes` is as long and writable.
        unsafe { copy_racing(source.as_ptr(), bytes.as_mut_ptr(), bytes.len()) };
        Some(())
    }

    /// Copies `bytes` to `offset`, if the range lies inside.
    #[must_use]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Option<()> {
        let target = self.locate(offset, bytes.len())?;
        // SAFETY: `locate` found the range inside the mapping, which is writable.
        unsafe { copy_racing(bytes.as_ptr(), target.as_ptr(), bytes.len()) };
        Some(())
    }
}

/// Copies bytes that another process may change meanwhile. The two ranges may overlap.
///
/// With `ptr::copy` such a race is undefined behaviour, since the compiler may assume that the bytes
/// hold still. Rust has no atomic `memmove` yet. So this calls the C library's from assembly, where
/// the compiler assumes nothing, and the effect is that of relaxed atomic bytes in some order.
///
/// # Safety
/// `length` bytes are readable at `from` and writable at `to`.
#[inline(always)]
pub unsafe fn copy_racing(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller vouches for both ranges, which are all that `memmove` touches. The block
    // follows the C calling convention, and without `nostack` the stack is aligned for a call.
    unsafe {
        std::arch::asm!(
            "call {memmove}",
            memmove = in(reg) libc::memmove as *const (),
            in("rdi") to,
            in("rsi") from,
            in("rdx") length,
            clobber_abi("C"),
        );
    }
}
