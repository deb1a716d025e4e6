//! Inline data on a device with little room for it. The bytes are copied to a registered ring, and
//! sent from there, so that a guest's default of 64 bytes and perftest's of 236 work everywhere.

use univerbs_device::{Mapping, Result, Sge};

use crate::errors::{created, failed};
use crate::ffi::verbs::{Verbs, ibv_mr, ibv_pd};

/// The most inline data that a QP gets in this way.
pub const MAX_BYTES: u32 = 256;

/// One slot for each request that the send queue holds.
pub struct Bounce {
    /// Up to this length, the provider takes the data itself.
    pub provider_bytes: usize,
    pub mr: *mut ibv_mr,
    lkey: u32,
    ring: Mapping,
    next: usize,
}

// SAFETY: libibverbs ties no region to a thread.
unsafe impl Send for Bounce {}

impl Bounce {
    /// # Safety
    /// `pd` is allocated.
    pub unsafe fn new(
        api: &Verbs,
        pd: *mut ibv_pd,
        slots: u32,
        provider_bytes: u32,
    ) -> Result<Self> {
        let ring = Mapping::zeroed(slots.max(1) as usize * MAX_BYTES as usize)
            .map_err(|error| failed("mapping room for inline data", error))?;
        let (start, what) = (ring.as_ptr(), "registering room for inline data");
        // SAFETY: the caller vouches for the domain, and the range is all of `ring`.
        let mr = created(what, unsafe {
            (api.ibv_reg_mr_iova2)(pd, start, ring.len(), start.expose_provenance() as u64, 0)
        })?;
        // SAFETY: the region was just made.
        let lkey = unsafe { (*mr).lkey };
        Ok(Self { provider_bytes: provider_bytes as usize, mr, lkey, ring, next: 0 })
    }

    /// Copies up to [`MAX_BYTES`] to the next slot. Only a guest that overfills its send queue can
    /// overwrite a slot in use, and then spoils only its own message.
    pub fn stage(&mut self, bytes: &[u8]) -> Option<Sge> {
        let offset = self.next;
        self.next = (offset + MAX_BYTES as usize) % self.ring.len();
        self.ring.write(offset, bytes)?;
        let address = (self.ring.as_ptr().expose_provenance() + offset) as u64;
        Some(Sge { address, length: bytes.len() as u32, lkey: self.lkey })
    }
}
