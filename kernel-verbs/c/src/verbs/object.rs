//! What all objects of a context have in common.
//!
//! Each is a box that begins with its C struct, so the program's pointer to that struct is also our
//! pointer to the whole object. The C struct is in an `UnsafeCell`, because the program may write it.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::ffi::c_int;
use core::ptr;

use super::context::{Context, Kind};
use crate::failure::{BUSY, INVALID, Result, or_errno};
use crate::sys::ibv_context;

/// # Safety
/// `Self` is `repr(C)` and begins with a `C`, whose first member is its context.
pub(crate) unsafe trait Object: Sized {
    type C;
    const KIND: Kind;

    /// Gives the object to the program. Closing `context` destroys it, if the program has not.
    fn into_c(self, context: &Context) -> *mut Self::C {
        let object = Box::into_raw(Box::new(self));
        context.objects.lock().insert((Self::KIND, object.expose_provenance()), free::<Self>);
        object.cast()
    }

    /// Fails for null, and for an object that a `fork` has copied.
    ///
    /// # Safety
    /// `object` is null, or came from [`into_c`](Self::into_c) and is not destroyed during `'a`.
    unsafe fn from_c<'a>(object: *mut Self::C) -> Result<&'a Self> {
        // SAFETY: the caller promises an object of this type, and its context outlives it.
        unsafe {
            let object = object.cast::<Self>().as_ref().ok_or(INVALID)?;
            Context::from_c(object.context_pointer())?;
            Ok(object)
        }
    }

    /// For the data path, which libibverbs does not check either.
    ///
    /// # Safety
    /// As for [`from_c`](Self::from_c), and `object` is not null.
    #[inline(always)]
    unsafe fn from_c_unchecked<'a>(object: *mut Self::C) -> &'a Self {
        // SAFETY: the caller promises an object of this type.
        unsafe { &*object.cast() }
    }

    fn context_pointer(&self) -> *mut ibv_context {
        // SAFETY: the trait's contract puts this member first.
        unsafe { *ptr::from_ref(self).cast() }
    }

    fn context(&self) -> &Context {
        // SAFETY: closing a context destroys its objects first.
        unsafe { Context::from_c_of_any_process(self.context_pointer()) }
            .expect("every object has a context")
    }

    /// The body of a destroying verb. The object stays if `prepare` fails.
    ///
    /// # Safety
    /// As for [`from_c`](Self::from_c), and no other thread uses the object.
    unsafe fn destroy(pointer: *mut Self::C, prepare: impl FnOnce(&Self) -> Result<()>) -> c_int {
        or_errno(|| {
            // SAFETY: the caller promises null or an object of this type.
            let object = unsafe { pointer.cast::<Self>().as_ref() }.ok_or(INVALID)?;
            if object.context().process.is_current() {
                prepare(object)?;
                object.context().objects.lock().remove(&(Self::KIND, pointer.addr()));
                // SAFETY: the caller gives the object up, and its context has forgotten it.
                unsafe { free::<Self>(pointer.addr()) };
            }
            Ok(())
        })
    }
}

/// # Safety
/// `address` is that of a `T` from [`Object::into_c`], which nothing uses afterwards.
unsafe fn free<T>(address: usize) {
    // SAFETY: `into_c` boxed it, and exposed its provenance.
    drop(unsafe { Box::from_raw(ptr::with_exposed_provenance_mut::<T>(address)) });
}

/// Counts the objects that depend on one. libibverbs refuses to destroy it while there are any.
#[derive(Default)]
pub(super) struct Dependents(Arc<()>);

/// Counts as one of the [`Dependents`] until it is dropped.
pub(super) struct Dependency {
    _count: Arc<()>,
}

impl Dependents {
    pub fn add(&self) -> Dependency {
        Dependency { _count: self.0.clone() }
    }

    pub fn check_none(&self) -> Result<()> {
        if Arc::strong_count(&self.0) == 1 { Ok(()) } else { Err(BUSY) }
    }
}
