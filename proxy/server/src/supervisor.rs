//! The service on a host HCA: one worker process for each guest.
//!
//! A provider is C code that a guest feeds. In a process that maps only that guest's RAM, a crash, a
//! slow verb or a hole in the provider reaches no other guest. The supervisor holds no guest's
//! memory: it peeks at a connection's request, and hands the connection to a new worker unread.

use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::net::RecvFlags;
use slab::Slab;
use univerbs_device::Device;

use crate::listener::Sessions;
use crate::poller::{Poller, Token};
use crate::protocol::{self, Attach, MAX_GUESTS, Reply, Request};
use crate::quota::Quotas;
use crate::status::{GuestStatus, Status};

/// How long a request for the status waits for a worker. One that is stuck in a verb never answers.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long workers get to detach their guests at a shutdown, before they are killed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to look whether a worker that is ending has ended.
const REAP_PERIOD: Duration = Duration::from_millis(2);

pub(crate) struct Supervisor<'a> {
    /// Only for describing the device, and for noticing that it is gone.
    device: Box<dyn Device>,
    quotas: Quotas,
    fixed_spin: Option<Duration>,
    command: &'a dyn Fn(u64) -> Command,
    log_pipe: PipeWriter,
    poller: Poller,
    sessions: Sessions,
    workers: Slab<Worker>,
    /// Workers that have closed their socket. Freeing pinned memory can take them seconds.
    ending: Vec<(u64, Child)>,
    next_serial: u64,
    /// The clients that wait for the status that is being gathered, and until when.
    survey: Option<(Vec<OwnedFd>, Instant)>,
    /// Clients that asked meanwhile. They get a fresh one.
    next_survey: Vec<OwnedFd>,
}

struct Worker {
    process: Child,
    socket: OwnedFd,
    /// What it last said of its guest, and how many objects it had in the device.
    last_status: (GuestStatus, usize),
    /// It has been asked for its status, and has not answered.
    asked: bool,
}

impl<'a> Supervisor<'a> {
    /// `command` starts the worker of the guest with a given serial number.
    pub fn new(
        device: Box<dyn Device>,
        quotas: Quotas,
        fixed_spin: Option<Duration>,
        command: &'a dyn Fn(u64) -> Command,
        log_pipe: PipeWriter,
        listener: OwnedFd,
    ) -> io::Result<Self> {
        let (poller, mut sessions) = (Poller::new()?, Sessions::default());
        sessions.listen(&poller, listener)?;
        Ok(Self {
            device,
            quotas: quotas.clamped(),
            fixed_spin,
            command,
            log_pipe,
            poller,
            sessions,
            workers: Slab::new(),
            ending: Vec::new(),
            next_serial: 1,
            survey: None,
            next_survey: Vec::new(),
        })
    }

    /// Serves until `stop` is readable, and then ends every worker.
    pub fn run(mut self, stop: BorrowedFd<'_>) -> io::Result<()> {
        self.poller.add(stop, Token::Stop, EventFlags::IN)?;
        let outcome = self.serve();
        // A worker detaches its guest when its socket closes.
        self.ending.extend(self.workers.drain().map(Worker::into_ending));
        let end = Instant::now() + SHUTDOWN_TIMEOUT;
        while !self.ending.is_empty() && Instant::now() < end {
            thread::sleep(REAP_PERIOD);
            self.reap();
        }
        for (guest, process) in &mut self.ending {
            tracing::warn!(guest, "killing a worker that does not stop");
            let _ = process.kill();
        }
        outcome
    }

    fn serve(&mut self) -> io::Result<()> {
        loop {
            let survey = self.survey.as_ref().map(|(_, end)| *end - Instant::now());
            let reaping = (!self.ending.is_empty()).then_some(REAP_PERIOD);
            for (token, _) in self.poller.wait(reaping.or(survey))? {
                match token {
                    Token::Stop => return Ok(()),
                    Token::Session(index) => self.serve_session(index),
                    Token::Worker(index) => self.hear_worker(index as usize),
                    Token::Listener => {
                        let asking = self.survey.as_ref().map_or(0, |(clients, _)| clients.len());
                        let elsewhere = self.workers.len() + asking + self.next_survey.len();
                        self.sessions.accept_all(&self.poller, elsewhere);
                    }
                    _ => {}
                }
            }
            self.reap();
            self.advance_survey();
        }
    }

