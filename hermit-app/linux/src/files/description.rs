//! An open object, with its flags.

use alloc::sync::Arc;
use core::any::Any;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs::time::Instant;
use linux_raw_sys::general as linux;

use super::host::HostFile;
use super::object::{Object, Ready};
use crate::errno::{Errno, Result, ensure};
use crate::memory::Contents;
use crate::wait;

/// These flags matter only while a file is being opened.
const OPENING_FLAGS: u32 =
    linux::O_CREAT | linux::O_EXCL | linux::O_NOCTTY | linux::O_TRUNC | linux::O_CLOEXEC;

pub struct Description {
    pub object: Arc<dyn Object>,
    flags: AtomicU32,
}

impl Description {
    /// `flags` are those of `open`.
    pub fn new(object: impl Object, flags: u32) -> Arc<Self> {
        Arc::new(Self { object: Arc::new(object), flags: (flags & !OPENING_FLAGS).into() })
    }

    pub fn flags(&self) -> u32 {
        self.flags.load(Relaxed)
    }

    pub fn set_flag(&self, flag: u32, is_set: bool) {
        self.flags.update(Relaxed, Relaxed, |all| if is_set { all | flag } else { all & !flag });
    }

    pub fn blocks(&self) -> bool {
        self.flags() & linux::O_NONBLOCK == 0
    }

    /// Fails unless it is open for `access`, which is `O_RDONLY` or `O_WRONLY`.
    pub fn check_access(&self, access: u32) -> Result<()> {
        let granted = self.flags() & (linux::O_ACCMODE | linux::O_PATH);
        ensure(granted == access || granted == linux::O_RDWR, Errno::EBADF)
    }

    /// Its object, if that is a `T`.
    pub fn downcast<T: Object>(&self) -> Option<Arc<T>> {
        (self.object.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// What `mmap` shows of it: a file, or nothing but zeros.
    pub fn contents(&self) -> Result<Option<Arc<dyn Contents>>> {
        self.check_access(linux::O_RDONLY).map_err(|_| Errno::EACCES)?;
        match self.downcast::<HostFile>() {
            Some(file) if file.kind() == linux::S_IFREG => Ok(Some(file)),
            Some(file) if file.path() == "/dev/zero" => Ok(None),
            _ => Err(Errno::ENODEV),
        }
    }

    /// Repeats `attempt`, whenever one of `events` holds, for as long as it fails with `EAGAIN`.
    /// That is also the error if the description does not block, or if `deadline` passes.
    pub fn when_ready<T>(
        &self,
        events: Ready,
        deadline: Option<Instant>,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        loop {
            match attempt() {
                Err(Errno::EAGAIN) if self.blocks() => {}
                outcome => return outcome,
            }
            let look = || self.object.ready().intersects(events | Ready::ALWAYS).then_some(());
            wait::until(deadline, look)
                .map_err(|errno| if errno == Errno::ETIMEDOUT { Errno::EAGAIN } else { errno })?;
        }
    }
}
