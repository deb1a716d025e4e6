//! RDMA verbs for unikernels. Control verbs are hypercalls to the univerbs proxy; posts and polls
//! go through shared rings and never leave the guest.
//!
//! ```no_run
//! use core::time::Duration;
//! use kernel_verbs::{Access, Connection, Context, Error, QpConfig, RC, Request};
//!
//! fn write_to_ourselves() -> Result<(), Error> {
//!     let context = Context::open()?;
//!     let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(16)?);
//!
//!     let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::REMOTE_WRITE)?;
//!     let ourselves = Connection::new(&port, port.own_address(), qp.number());
//!     let qp = qp.connect(&ourselves)?;
//!
//!     let target = pd.region(5, Access::REMOTE_WRITE)?;
//!     let mut message = pd.buffer(5)?;
//!     message.copy_from_slice(b"hello");
//!     qp.post(Request::write(message, target.remote(0)))?;
//!     let message = cq.wait(Duration::from_secs(1))?.check()?.take_buffer();
//!     Ok(())
//! }
//! ```
//!
//! | to | see |
//! |---|---|
//! | open the device | [`Context`], [`Port`], [`ProtectionDomain`] |
//! | get memory | [`Buffer`] (exclusive), [`SharedBuffer`] (read-only), [`Region`] (remotely accessible) |
//! | post | [`QueuePair`], [`Request`], [`SharedReceiveQueue`] |
//! | complete | [`CompletionQueue`], [`Completion`], [`PendingRequest`] |
//! | wait for many things | [`WaitSet`], [`Executor`], [`time`] |
//! | connect by address | [`cm`], [`Port::resolve`] |
//! | meet the other guests of a job | [`Job`] |
//! | write C-style verbs | [`raw`] |
//! | run on another kernel | [`Platform`], [`attach`] |
//!
//! Safe code cannot corrupt memory: a posted buffer belongs to its queue until a completion hands
//! it back. Any thread may use any object. A thread that has its own queue pair and completion queue
//! posts and polls without an allocation or an atomic instruction; only queues that threads share
//! take a mutex.
#![no_std]

extern crate alloc;

mod address;
mod attach;
mod biased_lock;
mod block_on;
mod clock;
pub mod cm;
mod connect_error;
mod context;
mod cq;
mod device;
mod error;
mod event;
mod executor;
mod in_use;
mod job;
mod link;
mod memory;
mod mutex;
mod object;
mod pages;
mod path;
mod pd;
mod pending;
mod platform;
mod pollable;
mod port;
mod qp;
pub mod raw;
mod reactor;
mod readiness;
mod refused;
mod request;
mod request_id;
mod ring_choice;
mod run_queue;
mod sleepers;
mod srq;
mod stream;
mod submit;
mod sync;
mod threads;
pub mod time;
mod wait;
mod wait_set;

pub use kernel_verbs_abi::mailbox::MAILBOX_BYTES;
pub use kernel_verbs_abi::verbs::*;

pub use address::{AddressHandle, Remote};
pub use attach::attach;
pub use context::Context;
pub use cq::{Completion, CompletionQueue};
pub use error::{Error, FailedRequest, PostError, Result};
pub use event::{AsyncEvent, Subject};
pub use executor::{Executor, JoinHandle, Spawner};
pub use job::Job;
pub use link::{Counters, counters, stop_requested};
pub use memory::{
    Buffer, Buffers, Inline, MemoryWindow, Region, RegionSlice, SharedBuffer, SharedSlice, Sink,
    Source,
};
pub use path::Path;
pub use pd::ProtectionDomain;
pub use pending::PendingRequest;
pub use platform::{PinKind, Platform};
pub use pollable::{Pollable, StopRequest};
pub use port::Port;
pub use qp::{Batch, Connection, QpConfig, QueuePair, RC, UC, UD, state, transport};
pub use raw::cq::Notify;
pub use refused::Refused;
pub use request::{Request, operation};
pub use srq::SharedReceiveQueue;
pub use stream::{Stream, StreamListener};
pub use wait::Wake;
pub use wait_set::WaitSet;

/// For this project's own crates. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::attach::forget_attachment;
    pub use crate::platform::{futex_wait, futex_wake};

    /// A mutex whose waiters sleep on the platform's futex.
    pub type Mutex<T> = crate::mutex::Mutex<T>;
}
