//! Protection domains.

use core::cell::UnsafeCell;
use core::ffi::c_int;

use kernel_verbs::ProtectionDomain;

use super::context::{Context, Kind};
use super::object::{Dependents, Object};
use crate::failure::or_null;
use crate::sys::{ibv_context, ibv_pd};

#[repr(C)]
pub(super) struct Pd {
    c: UnsafeCell<ibv_pd>,
    pub raw: ProtectionDomain,
    pub dependents: Dependents,
}

// SAFETY: it is `repr(C)` and begins with an `ibv_pd`, which begins with the context.
unsafe impl Object for Pd {
    type C = ibv_pd;
    const KIND: Kind = Kind::Pd;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    or_null(|| {
        let c = ibv_pd { context, handle: 0 }.into();
        // SAFETY: the C contract.
        let context = unsafe { Context::from_c(context) }?;
        Ok(Pd { c, raw: context.raw.alloc_pd()?, dependents: Dependents::default() }
            .into_c(context))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the C contract.
    unsafe { Pd::destroy(pd, |pd| pd.dependents.check_none()) }
}
