//! What the concurrent code is built from. `tests/model` and `tests/queue_model` compile that code
//! against a module of this name that has loom's types.

pub(crate) use core::cell::UnsafeCell;
pub(crate) use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use kernel_verbs_abi::mailbox::MAILBOX_LINES;
pub(crate) use kernel_verbs_abi::mailbox::Mailbox;
use kernel_verbs_abi::shared::SharedLines;

pub(crate) use crate::mutex::{Mutex, RawMutex};

pub(crate) type MailboxLines = SharedLines<MAILBOX_LINES>;

/// A thread gets the bias of a lock after taking its mutex this often in a row. Revoking a bias
/// interrupts every processor, so it must be rare beside the work that the bias saves.
pub(crate) const LOCKS_BEFORE_BIAS: u32 = 4096;
