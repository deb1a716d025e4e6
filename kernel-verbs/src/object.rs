//! An object in the proxy, with the memory that the host may touch until it is destroyed.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::mem;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{Destroy, ObjectKind};

use crate::context::Context;
use crate::error::Result;
use crate::in_use::Usage;
use crate::mutex::Mutex;
use crate::pages::Pages;

/// Dropping it destroys the object, at once or after the last request that names it.
pub(crate) struct Object {
    kind: ObjectKind,
    handle: AtomicU32,
    pub usage: Usage,
    dependencies: Mutex<Dependencies>,
    pub context: Context,
}

/// What must outlive the object.
#[derive(Default)]
struct Dependencies {
    memory: Option<Pages>,
    /// The region under a window.
    region: Option<Arc<Object>>,
    pd: Option<Arc<Object>>,
}

impl Object {
    pub fn new(context: &Context, kind: ObjectKind, handle: Handle) -> Self {
        let (usage, dependencies) = (Usage::new(), Mutex::default());
        Self { kind, handle: handle.bits.into(), usage, dependencies, context: context.clone() }
    }

    pub fn in_pd(pd: &Arc<Object>, kind: ObjectKind, handle: Handle) -> Self {
        let mut object = Self::new(&pd.context, kind, handle);
        object.dependencies.get_mut().pd = Some(pd.clone());
        object
    }

    #[inline(always)]
    pub fn handle(&self) -> Handle {
        Handle { bits: self.handle.load(Relaxed) }
    }

    /// Takes over `pages`, and frees those that it had. The host must have let go of those.
    pub fn set_memory(&self, pages: Pages) {
        self.dependencies.lock().memory = Some(pages);
    }

    /// For a window: takes over the region that it is bound to, and returns the previous one.
    pub fn replace_region(&self, region: Arc<Object>) -> Option<Arc<Object>> {
        self.dependencies.lock().region.replace(region)
    }

    /// Succeeds once the host has confirmed that the object is gone.
    pub fn destroy(&self) -> Result<()> {
        if self.handle() != Handle::NONE {
            self.context.call(&Destroy { kind: self.kind, object: self.handle() })?;
            self.handle.store(Handle::NONE.bits, Relaxed);
            // The application may now do as it likes with its own memory.
            self.dependencies.lock().memory.take_if(|pages| pages.is_borrowed());
        }
        Ok(())
    }

    /// Drops a reference without a hypercall. If it was the last, a later control verb destroys the
    /// object. The context must have a queue, whose destruction is such a verb.
    pub fn release_later(this: Arc<Self>) {
        if let Some(mut object) = Arc::into_inner(this) {
            object.defer_destruction();
        }
    }

    /// Moves all that the object owns to `in_use`, and leaves nothing to destroy here.
    fn defer_destruction(&mut self) {
        let handle = Handle { bits: mem::replace(self.handle.get_mut(), Handle::NONE.bits) };
        let mut successor = Self::new(&self.context, self.kind, handle);
        mem::swap(&mut successor.dependencies, &mut self.dependencies);
        let usage = mem::replace(&mut self.usage, Usage::new());
        self.context.in_use().defer(usage, Box::new(successor));
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if self.usage.was_posted() {
            self.defer_destruction();
            self.context.in_use().destroy_unused();
        } else if self.destroy().is_err() {
            mem::forget(self.dependencies.get_mut().memory.take());
        }
    }
}
