//! Pinning: which pages move into the RAM file, where to, and when they move out again.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use kernel_verbs::{Errno, PinKind};
use rustix::fs::{FallocateFlags, fallocate, fstat};
use rustix::mm::ProtFlags;

use super::maps::{Extent, FileId, Mappings};
use super::pause::{Pause, PauseError};
use super::remap::{self, BlockedSignals, PAGE, READ_WRITE, SpareStack};
use super::snapshot::Snapshot;
use super::space::{PinCounts, allocate_apart, allocate_packed};

/// Why memory cannot be pinned, in words for the user.
pub(crate) type Refusal = (Errno, String);

pub(crate) struct Pins {
    ram: OwnedFd,
    ram_id: FileId,
    /// The first half of the file is for the library's own pages, and the second for the program's.
    half: u64,
    counts: PinCounts,
    by_handle: BTreeMap<u64, Pin>,
    stack: SpareStack,
}

struct Pin {
    /// In the order of their addresses, which are those that they had when they were pinned.
    extents: Vec<Extent>,
    kind: PinKind,
}

/// What lies under a range that is to be pinned.
#[derive(Default)]
struct Survey {
    in_ram: Vec<Extent>,
    private: Vec<Extent>,
    /// Parts of the RAM file that have no pin but are mapped, anywhere.
    strays: Vec<Range<u64>>,
}

impl Pins {
    pub fn new(ram: OwnedFd) -> io::Result<Self> {
        let half = fstat(&ram)?.st_size as u64 / 2 / PAGE as u64 * PAGE as u64;
        let (ram_id, stack) = (FileId::of(&ram)?, SpareStack::new()?);
        Ok(Self {
            ram,
            ram_id,
            half,
            counts: PinCounts::default(),
            by_handle: BTreeMap::new(),
            stack,
        })
    }

    /// The place of a pinned byte in the RAM file. An older pin of the same address may be of pages
    /// that the program has unmapped since.
    pub fn offset_of(&self, address: usize) -> Option<u64> {
        self.by_handle.values().rev().find_map(|Pin { extents, .. }| {
            let after = extents.partition_point(|extent| extent.address <= address);
            Some(extents[..after].last()?.within(&(address..address + 1))?.offset)
        })
    }

    /// # Safety
    /// As for [`Platform::pin`](kernel_verbs::Platform::pin).
    pub unsafe fn pin(&mut self, pages: Range<usize>, kind: PinKind) -> Result<u64, Refusal> {
        // A child's handles differ from those that it has inherited.
        static NEXT_HANDLE: AtomicU64 = AtomicU64::new(0);

        let (mut extents, moving) = match kind {
            PinKind::Fresh => (Vec::new(), self.place_fresh(&pages)?),
            _ => {
                let survey = self.survey(&pages, kind)?;
                let moving = self.place_private(&survey)?;
                (survey.in_ram, moving)
            }
        };
        extents.extend(&moving);
        extents.sort_by_key(|extent| extent.address);
        extents.iter().for_each(|extent| self.counts.add(extent.offsets(), 1));
        let handle = NEXT_HANDLE.fetch_add(1, Relaxed);
        self.by_handle.insert(handle, Pin { extents, kind });

        // SAFETY: the caller keeps the pages mapped, and they are what `kind` says.
        if let Err(error) = unsafe { self.move_in(&moving, kind) } {
            // SAFETY: nobody else has the handle, and the caller has not used fresh pages yet.
            unsafe { self.unpin(handle) };
            let errno = match error {
                PauseError::System(errno) => Errno(errno.raw_os_error() as u32),
                _ => Errno::EBUSY,
            };
            return Err((errno, format!("cannot share the memory at {:#x}: {error}", pages.start)));
        }
        Ok(handle)
    }

    fn survey(&self, pages: &Range<usize>, kind: PinKind) -> Result<Survey, Refusal> {
        let unreadable =
            |error| (Errno::EIO, format!("cannot read /proc/self/maps: {}", remap::explain(error)));
        let refuse =
            |errno, address, reason| Err((errno, format!("address {address:#x} {reason}")));
        let (mut survey, mut next) = (Survey::default(), pages.start);
        for mapping in Mappings::open().map_err(unreadable)? {
            let mapping = mapping.map_err(unreadable)?;
            if mapping.file == self.ram_id {
                survey.strays.extend(self.counts.unpinned(mapping.extent.offsets()));
            }
            let rest = mapping.extent.within(&(next..pages.end));
            let Some(extent) = rest.filter(|extent| extent.address == next) else { continue };
            if !extent.protection.contains(ProtFlags::READ) {
                return refuse(Errno::EFAULT, next, "cannot be read");
            } else if kind == PinKind::Write && !extent.protection.contains(ProtFlags::WRITE) {
                return refuse(Errno::EFAULT, next, "is read-only: ask for no write access");
            } else if mapping.file == self.ram_id {
                survey.in_ram.push(extent);
            } else if mapping.is_shared {
                let reason = "is in a shared mapping, and registering it would cut it off from its \
                    file or its other users: register private memory, such as MAP_PRIVATE gives";
                return refuse(Errno::EOPNOTSUPP, next, reason);
            } else {
                survey.private.push(extent);
            }
            next = extent.addresses().end;
        }
        if next < pages.end { refuse(Errno::EFAULT, next, "is not mapped") } else { Ok(survey) }
    }