    fn serve_session(&mut self, index: u32) {
        let Some(socket) = self.sessions.get(index) else { return };
        let request = protocol::peek(socket);
        if request.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return;
        }
        let Some(socket) = self.sessions.take(&self.poller, index) else { return };
        let reply = match request {
            Ok(Request::Attach(request)) => match self.start_worker(&request, &socket) {
                Ok(()) => return,
                Err(error) => Reply::Refused(error.to_string()),
            },
            Ok(Request::Status) => return self.next_survey.push(socket),
            Ok(Request::Describe) => Reply::describing(&mut *self.device, self.quotas),
            other => Reply::to_unexpected(other.map(drop)),
        };
        let _ = protocol::send(socket.as_fd(), &reply, &[]);
    }

    fn start_worker(&mut self, request: &Attach, client: &OwnedFd) -> io::Result<()> {
        if self.workers.len() >= MAX_GUESTS {
            return Err(io::Error::other(protocol::too_many_guests()));
        }
        let ((socket, theirs), entry) = (protocol::socket_pair()?, self.workers.vacant_entry());
        self.poller.add(socket.as_fd(), Token::Worker(entry.key() as u32), EventFlags::IN)?;
        let mut command = (self.command)(self.next_serial);
        command.stdin(client.try_clone()?).stdout(theirs).stderr(self.log_pipe.try_clone()?);
        let process = command.spawn().map_err(|error| {
            tracing::error!(%error, "cannot start a worker");
            io::Error::other(format!("the service cannot start a worker process: {error}"))
        })?;
        let status = GuestStatus {
            id: self.next_serial,
            name: request.printable_name(),
            pid: protocol::peer_pid(client.as_fd()),
            ..GuestStatus::default()
        };
        entry.insert(Worker { process, socket, last_status: (status, 0), asked: false });
        self.next_serial += 1;
        Ok(())
    }

    fn hear_worker(&mut self, index: usize) {
        let Some(worker) = self.workers.get_mut(index) else { return };
        match protocol::receive_reply(worker.socket.as_fd(), RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok((Reply::Status(mut status), _)) if worker.asked => {
                worker.asked = false;
                if let Some(guest) = status.guests.pop() {
                    // Who the guest is stays the supervisor's own knowledge.
                    let GuestStatus { id, name, pid, .. } = worker.last_status.0.clone();
                    worker.last_status =
                        (GuestStatus { id, name, pid, ..guest }, status.device_objects);
                }
            }
            _ => {
                self.poller.remove(worker.socket.as_fd());
                self.ending.push(self.workers.remove(index).into_ending());
            }
        }
    }

    fn reap(&mut self) {
        self.ending.retain_mut(|(guest, process)| match process.try_wait() {
            Ok(None) => true,
            Ok(Some(status)) if !status.success() => {
                tracing::error!(guest, %status, "worker failed");
                false
            }
            _ => false,
        });
    }

    /// Answers the clients of the running survey once it is complete or late, and starts the next.
    fn advance_survey(&mut self) {
        loop {
            let complete = self.workers.iter().all(|(_, worker)| !worker.asked);
            if let Some((clients, _)) =
                self.survey.take_if(|(_, end)| complete || *end <= Instant::now())
            {
                let reply = Reply::Status(self.status());
                clients.iter().for_each(|client| _ = protocol::send_reply(client.as_fd(), &reply));
            }
            if self.survey.is_some() || self.next_survey.is_empty() {
                return;
            }
            for (_, worker) in self.workers.iter_mut().filter(|(_, worker)| !worker.asked) {
                worker.asked = protocol::send(worker.socket.as_fd(), &Request::Status, &[]).is_ok();
            }
            self.survey =
                Some((std::mem::take(&mut self.next_survey), Instant::now() + STATUS_TIMEOUT));
        }
    }

    fn status(&mut self) -> Status {
        let describe = |(_, worker): (usize, &Worker)| GuestStatus {
            worker_pid: Some(worker.process.id()),
            stale: worker.asked,
            ..worker.last_status.0.clone()
        };
        let mut guests: Vec<_> = self.workers.iter().map(describe).collect();
        guests.sort_by_key(|guest| guest.id);
        let counts = self.workers.iter().map(|(_, worker)| worker.last_status.1);
        Status {
            device_objects: counts.fold(0, usize::saturating_add),
            ..Status::new(&mut *self.device, self.quotas, self.fixed_spin, guests)
        }
    }
}

impl Worker {
    fn into_ending(self) -> (u64, Child) {
        (self.last_status.0.id, self.process)
    }
}
