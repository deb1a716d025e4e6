//! Memory regions and windows.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::command::{AllocWindow, ObjectKind, RegisterMemory};
use kernel_verbs_abi::verbs::{Access, Sge};
use zerocopy::IntoBytes;

use crate::error::Result;
use crate::object::Object;
use crate::pages::{Pages, page_runs};
use crate::pd::ProtectionDomain;

/// Registered memory.
#[doc(alias = "ibv_mr")]
pub struct MemoryRegion {
    pub(crate) object: Arc<Object>,
    pub(crate) start: *mut u8,
    pub(crate) length: usize,
    lkey: u32,
    rkey: u32,
}

// SAFETY: this type never reads or writes through `start`, and its other fields are thread-safe.
unsafe impl Send for MemoryRegion {}
// SAFETY: as it is `Send`, for the same reason.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers `length` bytes at `start`. They need not be physically contiguous.
    ///
    /// # Safety
    /// The memory stays allocated until [`deregister`](Self::deregister) has succeeded. If `access`
    /// lets peers or windows write, no reference to it exists until then.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register(
        pd: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Self> {
        let (context, address) = (pd.context(), start.expose_provenance());
        let runs = page_runs(context.link(), "reg_mr", address, length)?;
        let command = RegisterMemory {
            address: address as u64,
            length: length as u64,
            pd: pd.0.handle(),
            access,
        };
        let keys = context.call_with(&command, runs.as_bytes())?;
        let object = Arc::new(Object::in_pd(&pd.0, ObjectKind::MR, keys.handle));
        Ok(Self { object, start, length, lkey: keys.lkey, rkey: keys.rkey })
    }

    /// Allocates and registers `length` zeroed bytes.
    pub(crate) fn zeroed(pd: &ProtectionDomain, length: usize, access: Access) -> Result<Self> {
        // The heap may have room only once the regions that were dropped earlier are gone.
        pd.context().in_use().destroy_unused();
        Self::owning(pd, Pages::zeroed("reg_mr", length)?, access)
    }

    /// Registers `pages`, which are freed only after the host has confirmed the deregistration.
    pub(crate) fn owning(pd: &ProtectionDomain, pages: Pages, access: Access) -> Result<Self> {
        // SAFETY: the region's object takes the pages over, and frees them only after a successful
        // deregistration. `Pages` guarantees that no reference to them exists now.
        let region = unsafe { Self::register(pd, pages.start().as_ptr(), pages.len(), access) };
        let (pages, region) = pages.offered(region)?;
        region.object.set_memory(pages);
        Ok(region)
    }

    /// The key for local requests.
    #[inline(always)]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key for peers. It means something only with remote access.
    #[inline(always)]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// The entry for `length` bytes at `offset`. The device checks the range.
    #[inline(always)]
    pub fn sge(&self, offset: usize, length: u32) -> Sge {
        Sge { address: self.start.addr().wrapping_add(offset) as u64, length, lkey: self.lkey }
    }

    /// Deregisters it, as dropping it does, and says whether the memory is free to use.
    /// After a failure it may be tried again.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(&self) -> Result<()> {
        self.object.destroy()
    }
}

/// A type 2 memory window.
#[doc(alias("ibv_mw", "ibv_dealloc_mw"))]
pub struct MemoryWindow {
    pub(crate) object: Arc<Object>,
    rkey: AtomicU32,
}

impl MemoryWindow {
    /// Allocates an unbound window.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc(pd: &ProtectionDomain) -> Result<Self> {
        let keys = pd.context().call(&AllocWindow { pd: pd.0.handle() })?;
        let object = Arc::new(Object::in_pd(&pd.0, ObjectKind::MW, keys.handle));
        Ok(Self { object, rkey: keys.rkey.into() })
    }

    /// The key of the last bind that was posted.
    pub fn rkey(&self) -> u32 {
        self.rkey.load(Relaxed)
    }

    /// The key for the next bind.
    #[doc(alias = "ibv_inc_rkey")]
    pub fn next_rkey(&self) -> u32 {
        let rkey = self.rkey();
        rkey & !0xff | rkey.wrapping_add(1) & 0xff
    }

    pub(crate) fn set_rkey(&self, rkey: u32) {
        self.rkey.store(rkey, Relaxed);
    }
}
