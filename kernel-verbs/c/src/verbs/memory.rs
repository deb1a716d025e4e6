//! Memory regions.

use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};

use kernel_verbs::{Access, Errno, Error, raw};

use super::context::Kind;
use super::convert;
use super::object::{Dependency, Object};
use super::pd::Pd;
use crate::failure::{INVALID, Result, UNSUPPORTED, or_errno, or_null};
use crate::sys::*;

#[repr(C)]
pub(super) struct Mr {
    c: UnsafeCell<ibv_mr>,
    /// Only `ibv_rereg_mr` changes it.
    registration: UnsafeCell<Registration>,
}

// SAFETY: it is `repr(C)` and begins with an `ibv_mr`, which begins with the context.
unsafe impl Object for Mr {
    type C = ibv_mr;
    const KIND: Kind = Kind::Mr;
}

/// What the program asks to register.
#[derive(Clone, Copy)]
struct Request {
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
}

struct Registration {
    raw: raw::MemoryRegion,
    request: Request,
    _pd: Dependency,
}

impl Request {
    /// # Safety
    /// `pd` is null or a live domain.
    unsafe fn register(self) -> Result<(ibv_mr, Registration)> {
        let Self { pd, addr, length, iova, access } = self;
        // SAFETY: the caller promises it.
        let (domain, access) = (unsafe { Pd::from_c(pd) }?, convert::access(access));
        let lacking = IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB;
        if access.bits() & lacking != 0 {
            return Err(UNSUPPORTED);
        } else if !Access::all().contains(access) || addr.addr().checked_add(length).is_none() {
            return Err(INVALID);
        }
        // SAFETY: the pages stay pinned until a deregistration has succeeded. The memory is the C
        // program's, so Rust has no reference to it.
        let raw = unsafe {
            raw::MemoryRegion::register_iova(&domain.raw, addr.cast(), length, iova, access)
        }?;
        let (context, lkey, rkey) = (domain.context_pointer(), raw.lkey(), raw.rkey());
        let c = ibv_mr { context, pd, addr, length, handle: 0, lkey, rkey };
        Ok((c, Registration { raw, request: self, _pd: domain.dependents.add() }))
    }
}

impl Mr {
    fn registration(&self) -> &Registration {
        // SAFETY: by the C contract, nothing else uses a region while `ibv_rereg_mr` replaces this.
        unsafe { &*self.registration.get() }
    }

    pub fn raw(&self) -> &raw::MemoryRegion {
        &self.registration().raw
    }

    /// Fails while a window is bound to it. A lost device must not keep a program from cleaning up.
    fn deregister(&self) -> Result<()> {
        match self.raw().deregister() {
            Ok(()) | Err(Error::Lost(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the C contract.
    or_null(|| unsafe {
        let (c, registration) = Request { pd, addr, length, iova, access }.register()?;
        let mr = Mr { c: c.into(), registration: registration.into() };
        Ok(mr.into_c(Pd::from_c_unchecked(pd).context()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the C contract, which is the same for both.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, access) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> *mut ibv_mr {
    // SAFETY: the C contract, which is the same for both.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, access) }
}

/// Registers anew and then gives up the old region. A failure changes nothing. The keys stay where
/// the device can move them: the specification lets them change, but programs count on them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut ibv_mr,
    flags: c_int,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> c_int {
    let errno = or_errno(|| {
        // SAFETY: the C contract.
        let mr = unsafe { Mr::from_c(mr) }?;
        let mut request = mr.registration().request;
        if flags == 0 || flags & !IBV_REREG_MR_FLAGS_SUPPORTED != 0 {
            return Err(INVALID);
        }
        if flags & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            request = Request { addr, length, iova: addr.addr() as u64, ..request };
        }
        if flags & IBV_REREG_MR_CHANGE_PD != 0 {
            request.pd = pd;
        }
        if flags & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            request.access = access;
        }
        // SAFETY: the domain is the region's own, or is covered by the C contract.
        let (mut c, mut new) = unsafe { request.register() }?;
        if c.context != mr.context_pointer() {
            return Err(INVALID);
        }
        // SAFETY: by the C contract, nothing else uses the region during this call.
        match new.raw.swap_keys(unsafe { &mut (*mr.registration.get()).raw }) {
            Ok(()) => (c.lkey, c.rkey) = (new.raw.lkey(), new.raw.rkey()),
            Err(Error::Verb { errno: Errno::EOPNOTSUPP, .. }) => mr.deregister()?,
            Err(error) => return Err(error.into()),
        }
        // SAFETY: as above. This drops the old region.
        unsafe { (*mr.c.get(), *mr.registration.get()) = (c, new) };
        Ok(())
    });
    if errno == 0 { 0 } else { IBV_REREG_MR_ERR_INPUT }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    // SAFETY: the C contract.
    unsafe { Mr::destroy(mr, Mr::deregister) }
}

// A child gets its own copy of registered memory, so a program has nothing to prepare for a fork.

#[unsafe(no_mangle)]
pub extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_is_fork_initialized() -> c_int {
    IBV_FORK_UNNEEDED
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dontfork_range(_: *mut c_void, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dofork_range(_: *mut c_void, _: usize) -> c_int {
    0
}
