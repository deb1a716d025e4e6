//! An object in the proxy, with the memory that the host may touch until it is destroyed.

use alloc::rc::Rc;
use core::cell::Cell;
use core::mem;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{Destroy, ObjectKind};

use crate::pages::Pages;
use crate::{Context, Result};

/// Public only so that sealed traits can name it.
pub struct Object {
    kind: ObjectKind,
    handle: Cell<Handle>,
    pub(crate) memory: Cell<Option<Pages>>,
    /// The region under a window.
    pub(crate) bound: Cell<Option<Rc<Object>>>,
    _pd: Option<Rc<Object>>,
    pub(crate) context: Context,
}

impl Object {
    pub(crate) fn new(context: &Context, kind: ObjectKind, handle: Handle) -> Self {
        let (memory, bound) = Default::default();
        Self { kind, handle: handle.into(), memory, bound, _pd: None, context: context.clone() }
    }

    pub(crate) fn in_pd(pd: &Rc<Object>, kind: ObjectKind, handle: Handle) -> Self {
        let mut object = Self::new(&pd.context, kind, handle);
        object._pd = Some(pd.clone());
        object
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> Handle {
        self.handle.get()
    }

    /// Succeeds once the host has confirmed that the object is gone.
    pub(crate) fn destroy(&self) -> Result<()> {
        if self.handle() != Handle::NONE {
            self.context.call(&Destroy { kind: self.kind, object: self.handle() })?;
            self.handle.set(Handle::NONE);
        }
        Ok(())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if self.destroy().is_err() {
            mem::forget(self.memory.take());
        }
    }
}
