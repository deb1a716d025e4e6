//! The guest's one link to the proxy: the handshake, and hypercalls through the mailbox.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::{format, vec};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};
use core::time::Duration;

use kernel_verbs_abi::command::{Command, Hello, tail_offset};
use kernel_verbs_abi::mailbox::{BODY_BYTES, Call, DataPath, Mailbox, REASON_BYTES};
use kernel_verbs_abi::sleep::{Activity, Sleeper};
use kernel_verbs_abi::verbs::Errno;
use kernel_verbs_abi::{Handle, VERSION};
use spin::Once;
use zerocopy::{FromZeros, IntoBytes};

use crate::mutex::Mutex;
use crate::platform::{self, Platform, mailbox_of, read_time_stamp};
use crate::wait::Patience;
use crate::{Error, Result, time};

/// Pinning many gigabytes is the slowest thing that a healthy proxy does.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

static LINK: Once<Link> = Once::new();

pub(crate) struct Link {
    pub platform: &'static dyn Platform,
    pub mailbox: Mailbox,
    pub data_path: DataPath,
    /// Held by the one thread that may sleep.
    pub sleeper: Mutex<Sleeper>,
    /// The number of the last call. Held for the length of one.
    sequence: Mutex<u64>,
    gave_up: AtomicBool,
    hypercalls: AtomicU64,
    doorbells: AtomicU64,
}

/// Connects the library to the proxy, and calibrates the clock. A runtime calls it once, at boot.
pub fn attach(platform: &'static dyn Platform) -> Result<()> {
    let refuse = |errno, hint: String| Err(Error::verb("handshake", errno, hint));
    if LINK.is_completed() {
        return refuse(Errno::EBUSY, "the guest is attached already".into());
    }
    let mailbox = mailbox_of(platform);
    let greeting = match mailbox.greeting() {
        Ok(greeting) => greeting,
        Err(found) => {
            let hint = format!("no proxy has greeted (found {found:#x}): boot with `univerbs run`");
            return refuse(Errno::ENODEV, hint);
        }
    };
    let (oldest, newest) = (greeting.oldest_version, greeting.newest_version);
    if !(oldest..=newest).contains(&VERSION) {
        let hint = format!(
            "the image has ABI version {VERSION} and the proxy serves {oldest} to {newest}: \
             upgrade the older one"
        );
        return refuse(Errno::EPROTO, hint);
    }

    let link = Link {
        platform,
        mailbox,
        data_path: greeting.data_path,
        sleeper: Mutex::new(Sleeper::new()),
        sequence: Mutex::new(0),
        gave_up: AtomicBool::new(false),
        hypercalls: AtomicU64::new(0),
        doorbells: AtomicU64::new(0),
    };
    let probe_value = read_time_stamp().wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let probe = Box::new(AtomicU64::new(0));
    probe.store(probe_value, SeqCst);
    let Some(probe_address) = platform.physical_address(probe.as_ptr().expose_provenance()) else {
        return refuse(Errno::EFAULT, "the platform gives the heap no physical address".into());
    };
    link.call(Handle::NONE, &Hello { version: VERSION.into(), probe_address, probe_value })?;
    time::calibrate(&link)?;
    platform::install(platform);
    LINK.call_once(|| link);
    Ok(())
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
    LINK.get().map_or(Counters::default(), |link| Counters {
        hypercalls: link.hypercalls.load(Relaxed),
        doorbells: link.doorbells.load(Relaxed),
    })
}

/// Whether the user has pressed Ctrl-C. The guest then has a few seconds to finish.
#[inline]
pub fn stop_requested() -> bool {
    LINK.get().is_some_and(|link| link.mailbox.stop_requested().load(Relaxed) != 0)
}

impl Link {
    pub fn get() -> Result<&'static Self> {
        let hint = "the runtime has not called kernel_verbs::attach";
        LINK.get().ok_or_else(|| Error::verb("handshake", Errno::ENODEV, hint))
    }

    pub fn ring_doorbell(&self) {
        self.doorbells.fetch_add(1, Relaxed);
        self.platform.ring_doorbell();
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.mailbox.is_lost() || self.gave_up.load(Relaxed)
    }

    #[cold]
    pub fn lost(&self) -> Error {
        Error::Lost(match self.mailbox.lost_reason(&mut [0; REASON_BYTES]) {
            Some(reason) => String::from_utf8_lossy(reason).into(),
            None => format!("the proxy has not answered for {REPLY_TIMEOUT:?}"),
        })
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
        if tail_offset::<C>() + tail.len() > BODY_BYTES {
            let hint = format!("{} bytes do not fit a hypercall", tail.len());
            return Err(Error::verb(C::VERB.phrase(), Errno::EINVAL, hint));
        }
        let mut sequence = self.sequence.lock();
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
        let reply = Patience::new(self, Activity::CALL, REPLY_TIMEOUT.into())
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
                self.gave_up.store(true, Relaxed);
                Err(self.lost())
            }
        }
    }

    /// Rises whenever the proxy has news that no completion brings.
    pub fn notices(&self) -> u64 {
        self.mailbox.notices().load(SeqCst)
    }

    /// Repeats `attempt` after each notice from the proxy, for as long as it fails with `EAGAIN`.
    pub fn retry_on_notice<T>(
        &self,
        deadline: time::Deadline,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let deadline = deadline.instant();
        loop {
            let seen = self.notices();
            match attempt() {
                Err(error) if error.errno() == Some(Errno::EAGAIN) => {}
                outcome => return outcome,
            }
            Patience::new(self, Activity::NOTICE, deadline.into())
                .without_spinning()
                .until(|| (self.notices() != seen).then_some(()))?;
        }
    }
}