    fn place_fresh(&self, pages: &Range<usize>) -> Result<Vec<Extent>, Refusal> {
        let gaps: Vec<_> = self.counts.unpinned(0..self.half).collect();
        let whole =
            Extent { address: pages.start, length: pages.len(), offset: 0, protection: READ_WRITE };
        self.spread(whole, allocate_packed(&gaps, pages.len() as u64))
    }

    fn place_private(&self, survey: &Survey) -> Result<Vec<Extent>, Refusal> {
        let mut strays = PinCounts::default();
        survey.strays.iter().for_each(|offsets| strays.add(offsets.clone(), 1));
        let unpinned = self.counts.unpinned(self.half..2 * self.half);
        let mut gaps = unpinned.flat_map(|offsets| strays.unpinned(offsets)).collect();
        let mut placed = Vec::new();
        for &extent in &survey.private {
            placed.extend(self.spread(extent, allocate_apart(&mut gaps, extent.length as u64))?);
        }
        Ok(placed)
    }

    /// Deals the pages of `extent` out to `pieces` of the file.
    fn spread(
        &self,
        extent: Extent,
        pieces: Option<Vec<Range<u64>>>,
    ) -> Result<Vec<Extent>, Refusal> {
        let pieces = pieces.ok_or_else(|| {
            let (length, limit) = (extent.length, self.half);
            let hint = format!(
                "{length} more bytes are over the {limit} that this process can register: under \
                 `ulimit -v` or `-f`, raise --memory"
            );
            (Errno::ENOMEM, hint)
        })?;
        let mut next = extent.address;
        let place = |piece: Range<u64>| {
            let (address, length) = (next, (piece.end - piece.start) as usize);
            next += length;
            Extent { address, length, offset: piece.start, ..extent }
        };
        Ok(pieces.into_iter().map(place).collect())
    }

    /// # Safety
    /// The pages stay mapped and are what `kind` says, and their parts of the file are unused.
    unsafe fn move_in(&mut self, extents: &[Extent], kind: PinKind) -> Result<(), PauseError> {
        let ram = self.ram.as_fd();
        if kind == PinKind::Fresh {
            // SAFETY: the pages hold zeros, as the file does wherever it has no pin.
            extents.iter().try_for_each(|&extent| unsafe { remap::map_shared(ram, extent) })?;
        } else if !extents.is_empty() {
            let blocked = BlockedSignals::new();
            let _pause = Pause::begin(&blocked)?;
            // SAFETY: the other threads are paused, and this one is on the spare stack.
            let share = |&extent| unsafe { remap::share(ram, extent) };
            self.stack.run(&blocked, || extents.iter().try_for_each(share))?;
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Platform::unpin`](kernel_verbs::Platform::unpin).
    pub unsafe fn unpin(&mut self, handle: u64) {
        let Some(Pin { extents, kind }) = self.by_handle.remove(&handle) else { return };
        extents.iter().for_each(|extent| self.counts.add(extent.offsets(), -1));
        let unpinned = |extent: &Extent| {
            self.counts.unpinned(extent.offsets()).map(|part| extent.at_offsets(part)).collect()
        };
        let freed: Vec<Extent> = extents.iter().flat_map::<Vec<_>, _>(unpinned).collect();
        let outcome = if kind == PinKind::Fresh {
            // SAFETY: fresh pages are still where they were, and nothing uses them any more.
            let discard = |&extent| unsafe { remap::map_zeros(extent) };
            freed.iter().try_for_each(discard).map_err(PauseError::System)
        } else if freed.is_empty() {
            Ok(())
        } else {
            self.move_out()
        };
        for extent in freed {
            let (offset, length) = (extent.offset, extent.length as u64);
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // Pages that could not leave keep their bytes and their place for good.
            if outcome.is_err() || fallocate(&self.ram, flags, offset, length).is_err() {
                self.counts.add(extent.offsets(), 1);
            }
        }
    }

    /// Makes each page of the RAM file that has no pin private, wherever it is mapped by now.
    fn move_out(&mut self) -> Result<(), PauseError> {
        let blocked = BlockedSignals::new();
        let _pause = Pause::begin(&blocked)?;
        let (ram, ram_id, counts) = (self.ram.as_fd(), self.ram_id, &self.counts);
        self.stack.run(&blocked, || {
            for mapping in Mappings::open()? {
                let mapping = mapping?;
                if mapping.file != ram_id {
                    continue;
                }
                for offsets in counts.unpinned(mapping.extent.offsets()) {
                    // SAFETY: the other threads are paused, and this one is on the spare stack. The
                    // file is what is mapped there, so it holds the program's bytes.
                    unsafe { remap::make_private(ram, mapping.extent.at_offsets(offsets)) }?;
                }
            }
            Ok(())
        })
    }

    /// Prepares a fork. Without a snapshot, the pinned pages are absent from the child.
    pub(super) fn snapshot(&self) -> Option<Snapshot> {
        let warn = |error: &PauseError| {
            let _ = writeln!(io::stderr(), "univerbs: the child lacks registered memory: {error}");
        };
        (!self.counts.is_empty())
            .then(|| Snapshot::take(self.ram.as_fd()).inspect_err(warn).ok())?
    }
}
