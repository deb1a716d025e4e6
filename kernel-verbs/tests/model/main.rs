//! The library's real sleeping code on loom, which tries the orders in which threads may run.
//!
//! The files from `src` are compiled unchanged. Beneath them stand a modelled kernel (`platform`),
//! loom's atomics (`sync`) and a modelled proxy (`link`). The model's clock moves only when every
//! thread is blocked, so a lost wake-up shows as a wait that lasts until its deadline.
#![allow(dead_code, reason = "the models use only part of each file from src")]

extern crate alloc;

#[path = "../../src/block_on.rs"]
mod block_on;
#[path = "../../src/clock.rs"]
mod clock;
#[path = "../../src/device.rs"]
mod device;
#[path = "../../src/pollable.rs"]
mod pollable;
#[path = "../../src/reactor.rs"]
mod reactor;
#[path = "../../src/readiness.rs"]
mod readiness;
#[path = "../../src/run_queue.rs"]
mod run_queue;
#[path = "../../src/sleepers.rs"]
mod sleepers;
#[path = "../../src/wait.rs"]
mod wait;
#[path = "../../src/wait_set.rs"]
mod wait_set;

mod link;
mod models;
mod platform;
mod sync;

use kernel_verbs::Errno;

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, PartialEq)]
enum Error {
    NoEvent,
    TimedOut,
    Lost(String),
}

impl Error {
    fn errno(&self) -> Option<Errno> {
        (*self == Self::NoEvent).then_some(Errno::EAGAIN)
    }
}
