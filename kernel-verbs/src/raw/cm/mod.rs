//! librdmacm as it is: identifiers, event channels and events.
//!
//! An [`Id`] is the connection manager's counterpart of a socket. No call on it waits: what takes
//! time ends with an [`Event`], which comes from the identifier itself or from its [`EventChannel`].
//! As when librdmacm is used without `rdma_create_qp`, the caller moves its own queue pair through
//! the states, with the attributes that [`Id::init_qp_attr`] gives.
//!
//! ```no_run
//! use core::time::Duration;
//! use kernel_verbs::raw::cm::{CmEventKind, ConnParam, Id, PortSpace};
//! use kernel_verbs::{Context, QpState, Result, raw};
//!
//! const TIMEOUT: Duration = Duration::from_secs(5);
//!
//! fn connect(context: &Context, qp: &raw::QueuePair) -> Result<Id> {
//!     let id = Id::create(context, None, PortSpace::TCP)?;
//!     let expect = |kind| id.get_event(TIMEOUT).map(|event| assert_eq!(event.kind, kind));
//!     let enter = |state| id.init_qp_attr(state).and_then(|(attr, mask)| qp.modify(&attr, mask));
//!
//!     id.resolve_addr(None, ([192, 0, 2, 1], 7471).into(), TIMEOUT)?;
//!     expect(CmEventKind::ADDRESS_RESOLVED)?;
//!     id.resolve_route(TIMEOUT)?;
//!     expect(CmEventKind::ROUTE_RESOLVED)?;
//!     enter(QpState::INIT)?;
//!     id.connect(Some(qp), ConnParam::default(), b"hello")?;
//!     expect(CmEventKind::CONNECT_RESPONSE)?;
//!     [QpState::INIT, QpState::RTR, QpState::RTS].into_iter().try_for_each(enter)?;
//!     id.establish()?;
//!     Ok(id)
//! }
//! ```

mod id;
mod members;

pub use id::{Addresses, Event, EventChannel, Id, get_addr_info};
pub use kernel_verbs_abi::addressing::{
    CmEventKind, CmOption, ConnParam, PortSpace, RejectReason, SidrStatus, UDP_QKEY,
};
