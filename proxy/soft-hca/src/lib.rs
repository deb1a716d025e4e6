//! `soft0`: an RDMA device with the semantics of InfiniBand, which moves data between guests with
//! one copy. Each guest has a port of its own on one subnet.
//!
//! | to follow | read |
//! |---|---|
//! | the verbs | `verbs`, and `transitions` for the QP state machine |
//! | a send queue: order, retries, flushing | `send_queue`, and `scheduler` for whose turn it is |
//! | the usual short request | `direct`, after `route` |
//! | any other request | `connected` or `datagram`, then `keys` and `copy` |
//! | why a request has failed | `diagnosis` |
//! | connecting by address | `connections` |

mod attempt;
mod connected;
mod connections;
mod copy;
mod datagram;
mod diagnosis;
mod direct;
mod groups;
mod keys;
mod port;
mod queues;
mod round_robin;
mod route;
mod scheduler;
mod send_queue;
mod transitions;
mod verbs;

use std::collections::HashMap;

use slab::Slab;
use univerbs_device::{AddressAttr, ContextId, GuestId, PdId, QpId};

use crate::connections::Connections;
use crate::groups::Groups;
use crate::keys::Keys;
use crate::queues::{Completions, Qp, Srq};
use crate::scheduler::Scheduler;

/// The device's name.
pub const NAME: &str = "soft0";

/// The embedded device.
#[derive(Default)]
pub struct SoftHca {
    contexts: Slab<GuestId>,
    pds: Slab<ContextId>,
    keys: Keys,
    qps: Slab<Qp>,
    srqs: Slab<Srq>,
    ahs: Slab<(PdId, AddressAttr)>,
    completions: Completions,
    scheduler: Scheduler,
    connections: Connections,
    qps_by_number: HashMap<u32, QpId>,
    last_qp_number: u32,
    groups: Groups,
}
