//! Memory regions and windows.
#![allow(unsafe_code)]

use alloc::format;
use alloc::sync::Arc;
use core::mem;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::PAGE_BYTES;
use kernel_verbs_abi::command::{
    AllocType1Window, AllocWindow, Keys, ObjectKind, RegisterMemory, SwapKeys,
};
use kernel_verbs_abi::verbs::{Access, Errno, Sge};
use zerocopy::IntoBytes;

use crate::error::{Error, Result};
use crate::object::Object;
use crate::pages::Pages;
use crate::pd::ProtectionDomain;

/// Registered memory.
#[doc(alias = "ibv_mr")]
pub struct MemoryRegion {
    pub(crate) object: Arc<Object>,
    pub(crate) start: *mut u8,
    pub(crate) length: usize,
    iova: u64,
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
        // SAFETY: the caller promises the same.
        unsafe { Self::register_iova(pd, start, length, start.addr() as u64, access) }
    }

    /// As [`register`](Self::register), but requests and peers name the first byte by the address
    /// `iova`. That must be at the same offset in its page as `start`.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    #[doc(alias = "ibv_reg_mr_iova")]
    pub unsafe fn register_iova(
        pd: &ProtectionDomain,
        start: *mut u8,
        length: usize,
        iova: u64,
        access: Access,
    ) -> Result<Self> {
        if iova % PAGE_BYTES != start.addr() as u64 % PAGE_BYTES {
            let hint = format!("iova {iova:#x} needs the same offset in its page as {start:p}");
            return Err(Error::verb("reg_mr", Errno::EINVAL, hint));
        }
        // SAFETY: the caller keeps the memory allocated.
        Self::of_pages(pd, unsafe { Pages::borrow(start, length) }, iova, access)
    }

    /// Allocates and registers `length` zeroed bytes.
    #[doc(hidden)]
    pub fn zeroed(pd: &ProtectionDomain, length: usize, access: Access) -> Result<Self> {
        // The heap may have room only once the regions that were dropped earlier are gone.
        pd.context().in_use().destroy_unused();
        Self::owning(pd, Pages::zeroed("reg_mr", length)?, access)
    }

    /// Registers `pages`, which are dropped only after the host has confirmed the deregistration.
    pub(crate) fn owning(pd: &ProtectionDomain, pages: Pages, access: Access) -> Result<Self> {
        let iova = pages.start().addr() as u64;
        Self::of_pages(pd, pages, iova, access)
    }

    fn of_pages(
        pd: &ProtectionDomain,
        mut pages: Pages,
        iova: u64,
        access: Access,
    ) -> Result<Self> {
        let (context, start, length) = (pd.context(), pages.start(), pages.len());
        let writable = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
        let runs = pages.pin(context.link(), "reg_mr", writable)?;
        let command =
            RegisterMemory { address: iova, length: length as u64, pd: pd.0.handle(), access };
        let (pages, keys) = pages.offered(context.call_with(&command, runs.as_bytes()))?;
        let object = Arc::new(Object::in_pd(&pd.0, ObjectKind::MR, keys.handle));
        object.set_memory(pages);
        Ok(Self { object, start, length, iova, lkey: keys.lkey, rkey: keys.rkey })
    }

    /// Exchanges keys with a region of the same context, for `ibv_rereg_mr`.
    #[doc(hidden)]
    pub fn swap_keys(&mut self, other: &mut Self) -> Result<()> {
        let (first, second) = (self.object.handle(), other.object.handle());
        self.object.context.call(&SwapKeys { first, second })?;
        mem::swap(&mut self.lkey, &mut other.lkey);
        mem::swap(&mut self.rkey, &mut other.rkey);
        Ok(())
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
        Sge { address: self.iova.wrapping_add(offset as u64), length, lkey: self.lkey }
    }

    /// Deregisters it, as dropping it does, and says whether the memory is free to use.
    /// After a failure it may be tried again.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(&self) -> Result<()> {
        self.object.destroy()
    }
}

/// A memory window.
#[doc(alias("ibv_mw", "ibv_dealloc_mw"))]
pub struct MemoryWindow {
    pub(crate) object: Arc<Object>,
    rkey: AtomicU32,
}

impl MemoryWindow {
    /// Allocates an unbound window of type 2. It works only through the queue pair that binds it,
    /// and must be invalidated before it is bound again.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc(pd: &ProtectionDomain) -> Result<Self> {
        Ok(Self::new(pd, pd.context().call(&AllocWindow { pd: pd.0.handle() })?))
    }

    /// Allocates an unbound window of type 1. It works through every queue pair of the domain, and
    /// cannot be invalidated. Each bind replaces the last, and one of no bytes unbinds it.
    #[doc(alias = "ibv_bind_mw")]
    pub fn alloc_type_1(pd: &ProtectionDomain) -> Result<Self> {
        Ok(Self::new(pd, pd.context().call(&AllocType1Window { pd: pd.0.handle() })?))
    }

    fn new(pd: &ProtectionDomain, keys: Keys) -> Self {
        let object = Arc::new(Object::in_pd(&pd.0, ObjectKind::MW, keys.handle));
        Self { object, rkey: keys.rkey.into() }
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
