//! What a request names at the peer: an address in its memory, or the path to its UD queue pair.

use alloc::sync::Arc;

use kernel_verbs_abi::command::{CreateAh, ObjectKind};
use kernel_verbs_abi::verbs::AddressAttr;

use crate::error::Result;
use crate::object::Object;
use crate::pd::ProtectionDomain;

/// An address in a peer's memory, with the key that opens it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// The peer's own virtual address.
    #[doc(alias = "remote_addr")]
    pub address: u64,
    /// The key of its region or window.
    pub rkey: u32,
}

impl Remote {
    /// The address `bytes` further on.
    #[inline(always)]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// The path to a UD destination. Clones share it, and posted requests keep it alive.
#[derive(Clone)]
#[doc(alias("ibv_ah", "ibv_destroy_ah"))]
pub struct AddressHandle(pub(crate) Arc<Object>);

impl ProtectionDomain {
    /// Creates an address handle.
    #[doc(alias = "ibv_create_ah")]
    pub fn create_ah(&self, address: &AddressAttr) -> Result<AddressHandle> {
        let handle = self.context().call(&CreateAh { pd: self.0.handle(), address: *address })?;
        Ok(AddressHandle(Arc::new(Object::in_pd(&self.0, ObjectKind::AH, handle))))
    }
}
