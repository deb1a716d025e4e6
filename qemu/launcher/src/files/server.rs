//! The thread that takes a guest's calls, and tells it when a stream has become ready.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;

use anyhow::{Context, Result};
use hermit_app_abi::files::{SETUP, Setup, VARIABLES};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::{read, retry_on_intr, write};
use rustix::thread::{CapabilitySet, capabilities, futex, set_capabilities};
use zerocopy::IntoBytes;

use super::grants::Grants;
use super::memory::Memory;
use super::session::Session;
use crate::stderr::report;

/// One guest's file server. Its thread starts at the first call, so that a guest which makes none
/// pays nothing, and it ends when this is dropped.
pub struct Server {
    shared: Arc<Shared>,
    /// The thread takes them when it starts.
    grants: Option<Grants>,
}

struct Shared {
    doorbell: OwnedFd,
    must_stop: AtomicBool,
}

impl Shared {
    /// Whether the doorbell has rung since the last call.
    fn take_ring(&self) -> bool {
        read(&self.doorbell, &mut [0; 8]).is_ok()
    }
}

/// An eventfd fails only when its count is about to overflow, and then it is readable anyway.
fn signal(eventfd: &OwnedFd) {
    let _ = write(eventfd, &1_u64.to_ne_bytes());
}

/// Linux keeps those bits when root writes to a file, unless its thread lacks this capability.
fn let_writes_clear_set_id_bits() -> io::Result<()> {
    let mut sets = capabilities(None)?;
    if sets.effective.contains(CapabilitySet::FSETID) {
        sets.effective.remove(CapabilitySet::FSETID);
        set_capabilities(None, sets)?;
    }
    Ok(())
}

impl Server {
    pub fn new(grants: Grants) -> io::Result<Self> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self {
            shared: Arc::new(Shared { doorbell, must_stop: false.into() }),
            grants: Some(grants),
        })
    }

    /// The eventfd through which the guest announces a call.
    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.shared.doorbell.as_fd()
    }

    /// Tells a guest that has not booted yet where its server is, and gives it its variables.
    pub fn write_setup(&self, ram: &File) -> io::Result<()> {
        let variables = self.grants.as_ref().map_or("", |grants| &grants.variables);
        let doorbell_fd = self.doorbell().as_raw_fd();
        let setup = Setup { doorbell_fd, variable_bytes: variables.len() as u32 };
        ram.write_all_at(variables.as_bytes(), VARIABLES)?;
        ram.write_all_at(setup.as_bytes(), SETUP)
    }

    /// The descriptor that becomes readable when [`poll`](Self::poll) has work to do.
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.grants.is_some().then(|| self.doorbell())
    }

    /// Starts the thread if the guest has made its first call. A VM is woken by its `interrupt`, and
    /// a process, which has none, by a futex in its RAM.
    pub fn poll(&mut self, ram: &File, interrupt: Option<&OwnedFd>) -> Result<()> {
        let Some(grants) = self.grants.take_if(|_| self.shared.take_ring()) else { return Ok(()) };
        let start = || {
            let mut thread = Thread {
                memory: Memory::new(ram)?,
                session: Session::new(grants)?,
                interrupt: interrupt.map(OwnedFd::try_clone).transpose()?,
                shared: self.shared.clone(),
            };
            thread::Builder::new().name("files".into()).spawn(move || {
                if let Err(error) = let_writes_clear_set_id_bits().and_then(|()| thread.run()) {
                    report!("error: the file server failed: {error}");
                    std::process::exit(1);
                }
            })
        };
        start().map(drop).context("cannot start the file server")
    }
}

impl Drop for Server {
    /// It does not wait for the thread, which a slow disk may hold up. Every write that the guest
    /// was told of has been made.
    fn drop(&mut self) {
        self.shared.must_stop.store(true, SeqCst);
        signal(&self.shared.doorbell);
    }
}

struct Thread {
    memory: Memory,
    session: Session,
    interrupt: Option<OwnedFd>,
    shared: Arc<Shared>,
}

impl Thread {
    fn run(&mut self) -> io::Result<()> {
        let channel = self.memory.channel();
        let mut served = 0;
        while !self.shared.must_stop.load(SeqCst) {
            let number = channel.requests.load(SeqCst);
            if number != served {
                let request = channel.take();
                let result = retry_on_intr(|| self.session.serve(request, &self.memory));
                let result =
                    result.map_or_else(|error| -i64::from(error.raw_os_error()), |it| it as _);
                channel.result.store(result, Relaxed);
                served = number;
                channel.replies.store(served, SeqCst);
                if channel.is_asleep.load(SeqCst) != 0 {
                    self.wake();
                }
            }

            let doorbell = PollFd::new(&self.shared.doorbell, PollFlags::IN);
            let mut fds: Vec<_> = [doorbell].into_iter().chain(self.session.awaited()).collect();
            retry_on_intr(|| poll(&mut fds, None))?;
            if fds[1..].iter().any(|fd| !fd.revents().is_empty()) {
                self.session.forget_awaited();
                channel.notices.fetch_add(1, SeqCst);
                self.wake();
            }
            self.shared.take_ring();
        }
        Ok(())
    }

    fn wake(&self) {
        let word = &self.memory.channel().wakes;
        word.fetch_add(1, SeqCst);
        match &self.interrupt {
            Some(interrupt) => signal(interrupt),
            // It fails only for an address that is not mapped.
            None => _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32),
        }
    }
}
