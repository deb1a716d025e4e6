//! Stands in for `src/link.rs`, and plays the proxy with the ABI's real code.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Deref;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::ready::ReadyBits;
use kernel_verbs_abi::sleep::{Activity, Waker};

use crate::Result;
use crate::device::Device;
use crate::platform::{Kernel, mailbox_lines};
use crate::reactor::STOP_BIT;

thread_local! {
    static LINK: Cell<Option<&'static Link>> = const { Cell::new(None) };
}

pub(crate) struct Link {
    device: Device,
    pub kernel: &'static Kernel,
}

impl Deref for Link {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.device
    }
}

pub fn stop_requested() -> bool {
    Link::get().unwrap().stop_requested()
}

impl Link {
    /// Runs `model` with a new link, and frees it: loom repeats a model too often to leak one.
    ///
    /// # Safety
    /// Nothing that refers to the link may outlive the call of `model`.
    pub unsafe fn with(model: impl FnOnce(&'static Self)) {
        let kernel = Box::into_raw(Box::<Kernel>::default());
        // SAFETY: both boxes are freed only after `model`, which keeps no reference to them.
        unsafe {
            let device = Device::new(&*kernel);
            // Loom cannot see through `spin::Once`, so the counters are made before any thread.
            for bit in [0, STOP_BIT] {
                device.reactor.arm(bit);
            }
            let link = Box::into_raw(Box::new(Self { device, kernel: &*kernel }));
            LINK.set(Some(&*link));
            model(&*link);
            LINK.set(None);
            drop((Box::from_raw(link), Box::from_raw(kernel)));
        }
    }

    pub fn get() -> Result<&'static Self> {
        Ok(LINK.get().expect("a model is running"))
    }

    /// The only call is `WATCH_CQ`, and the modelled proxy watches every queue.
    pub fn call<C>(&self, _: Handle, _: &C) -> Result<()> {
        Ok(())
    }

    pub fn try_call_with<C>(&self, _: Handle, _: &C, _: &[u8], _: &mut [u8]) -> Option<Result<()>> {
        Some(Ok(()))
    }
}

/// How the proxy tells the guest of a change that it has published.
pub struct Proxy {
    link: &'static Link,
    waker: Waker,
}

impl Proxy {
    pub fn new(link: &'static Link) -> Self {
        Self { link, waker: Waker::default() }
    }

    pub fn signal(&self, activity: Activity) {
        if self.waker.must_wake(self.link.mailbox.guest_sleep(), activity) {
            self.link.kernel.interrupt();
        }
    }

    pub fn signal_event(&self, bit: u32) {
        ReadyBits(mailbox_lines(self.link.kernel)).set(bit);
        self.signal(Activity::NOTICE);
    }

    pub fn signal_completion(&self, bit: u32) {
        let is_new = ReadyBits(mailbox_lines(self.link.kernel)).set(bit);
        self.signal(
            Activity::COMPLETION | if is_new { Activity::READY } else { Activity::empty() },
        );
    }
}
