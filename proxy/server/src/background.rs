//! The thread on which a device's slow verbs run, while the loop goes on with posts and polls.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use univerbs_device::Job;

use crate::poller::{Poller, Token, signal};

/// Most verbs are quick after all. The loop sleeps for this long, which lends them its core.
const BRIEF_WAIT: Duration = Duration::from_micros(200);

/// The thread ends when this is dropped.
pub(crate) struct Background(Sender<(Job, Sender<()>)>);

/// A job that has been handed over. Its channel closes when it ends.
pub(crate) struct Running(Receiver<()>);

impl Background {
    /// Starts the thread. The end of each job wakes whoever waits on `poller`.
    pub fn new(poller: &Poller) -> io::Result<Self> {
        let wake_up = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        poller.add(wake_up.as_fd(), Token::Doorbell, EventFlags::IN | EventFlags::ET)?;
        let (sender, jobs) = mpsc::channel::<(Job, Sender<()>)>();
        thread::Builder::new().name("slow verbs".into()).spawn(move || {
            for (job, running) in jobs {
                job();
                drop(running);
                signal(&wake_up);
            }
        })?;
        let background = Self(sender);
        // A thread's start needs system calls that a seccomp filter may soon forbid.
        background.call(|| ());
        Ok(background)
    }

    pub fn start(&self, job: Job) -> Running {
        let (running, ended) = mpsc::channel();
        self.0.send((job, running)).expect("the thread outlives its sender");
        Running(ended)
    }

    /// Runs `job` on the thread, and waits for its result.
    pub fn call<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, result) = mpsc::channel();
        self.start(Box::new(move || _ = sender.send(job())));
        result.recv().expect("every job is run")
    }
}

impl Running {
    pub fn has_ended(&self) -> bool {
        self.0.try_recv() == Err(TryRecvError::Disconnected)
    }

    pub fn ends_soon(&self) -> bool {
        self.0.recv_timeout(BRIEF_WAIT) == Err(RecvTimeoutError::Disconnected)
    }
}
