//! What a request names at the peer: a place in its memory, or the way to its UD queue pair.

use alloc::sync::Arc;

use kernel_verbs_abi::command::{CreateAh, ObjectKind};
use kernel_verbs_abi::verbs::AddressAttr;

use crate::error::Result;
use crate::object::Object;
use crate::pd::ProtectionDomain;

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The peer's own virtual address.
    pub address: u64,
    /// The key of its region or window.
    pub rkey: u32,
}

impl Remote {
    /// The place `bytes` further on.
    #[inline(always)]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// The way to a UD destination (`ibv_ah`). Posted requests keep it alive.
#[derive(Clone)]
pub struct AddressHandle(pub(crate) Arc<Object>);

impl ProtectionDomain {
    /// Creates an address handle.
    pub fn create_ah(&self, address: &AddressAttr) -> Result<AddressHandle> {
        let handle = self.context().call(&CreateAh { pd: self.0.handle(), address: *address })?;
        Ok(AddressHandle(Arc::new(Object::in_pd(&self.0, ObjectKind::AH, handle))))
    }
}
