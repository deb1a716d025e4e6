//! A program that runs as a Linux process.
//!
//! The proxy reaches only what lies in the guest's RAM file, and a process's memory does not. So
//! pinning a page copies it into that file, and maps the file in its place. The last unpin makes it
//! private again.
//!
//! | module | job |
//! |---|---|
//! | `device` | gets the RAM file and the hypercall device from the launcher |
//! | `pins` | decides which pages move, and where to |
//! | `space`, `maps` | say which parts of the file are pinned, and where they are mapped |
//! | `remap` | moves pages without losing a byte |
//! | `pause`, `restart` | hold the other threads still meanwhile, and hide that from them |
//! | `snapshot` | gives the child of a `fork` copies of the pinned pages |
#![allow(unsafe_code)]

mod device;
mod maps;
mod pause;
mod pins;
mod remap;
mod restart;
mod snapshot;
mod space;

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

pub(crate) use self::device::{Device, INHERITED};
pub(crate) use self::pins::{Pins, Refusal};
use self::snapshot::Snapshot;

/// Held throughout an attempt to attach. It comes before [`PINS`].
static IS_ATTACHED: Mutex<bool> = Mutex::new(false);
/// Null, or a leaked box.
static DEVICE: AtomicPtr<Device> = AtomicPtr::new(ptr::null_mut());
static PINS: Mutex<Option<Pins>> = Mutex::new(None);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn device() -> Option<&'static Device> {
    // SAFETY: the box is freed only in the child of a fork, which has no other thread.
    unsafe { DEVICE.load(Acquire).as_ref() }
}

/// Nothing, until the device has been opened in this process.
pub(crate) fn pins() -> MutexGuard<'static, Option<Pins>> {
    lock(&PINS)
}

/// Opens the device and then calls `handshake`, unless that has succeeded in this process.
pub(crate) fn attach_once(handshake: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    static WATCH_FORKS: Once = Once::new();

    // SAFETY: the handlers are safe to call around any fork.
    WATCH_FORKS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
    let mut is_attached = lock(&IS_ATTACHED);
    if !*is_attached {
        if device().is_none() {
            let (device, ram) = Device::open()?;
            *pins() = Some(Pins::new(ram)?);
            DEVICE.store(Box::into_raw(Box::new(device)), Release);
        }
        handshake()?;
        *is_attached = true;
    }
    Ok(())
}

/// What the forking thread holds from before the fork until after it.
struct Fork {
    snapshot: Option<Snapshot>,
    pins: MutexGuard<'static, Option<Pins>>,
    is_attached: MutexGuard<'static, bool>,
}

thread_local! {
    static FORK: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    let (is_attached, pins) = (lock(&IS_ATTACHED), lock(&PINS));
    // The first use of the variable may allocate, which is not possible once threads are paused.
    FORK.set(None);
    let snapshot = pins.as_ref().and_then(Pins::snapshot);
    FORK.set(Some(ManuallyDrop::new(Fork { snapshot, pins, is_attached })));
}

fn take_fork() -> Option<Fork> {
    FORK.take().map(ManuallyDrop::into_inner)
}

extern "C" fn in_parent() {
    let Some(mut fork) = take_fork() else { return };
    if let Some(snapshot) = fork.snapshot.take() {
        snapshot.end_in_parent();
    }
}

extern "C" fn in_child() {
    let Some(mut fork) = take_fork() else { return };
    if let Some(snapshot) = fork.snapshot.take() {
        snapshot.end_in_child();
    }
    (*fork.pins, *fork.is_attached) = (None, false);
    let device = DEVICE.swap(ptr::null_mut(), AcqRel);
    if !device.is_null() {
        // SAFETY: it came from a box, and the only thread is not in a call that has borrowed it.
        unsafe { Box::from_raw(device) }.leave_to_parent();
    }
    kernel_verbs::internal::forget_attachment();
}
