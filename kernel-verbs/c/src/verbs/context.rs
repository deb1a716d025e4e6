//! An open device, and what it knows about its objects.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::cell::UnsafeCell;
use core::mem::offset_of;

use kernel_verbs::internal::Mutex;

use super::async_events::AsyncEvents;
use crate::event_thread::Task;
use crate::failure::{INVALID, Result};
use crate::sys::{ibv_context, verbs_context};
use crate::system::{Process, system};

/// The kinds of objects, in the order in which closing a context destroys them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Window,
    Qp,
    Srq,
    Ah,
    Mr,
    Cq,
    Pd,
}

/// Frees the object at an address.
pub(super) type Destructor = unsafe fn(usize);

#[repr(C)]
pub(crate) struct Context {
    pub(super) c: UnsafeCell<verbs_context>,
    pub(super) process: Process,
    /// By kind and address.
    pub(super) objects: Mutex<BTreeMap<(Kind, usize), Destructor>>,
    pub(super) events: Arc<AsyncEvents>,
    pub(super) _fetch_events: Task,
    pub raw: kernel_verbs::Context,
}

impl Context {
    const C_OFFSET: usize = offset_of!(verbs_context, context);

    /// Fails for null, and for a context that a `fork` has copied.
    ///
    /// # Safety
    /// `context` is null, or came from `ibv_open_device` and stays open for `'a`.
    pub unsafe fn from_c<'a>(context: *mut ibv_context) -> Result<&'a Self> {
        // SAFETY: the caller promises the same.
        let context = unsafe { Self::from_c_of_any_process(context) }?;
        if !context.process.is_current() {
            system().warn(format_args!("a child cannot use its parent's context: open the device"));
            return Err(INVALID);
        }
        Ok(context)
    }

    /// # Safety
    /// As for [`from_c`](Self::from_c).
    pub(super) unsafe fn from_c_of_any_process<'a>(context: *mut ibv_context) -> Result<&'a Self> {
        if context.is_null() {
            return Err(INVALID);
        }
        // SAFETY: `as_c` made the pointer, at this offset into a `Context` whose provenance it
        // exposed.
        Ok(unsafe { &*core::ptr::with_exposed_provenance(context.addr() - Self::C_OFFSET) })
    }

    pub fn as_c(&self) -> *mut ibv_context {
        let start = core::ptr::from_ref(self).expose_provenance();
        core::ptr::with_exposed_provenance_mut(start + Self::C_OFFSET)
    }
}
