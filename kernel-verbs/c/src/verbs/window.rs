//! Memory windows.

use core::cell::UnsafeCell;
use core::ffi::c_int;

use kernel_verbs::{Access, ProtectionDomain, Remote, raw};
use spin::Once;

use super::context::Kind;
use super::convert;
use super::memory::Mr;
use super::object::{Dependency, Object};
use super::pd::Pd;
use crate::failure::{INVALID, Result, UNSUPPORTED, or_null};
use crate::sys::*;

#[repr(C)]
pub(super) struct Window {
    c: UnsafeCell<ibv_mw>,
    raw: raw::MemoryWindow,
    pub is_type_1: bool,
    /// Every bind names a region. C needs none to unbind a type 1 window, so this one stands in.
    placeholder: Once<raw::MemoryRegion>,
    pd: ProtectionDomain,
    _pd: Dependency,
}

// SAFETY: it is `repr(C)` and begins with an `ibv_mw`, which begins with the context.
unsafe impl Object for Window {
    type C = ibv_mw;
    const KIND: Kind = Kind::Window;
}

impl Window {
    /// The target of a request that binds it under the key `rkey`.
    ///
    /// # Safety
    /// The region in `info` is null, or lives for `'a`.
    #[cold]
    pub unsafe fn target<'a>(
        &'a self,
        rkey: u32,
        info: ibv_mw_bind_info,
    ) -> Result<raw::Target<'a>> {
        if info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0 {
            return Err(UNSUPPORTED);
        }
        let region = if info.mr.is_null() && info.length == 0 {
            self.placeholder()?
        } else {
            // SAFETY: the caller promises it.
            unsafe { Mr::from_c(info.mr) }?.raw()
        };
        Ok(raw::Target::Window {
            window: &self.raw,
            region,
            start: Remote { address: info.addr, rkey },
            length: info.length,
            access: convert::access(info.mw_access_flags),
        })
    }

    fn placeholder(&self) -> kernel_verbs::Result<&raw::MemoryRegion> {
        self.placeholder.try_call_once(|| raw::MemoryRegion::zeroed(&self.pd, 1, Access::MW_BIND))
    }

    pub fn next_rkey(&self) -> u32 {
        self.raw.next_rkey()
    }
}

pub(super) unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    or_null(|| {
        // SAFETY: the C contract.
        let domain = unsafe { Pd::from_c(pd) }?;
        let raw = match kind {
            IBV_MW_TYPE_1 => raw::MemoryWindow::alloc_type_1(&domain.raw)?,
            IBV_MW_TYPE_2 => raw::MemoryWindow::alloc(&domain.raw)?,
            _ => return Err(INVALID),
        };
        let c = ibv_mw { context: domain.context_pointer(), pd, rkey: raw.rkey(), handle: 0, kind };
        let window = Window {
            c: c.into(),
            raw,
            is_type_1: kind == IBV_MW_TYPE_1,
            placeholder: Once::new(),
            pd: domain.raw.clone(),
            _pd: domain.dependents.add(),
        };
        Ok(window.into_c(domain.context()))
    })
}

pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the C contract.
    unsafe { Window::destroy(mw, |_| Ok(())) }
}
