//! Protection domains.

use alloc::rc::Rc;

use kernel_verbs_abi::command::{AllocPd, ObjectKind};

use crate::object::Object;
use crate::{Context, Result};

/// A protection domain (`ibv_pd`): its queue pairs reach only its memory. Clones share it.
#[derive(Clone)]
pub struct ProtectionDomain(pub(crate) Rc<Object>);

impl ProtectionDomain {
    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }
}

impl Context {
    /// Allocates a protection domain.
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        let handle = self.call(&AllocPd {})?;
        Ok(ProtectionDomain(Rc::new(Object::new(self, ObjectKind::PD, handle))))
    }
}
