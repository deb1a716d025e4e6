//! Hypercalls that take guest memory: contexts with their rings, domains, regions and windows.

use kernel_verbs_abi::command::{
    AllocPd, AllocType1Window, AllocWindow, Keys, Open, OpenRing, PageRun, RegisterMemory,
    RingLocation, SwapKeys,
};
use kernel_verbs_abi::shared::LINE_BYTES;
use kernel_verbs_abi::submission::{MAX_RINGS, MAX_SLOTS, MIN_SLOTS};
use kernel_verbs_abi::{CONTROL_BYTES, Handle, PAGE_BYTES};
use univerbs_device::{
    Access, Device, DeviceFeatures, Errno, Error, GuestId, Mapping, MwId, PdId, Result,
};
use zerocopy::FromBytes;

use super::hypercall::Hypercall;
use crate::context::{Body, Context, MAX_CONTEXTS};
use crate::mapped::SubmissionRing;
use crate::quota::Usage;
use crate::ram::Range;

impl Hypercall<'_> {
    /// The range that the command's tail of page runs describes.
    fn range(&self, offset: u64, length: u64) -> Result<Range> {
        let runs = self.tail.chunks(size_of::<PageRun>()).map(PageRun::read_from_bytes);
        let runs = runs.collect::<std::result::Result<Vec<_>, _>>();
        self.guest.ram.check(
            &runs.map_err(|_| Error::invalid("the last page run is cut short"))?,
            offset,
            length,
        )
    }

    /// Maps a ring whose size is within `slots`, and adds what that costs to `usage`.
    pub(super) fn map_ring<T>(
        &self,
        place: RingLocation,
        slots: std::ops::RangeInclusive<u32>,
        slots_per_line: u32,
        usage: &mut Usage,
        new_ring: fn(Mapping, usize) -> Option<T>,
    ) -> Result<T> {
        let bad_place = || {
            Error::invalid(format!("{place:?} needs a power of two in {slots:?}, on a cache line"))
        };
        if !slots.contains(&place.slots) || !place.slots.is_power_of_two() {
            return Err(bad_place());
        }
        let lines = (place.slots / slots_per_line) as usize;
        let range = self.range(place.offset.into(), (CONTROL_BYTES + lines * LINE_BYTES) as u64)?;
        usage.mappings += range.mappings();
        self.afford(*usage)?;
        new_ring(self.guest.ram.map(&range)?, lines).ok_or_else(bad_place)
    }

    fn submission_ring(&self, place: RingLocation, usage: &mut Usage) -> Result<SubmissionRing> {
        // Every turn looks at every ring.
        if self.guest.schedule.ring_count() >= MAX_RINGS {
            let hint = format!("a guest has at most {MAX_RINGS} submission rings");
            return Err(Error::new(Errno::EDQUOT, hint));
        }
        self.map_ring(place, MIN_SLOTS..=MAX_SLOTS, 1, usage, SubmissionRing::new)
    }

    pub(super) fn open(&mut self, Open { ring }: Open) -> Result<Handle> {
        if self.guest.contexts.next_index() >= MAX_CONTEXTS {
            return Err(Error::new(
                Errno::EDQUOT,
                format!("a guest has at most {MAX_CONTEXTS} contexts"),
            ));
        }
        let mut usage = Usage::OBJECT;
        let ring = self.submission_ring(ring, &mut usage)?;
        let id = self.host.device.open(GuestId(self.guest.index))?;
        self.charge(usage);
        let (objects, events) = Default::default();
        let handle = self.guest.contexts.insert(Context { id, objects, events, usage });
        self.guest.schedule.add_ring(handle, ring);
        Ok(handle)
    }

    pub(super) fn open_ring(&mut self, OpenRing { ring }: OpenRing) -> Result<()> {
        let mut usage = Usage::default();
        let ring = self.submission_ring(ring, &mut usage)?;
        self.context()?.usage.add(usage);
        self.charge(usage);
        self.guest.schedule.add_ring(self.context, ring);
        Ok(())
    }

    pub(super) fn alloc_pd(&mut self, AllocPd {}: AllocPd) -> Result<Handle> {
        let context = self.context()?.id;
        self.afford(Usage::OBJECT)?;
        let pd = self.host.device.alloc_pd(context)?;
        self.insert(Body::Pd(pd), &[], Usage::OBJECT)
    }

    pub(super) fn register(&mut self, command: RegisterMemory) -> Result<Keys> {
        let RegisterMemory { address, length, pd, access } = command;
        let pd_id = self.context()?.pd(pd)?;
        if !Access::all().contains(access) {
            return Err(Error::new(
                Errno::EOPNOTSUPP,
                format!("unsupported access flags in {access:?}"),
            ));
        } else if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
            && !access.contains(Access::LOCAL_WRITE)
        {
            return Err(Error::invalid(format!("access {access:?} needs LOCAL_WRITE too")));
        } else if address.checked_add(length).is_none() {
            return Err(Error::invalid(format!("{length} bytes at {address:#x} wrap around")));
        }
        let range = self.range(address % PAGE_BYTES, length)?;
        let usage = Usage {
            registered_bytes: range.page_bytes(),
            mappings: range.mappings(),
            ..Usage::OBJECT
        };
        self.afford(usage)?;
        let memory = self.guest.ram.map(&range)?;
        let started = self.host.device.start_register(pd_id, memory, address, access)?;
        self.finish(started, move |this, region| {
            let handle = this.insert(Body::Mr(region.mr), &[pd], usage)?;
            Ok(Keys { handle, lkey: region.lkey, rkey: region.rkey })
        })
    }

    pub(super) fn swap_keys(&mut self, SwapKeys { first, second }: SwapKeys) -> Result<()> {
        let (first_id, second_id) = (*self.context()?.mr(first)?, *self.context()?.mr(second)?);
        self.host.device.swap_keys(first_id, second_id)?;
        *self.context()?.mr(first)? = second_id;
        *self.context()?.mr(second)? = first_id;
        Ok(())
    }

    pub(super) fn alloc_window(&mut self, AllocWindow { pd }: AllocWindow) -> Result<Keys> {
        self.add_window(pd, 2, DeviceFeatures::MEMORY_WINDOWS, |device, pd| device.alloc_window(pd))
    }

    pub(super) fn alloc_type_1_window(&mut self, command: AllocType1Window) -> Result<Keys> {
        let feature = DeviceFeatures::TYPE_1_WINDOWS;
        self.add_window(command.pd, 1, feature, |device, pd| device.alloc_type_1_window(pd))
    }

    fn add_window(
        &mut self,
        pd: Handle,
        kind: u8,
        feature: DeviceFeatures,
        alloc: fn(&mut dyn Device, PdId) -> Result<(MwId, u32)>,
    ) -> Result<Keys> {
        let (pd_id, limits) = (self.context()?.pd(pd)?, &self.host.limits);
        if !limits.features.contains(feature) {
            let hint = format!("type {kind} memory windows are unsupported on {}", limits.name());
            return Err(Error::new(Errno::EOPNOTSUPP, hint));
        }
        self.afford(Usage::OBJECT)?;
        let (window, rkey) = alloc(&mut *self.host.device, pd_id)?;
        Ok(Keys { handle: self.insert(Body::Mw(window), &[pd], Usage::OBJECT)?, lkey: 0, rkey })
    }
}
