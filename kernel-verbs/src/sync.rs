//! What the sleeping code is built from. `tests/model` compiles that code against a module of this
//! name that has loom's types.

pub(crate) use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use kernel_verbs_abi::mailbox::MAILBOX_LINES;
pub(crate) use kernel_verbs_abi::mailbox::Mailbox;
use kernel_verbs_abi::shared::SharedLines;

pub(crate) use crate::mutex::Mutex;

pub(crate) type MailboxLines = SharedLines<MAILBOX_LINES>;
