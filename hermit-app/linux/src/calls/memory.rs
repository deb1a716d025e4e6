//! `mmap` and its relatives.

use core::ops::Range;

use hermit_app::sync::Mutex;
use linux_raw_sys::general as linux;

use crate::errno::{Errno, Result, ensure};
use crate::files;
use crate::memory::{self, Backing, END, PAGE_BYTES, Protection, Region, SPACE, Space};

/// The start of the heap that `brk` grows. It lies far from any program, so it always has room.
const HEAP: usize = 0x5600_0000_0000;
const READ_WRITE: Protection = Protection::READ.union(Protection::WRITE);

pub fn dispatch(number: u32, [a, b, c, d, e, f]: [usize; 6]) -> Option<Result> {
    let outcome = match number {
        linux::__NR_brk => return Some(Ok(brk(a))),
        linux::__NR_mmap => return Some(mmap(a, b, c, d as u32, e, f as u64)),
        linux::__NR_mremap => return Some(mremap(a, b, c, d as u32, e)),
        linux::__NR_munmap => munmap(a, b),
        linux::__NR_mprotect => mprotect(a, b, c),
        linux::__NR_madvise => madvise(a, b, c as u32),
        linux::__NR_msync => msync(a, b, c as u32),
        linux::__NR_mlock => mlock(a, b, true),
        linux::__NR_munlock => mlock(a, b, false),
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}

/// The pages that hold `length` bytes from `address` on, which must start a page.
fn pages(address: usize, length: usize) -> Result<Range<usize>> {
    ensure(address.is_multiple_of(PAGE_BYTES), Errno::EINVAL)?;
    let end = address.checked_add(length).filter(|&end| end <= END).ok_or(Errno::ENOMEM)?;
    Ok(address..end.next_multiple_of(PAGE_BYTES))
}

/// Like Linux, this refuses only a single request that all of RAM could not meet.
fn could_fit(bytes: usize) -> bool {
    bytes as u64 <= memory::total_bytes()
}

/// Moves the end of the heap, if it can, and gives that end.
fn brk(wanted: usize) -> usize {
    static BREAK: Mutex<usize> = Mutex::new(HEAP);

    let (mut current, mut space) = (BREAK.lock(), SPACE.lock());
    if (HEAP..END).contains(&wanted) && could_fit(wanted - HEAP) {
        let [old, new] = [*current, wanted].map(|end| end.next_multiple_of(PAGE_BYTES));
        let more = Region { addresses: old..new, protection: READ_WRITE, backing: Backing::Zeros };
        if new <= old {
            space.unmap(new..old);
            *current = wanted;
        } else if space.regions().is_free(&more.addresses) && space.map(more).is_ok() {
            *current = wanted;
        }
    }
    *current
}

fn mmap(
    address: usize,
    length: usize,
    protection: usize,
    flags: u32,
    fd: usize,
    offset: u64,
) -> Result {
    let has = |flag| flags & flag != 0;
    let protection = Protection::from_bits_truncate(protection);
    let writes = protection.contains(Protection::WRITE);
    ensure(offset.is_multiple_of(PAGE_BYTES as u64), Errno::EINVAL)?;
    let file = if has(linux::MAP_ANONYMOUS) { None } else { files::get(fd)?.contents()? };
    ensure(length != 0, Errno::EINVAL)?;
    let length = pages(0, length)?.end;
    let is_shared = match flags & linux::MAP_TYPE {
        linux::MAP_PRIVATE => false,
        linux::MAP_SHARED | linux::MAP_SHARED_VALIDATE => true,
        _ => return Err(Errno::EINVAL),
    };
    // Linux says the same when no huge pages are set aside, or no addresses below 2 GiB are left.
    ensure(!has(linux::MAP_HUGETLB | linux::MAP_32BIT), Errno::ENOMEM)?;

    let backing = match file {
        None => {
            ensure(!writes || has(linux::MAP_NORESERVE) || could_fit(length), Errno::ENOMEM)?;
            if is_shared { Backing::SharedZeros } else { Backing::Zeros }
        }
        Some(file) => {
            ensure(offset <= i64::MAX as u64 - length as u64, Errno::EOVERFLOW)?;
            ensure(!(is_shared && writes) || file.is_writable(), Errno::EACCES)?;
            Backing::File { contents: file, offset, is_shared }
        }
    };

    let mut space = SPACE.lock();
    let addresses = if has(linux::MAP_FIXED | linux::MAP_FIXED_NOREPLACE) {
        let range = pages(address, length)?;
        let is_taken = space.regions().within(range.clone()).next().is_some();
        ensure(!(has(linux::MAP_FIXED_NOREPLACE) && is_taken), Errno::EEXIST)?;
        range
    } else {
        let hint = pages(address / PAGE_BYTES * PAGE_BYTES, length).ok();
        hint.filter(|hint| space.regions().is_free(hint))
            .map_or_else(|| free_pages(&space, length), Ok)?
    };
    space.map(Region { addresses: addresses.clone(), protection, backing })?;
    if has(linux::MAP_POPULATE | linux::MAP_LOCKED) {
        // The flags only ask for it, so a failure is none of the call's.
        let _ = space.populate(addresses.clone(), Protection::READ);
    }
    Ok(addresses.start)
}

fn free_pages(space: &Space, length: usize) -> Result<Range<usize>> {
    pages(space.regions().find_free(length).ok_or(Errno::ENOMEM)?, length)
}

fn munmap(address: usize, length: usize) -> Result<()> {
    let range = pages(address, length).ok().filter(|range| !range.is_empty());
    SPACE.lock().unmap(range.ok_or(Errno::EINVAL)?);
    Ok(())
}

fn mremap(
    address: usize,
    old_length: usize,
    new_length: usize,
    flags: u32,
    target: usize,
) -> Result {
    const MAY_MOVE: u32 = linux::MREMAP_MAYMOVE;
    const MUST_MOVE: u32 = linux::MREMAP_MAYMOVE | linux::MREMAP_FIXED;

    ensure(matches!(flags, 0 | MAY_MOVE | MUST_MOVE), Errno::EINVAL)?;
    ensure(old_length != 0 && new_length != 0, Errno::EINVAL)?;
    let (old, length) = (pages(address, old_length)?, pages(0, new_length)?.end);
    let kept = old.start..old.end.min(old.start + length);
    let mut space = SPACE.lock();
    let region = space.regions().at(address).filter(|region| kept.end <= region.addresses.end);
    let region = region.ok_or(Errno::EFAULT)?.part(kept.start, kept.end);
    ensure(could_fit(length - kept.len()), Errno::ENOMEM)?;

    let to = if flags == MUST_MOVE {
        let to = pages(target, length)?;
        ensure(to.end <= old.start || old.end <= to.start, Errno::EINVAL)?;
        to
    } else if length <= old.len() {
        space.unmap(kept.end..old.end);
        return Ok(address);
    } else if space.regions().is_free(&(old.end..address + length)) {
        space.map(region.part(old.end, address + length))?;
        return Ok(address);
    } else {
        ensure(flags == MAY_MOVE, Errno::ENOMEM)?;
        free_pages(&space, length)?
    };
    space.relocate(region, to.clone())?;
    space.unmap(kept.end..old.end);
    Ok(to.start)
}

fn mprotect(address: usize, length: usize, protection: usize) -> Result<()> {
    const GROWS_DOWN: usize = linux::PROT_GROWSDOWN as usize;

    let mut range = pages(address, length)?;
    let mut space = SPACE.lock();
    // With this flag ld.so makes the whole stack executable, for a library that asks for it.
    if protection & GROWS_DOWN != 0 {
        range.start = space.regions().at(address).ok_or(Errno::ENOMEM)?.addresses.start;
    }
    space.protect(range, Protection::from_bits(protection & !GROWS_DOWN).ok_or(Errno::EINVAL)?)
}

fn madvise(address: usize, length: usize, advice: u32) -> Result<()> {
    let range = pages(address, length)?;
    let mut space = SPACE.lock();
    match advice {
        linux::MADV_DONTNEED | linux::MADV_FREE => space.discard(range.clone()),
        // These concern speed, children and core files, and change nothing that the program sees.
        linux::MADV_NORMAL..=linux::MADV_WILLNEED | linux::MADV_DONTFORK..=linux::MADV_PAGEOUT => {}
        _ => return Err(Errno::EINVAL),
    }
    ensure(space.regions().covers(&range), Errno::ENOMEM)
}

fn msync(address: usize, length: usize, flags: u32) -> Result<()> {
    ensure(
        matches!(flags & !linux::MS_INVALIDATE, 0 | linux::MS_ASYNC | linux::MS_SYNC),
        Errno::EINVAL,
    )?;
    let range = pages(address, length)?;
    let mut space = SPACE.lock();
    ensure(space.regions().covers(&range), Errno::ENOMEM)?;
    space.sync(range)
}

/// No page is ever swapped out, so locking one only gives it a frame.
fn mlock(address: usize, length: usize, locks: bool) -> Result<()> {
    let range =
        pages(address / PAGE_BYTES * PAGE_BYTES, length.saturating_add(address % PAGE_BYTES))?;
    let mut space = SPACE.lock();
    ensure(space.regions().covers(&range), Errno::ENOMEM)?;
    ensure(!locks || space.populate(range, Protection::READ).is_ok(), Errno::ENOMEM)
}
