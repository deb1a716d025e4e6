//! The guest's one link to the proxy: hypercalls through the mailbox.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::string::String;
use alloc::{format, vec};
use core::ops::Deref;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};
use core::time::Duration;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{Command, tail_offset};
use kernel_verbs_abi::mailbox::{BODY_BYTES, Call, DataPath, REASON_BYTES};
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::verbs::Errno;
use zerocopy::{FromZeros, IntoBytes};

use crate::clock::Deadline;
use crate::device::{Device, REPLY_TIMEOUT};
use crate::in_use::InUse;
use crate::mutex::Mutex;
use crate::wait::Wait;
use crate::{Error, Result};

/// Null, or a leaked box.
static LINK: AtomicPtr<Link> = AtomicPtr::new(ptr::null_mut());

/// The hypercall device, which it derefs to, and the calls that go through it.
pub(crate) struct Link {
    device: Device,
    pub data_path: DataPath,
    pub in_use: InUse,
    /// The number of the last call. The mailbox holds one call, so the caller keeps this locked
    /// until it has read the reply.
    sequence: Mutex<u64>,
    hypercalls: AtomicU64,
    doorbells: AtomicU64,
}

impl Deref for Link {
    type Target = Device;

    #[inline(always)]
    fn deref(&self) -> &Device {
        &self.device
    }
}

/// How often the guest has left for the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Commands sent through the mailbox.
    pub hypercalls: u64,
    /// Writes to the doorbell: one for each hypercall, and one whenever a post found the proxy asleep.
    pub doorbells: u64,
}

/// The guest's exits since it attached.
pub fn counters() -> Counters {
    Link::attached().map_or(Counters::default(), |link| Counters {
        hypercalls: link.hypercalls.load(Relaxed),
        doorbells: link.doorbells.load(Relaxed),
    })
}

/// Whether the user has pressed Ctrl-C. The guest then has a few seconds to finish.
#[inline]
pub fn stop_requested() -> bool {
    Link::attached().is_some_and(|link| link.stop_requested())
}

impl Link {
    pub fn new(device: Device, data_path: DataPath) -> Self {
        let (in_use, sequence, hypercalls, doorbells) = Default::default();
        Self { device, data_path, in_use, sequence, hypercalls, doorbells }
    }

    /// Makes this the link of the whole guest.
    pub fn install(self) {
        LINK.store(Box::leak(Box::new(self)), Release);
    }

    /// Leaves the guest without a link. Objects keep the one that they were made on.
    pub fn uninstall() {
        LINK.store(ptr::null_mut(), Release);
    }

    #[inline]
    pub fn attached() -> Option<&'static Self> {
        // SAFETY: only `install` stores a pointer, to a box that is never freed.
        unsafe { LINK.load(Acquire).as_ref() }
    }

    pub fn get() -> Result<&'static Self> {
        let hint = "the runtime has not called kernel_verbs::attach";
        Self::attached().ok_or_else(|| Error::verb("handshake", Errno::ENODEV, hint))
    }

    /// The end of a wait for the proxy. A traced guest also waits for whoever reads its trace.
    pub fn deadline_for_proxy(&self, timeout: Duration) -> Deadline {
        if self.mailbox.is_traced().load(Relaxed) == 0 { timeout.into() } else { Deadline::NEVER }
    }

    pub fn ring_doorbell(&self) {
        self.doorbells.fetch_add(1, Relaxed);
        self.platform.ring_doorbell();
    }

    pub fn call<C: Command>(&self, context: Handle, command: &C) -> Result<C::Reply> {
        self.call_with(context, command, &[], &mut []).map(|(reply, _)| reply)
    }

    /// Also sends `tail`, and returns how much of `reply_tail` was filled.
    pub fn call_with<C: Command>(
        &self,
        context: Handle,
        command: &C,
        tail: &[u8],
        reply_tail: &mut [u8],
    ) -> Result<(C::Reply, usize)> {
        // In the child of a fork, a thread that no longer exists may hold the lock.
        if self.is_lost() {
            return Err(self.lost());
        }
        self.call_locked(&mut self.sequence.lock(), context, command, tail, reply_tail)
    }

    /// Whether some thread is in a hypercall.
    pub fn is_in_call(&self) -> bool {
        self.sequence.is_locked()
    }

    /// As [`call_with`](Self::call_with), but gives `None` if another thread is in a hypercall.
    pub fn try_call_with<C: Command>(
        &self,
        context: Handle,
        command: &C,
        tail: &[u8],
        reply_tail: &mut [u8],
    ) -> Option<Result<(C::Reply, usize)>> {
        Some(self.call_locked(&mut *self.sequence.try_lock()?, context, command, tail, reply_tail))
    }

    fn call_locked<C: Command>(
        &self,
        sequence: &mut u64,
        context: Handle,
        command: &C,
        tail: &[u8],
        reply_tail: &mut [u8],
    ) -> Result<(C::Reply, usize)> {
        if tail_offset::<C>() + tail.len() > BODY_BYTES {
            let hint = format!("{} bytes do not fit a hypercall", tail.len());
            return Err(Error::verb(C::VERB.phrase(), Errno::EINVAL, hint));
        }
        if self.is_lost() {
            return Err(self.lost());
        }
        *sequence += 1;
        self.mailbox.write_body(0, command.as_bytes());
        self.mailbox.write_body(tail_offset::<C>(), tail);
        let length = (tail_offset::<C>() + tail.len()) as u64;
        let length = self.exchange(Call { sequence: *sequence, verb: C::VERB, context, length })?;

        let mut reply = C::Reply::new_zeroed();
        self.mailbox.read_body(0, reply.as_mut_bytes());
        let filled = length.saturating_sub(tail_offset::<C::Reply>()).min(reply_tail.len());
        self.mailbox.read_body(tail_offset::<C::Reply>(), &mut reply_tail[..filled]);
        Ok((reply, filled))
    }

    /// Returns the length of a successful reply.
    fn exchange(&self, call: Call) -> Result<usize> {
        self.hypercalls.fetch_add(1, Relaxed);
        self.mailbox.post_call(call);
        self.ring_doorbell();
        let reply = Wait::new(self, Activity::CALL, self.deadline_for_proxy(REPLY_TIMEOUT))
            .until(|| self.mailbox.reply_to(call.sequence));
        match reply {
            Ok((Errno(0), length)) => Ok(length),
            Ok((errno, length)) => {
                let mut hint = vec![0; length.min(REASON_BYTES)];
                self.mailbox.read_body(0, &mut hint);
                Err(Error::verb(call.verb.phrase(), errno, String::from_utf8_lossy(&hint)))
            }
            // The call may still be carried out, so nothing about the host is certain any more.
            Err(_) => {
                self.give_up();
                Err(self.lost())
            }
        }
    }
}
