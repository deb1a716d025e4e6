//! Protection domains.

use alloc::sync::Arc;

use kernel_verbs_abi::command::{AllocPd, ObjectKind};

use crate::context::Context;
use crate::error::Result;
use crate::object::Object;

/// A protection domain: its queue pairs reach only its memory. Clones share it.
#[derive(Clone)]
#[doc(alias("ibv_pd", "ibv_dealloc_pd"))]
pub struct ProtectionDomain(pub(crate) Arc<Object>);

impl ProtectionDomain {
    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }
}

impl Context {
    /// Allocates a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        let handle = self.call(&AllocPd {})?;
        Ok(ProtectionDomain(Arc::new(Object::new(self, ObjectKind::PD, handle))))
    }
}
