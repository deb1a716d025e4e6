//! Replacing the memory under a running program.
//!
//! A move copies pages and maps others in their place. A write that comes in between is lost. So the
//! other threads are paused, and this one works on a spare stack with its signals blocked, because
//! the pages may be those of its own stack. For the same reason nothing here allocates or sets
//! `errno`.

use std::arch::asm;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::{ptr, slice};

use kernel_verbs_abi::PAGE_BYTES;
use rustix::io::{Errno, Result, pread, pwrite};
use rustix::mm::{
    Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags, madvise, mmap, mmap_anonymous,
    mprotect, mremap_fixed, munmap,
};

use super::maps::Extent;

pub(super) const PAGE: usize = PAGE_BYTES as usize;
pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const SPARE_STACK_BYTES: usize = 256 << 10;

/// A mapping of the library's own, at an address that the kernel has picked.
pub(super) struct Scratch {
    start: *mut c_void,
    length: usize,
}

// SAFETY: it owns the mapping, and gives out only a raw pointer to it.
unsafe impl Send for Scratch {}

impl Scratch {
    pub fn zeroed(length: usize) -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), length, READ_WRITE, flags) }?;
        Ok(Self { start, length })
    }

    pub fn of_file(file: BorrowedFd<'_>, offsets: Range<u64>) -> Result<Self> {
        let (length, flags) = ((offsets.end - offsets.start) as usize, MapFlags::SHARED);
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { mmap(ptr::null_mut(), length, READ_WRITE, flags, file, offsets.start) };
        Ok(Self { start: start?, length })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.cast()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its users do not outlive this.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

/// Keeps every signal from this thread, those that glibc reserves too, until it is dropped.
pub(super) struct BlockedSignals(u64);

impl BlockedSignals {
    pub fn new() -> Self {
        Self(Self::exchange_mask(u64::MAX))
    }

    fn exchange_mask(new: u64) -> u64 {
        let mut old = 0_u64;
        // SAFETY: the kernel reads `new` and writes `old`, which have the size of its signal sets.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &new, &mut old, 8) };
        old
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        Self::exchange_mask(self.0);
    }
}

/// A stack that lies in no page of the program's.
pub(super) struct SpareStack(Scratch);

impl SpareStack {
    pub fn new() -> Result<Self> {
        Scratch::zeroed(SPARE_STACK_BYTES).map(Self)
    }

    /// Calls `work` on this stack. Signals are blocked, or their handlers would come here too.
    pub fn run<T>(&mut self, _: &BlockedSignals, work: impl FnOnce() -> T) -> T {
        extern "C" fn enter(work: &mut &mut dyn FnMut()) {
            work();
        }

        let (mut work, mut result) = (Some(work), None);
        let mut call: &mut dyn FnMut() = &mut || result = work.take().map(|work| work());
        // SAFETY: `&mut self` keeps the stack for this call, and its top is aligned. `enter` cannot
        // unwind, and preserves r12 as any C function does.
        unsafe {
            asm!(
                "mov r12, rsp",
                "mov rsp, {top}",
                "call {enter}",
                "mov rsp, r12",
                top = in(reg) self.0.start().add(SPARE_STACK_BYTES),
                enter = sym enter,
                in("rdi") &raw mut call,
                out("r12") _,
                clobber_abi("C"),
            );
        }
        result.expect("the work has run")
    }
}

fn pointer(extent: Extent) -> *mut c_void {
    ptr::with_exposed_provenance_mut(extent.address)
}

/// Copies `length` bytes from `source` into `file`.
///
/// # Safety
/// Nothing unmaps them meanwhile.
pub(super) unsafe fn write_all(
    file: BorrowedFd<'_>,
    offset: u64,
    source: *const u8,
    length: usize,
) -> Result<()> {
    let mut done = 0;
    while done < length {
        // SAFETY: the slice goes only to the kernel, which checks it.
        let rest = unsafe { slice::from_raw_parts(source.add(done), length - done) };
        done += pwrite(file, rest, offset + done as u64)?;
    }
    Ok(())
}

/// # Safety
/// The `length` bytes at `target` may be overwritten.
unsafe fn read_all(
    file: BorrowedFd<'_>,
    offset: u64,
    target: *mut u8,
    length: usize,
) -> Result<()> {
    let mut done = 0;
    while done < length {
        // SAFETY: the slice goes only to the kernel, and the caller lets that write it.
        let rest = unsafe { slice::from_raw_parts_mut(target.add(done), length - done) };
        match pread(file, rest, offset + done as u64)? {
            // What `mremap` has added beyond the file's end holds nothing.
            0 => break,
            count => done += count,
        }
    }
    Ok(())
}

/// Maps the RAM file at `extent`.
///
/// # Safety
/// The file holds what the program expects there.
pub(super) unsafe fn map_shared(ram: BorrowedFd<'_>, extent: Extent) -> Result<()> {
    let (start, Extent { length, offset, protection, .. }) = (pointer(extent), extent);
    // SAFETY: the caller vouches for the contents, and neither advice changes them.
    unsafe {
        mmap(start, length, protection, MapFlags::SHARED | MapFlags::FIXED, ram, offset)?;
        // A child that glibc's `fork` did not make gets no snapshot, and must not write to these.
        madvise(start, length, Advice::LinuxDontFork)?;
        // This only makes the first page a mapping by itself. `mremap` refuses to grow a range of
        // two mappings, so `realloc` copies it instead of growing it over other pinned pages.
        madvise(start, PAGE, Advice::Random)
    }
}

/// Maps `file` at `extent`, so that writes do not reach the file.
///
/// # Safety
/// The file holds what the program expects there.
pub(super) unsafe fn map_copy_on_write(file: BorrowedFd<'_>, extent: Extent) -> Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the caller vouches for the contents.
    unsafe { mmap(pointer(extent), extent.length, extent.protection, flags, file, extent.offset) }
        .map(drop)
}

/// Puts private, zeroed pages at `extent`.
///
/// # Safety
/// Nothing needs the bytes that were there.
pub(super) unsafe fn map_zeros(extent: Extent) -> Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the caller gives the pages up.
    unsafe { mmap_anonymous(pointer(extent), extent.length, extent.protection, flags) }.map(drop)
}

