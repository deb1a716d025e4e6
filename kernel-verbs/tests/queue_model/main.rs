//! The library's real locks and work queues on loom, which tries the orders in which threads may run.
//!
//! The files from `src` are compiled unchanged. Beneath them stand loom's atomics (`sync`) and
//! modelled threads (`threads`). Each model also runs with a [`fault`], to show that it can fail.
#![allow(dead_code, reason = "the models use only part of each file from src")]

extern crate alloc;

#[path = "../../src/biased_lock.rs"]
mod biased_lock;
#[path = "../../src/raw/circular.rs"]
mod circular;
#[path = "../../src/in_use.rs"]
mod in_use;
#[path = "../../src/request_id.rs"]
mod request_id;
#[path = "../../src/ring_choice.rs"]
mod ring_choice;
#[path = "../../src/raw/shared_queue.rs"]
mod shared_queue;
#[path = "../../src/raw/use_log.rs"]
mod use_log;
#[path = "../../src/raw/work_queue.rs"]
mod work_queue;

mod fault;
mod models;
mod segment;
mod sync;
mod threads;