/// Moves private pages into the RAM file.
///
/// # Safety
/// Nothing writes to them meanwhile, and the extent's part of the file is unused.
#[inline(never)]
pub(super) unsafe fn share(ram: BorrowedFd<'_>, extent: Extent) -> Result<()> {
    // SAFETY: after the copy the file holds the same bytes, because nothing has written since.
    unsafe {
        write_all(ram, extent.offset, pointer(extent).cast(), extent.length)?;
        map_shared(ram, extent)
    }
}

/// Replaces a mapping of `file` with private pages that hold the file's bytes.
///
/// # Safety
/// Nothing else uses the pages meanwhile, and the file holds what the program expects there.
#[inline(never)]
pub(super) unsafe fn make_private(file: BorrowedFd<'_>, extent: Extent) -> Result<()> {
    let (start, Extent { length, offset, protection, .. }) = (pointer(extent), extent);
    if protection == READ_WRITE {
        // Pages that are made in place merge with the mappings around them, and moved ones do not.
        // SAFETY: nothing looks before they are filled. Reading a memfd into new pages cannot fail.
        return unsafe {
            map_zeros(extent).and_then(|()| read_all(file, offset, start.cast(), length))
        };
    }
    // These may be this very code or its constants, which must never be absent.
    let copy = Scratch::zeroed(length)?;
    // SAFETY: the copy is ours, and has the right bytes by the time that it takes the pages' place.
    unsafe {
        read_all(file, offset, copy.start(), length)?;
        mprotect(copy.start, length, MprotectFlags::from_bits_retain(protection.bits()))?;
        mremap_fixed(copy.start, length, length, MremapFlags::MAYMOVE, start)?;
    }
    std::mem::forget(copy);
    Ok(())
}

/// What to tell the user about an error of this module.
pub(super) fn explain(error: Errno) -> String {
    let advice = match error {
        Errno::NOMEM => ": the process is at a limit, such as vm.max_map_count or `ulimit -v`",
        Errno::FAULT => ": it belongs to a device, or lies beyond the end of its file",
        Errno::INVAL => ": register huge pages whole",
        Errno::MFILE => ": raise `ulimit -n`",
        _ => "",
    };
    format!("{error}{advice}")
}
