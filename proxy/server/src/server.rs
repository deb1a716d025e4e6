//! The proxy's loop: turns while there is work, a spin when there is none, and then sleep.

use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use kernel_verbs_abi::mailbox::POLLING_NOTICE;
use rustix::event::epoll::EventFlags;
use rustix::time::{ClockId, clock_gettime};
use univerbs_device::Device;

use crate::client::Connection;
use crate::guest::Guest;
use crate::guests::Guests;
use crate::host::Host;
use crate::listener::Sessions;
use crate::poller::Token;
use crate::quota::Quotas;
use crate::sandbox::{Role, confine};
use crate::spin::{Policy, REVIEW_PERIOD};
use crate::{protocol, requests};

/// Reading the clock costs as much as several empty turns.
const TURNS_PER_CLOCK_READING: usize = 64;
/// How often a proxy that is awake looks at its descriptors. The system call delays a request.
const DESCRIPTOR_PERIOD: Duration = Duration::from_micros(500);

/// How a proxy treats its guests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// The limits of each guest.
    pub quotas: Quotas,
    /// How long both sides spin before they sleep. By default they spin while it pays.
    pub spin: Option<Duration>,
}

/// Serves guests from one device.
pub struct Proxy {
    guests: Guests,
    sessions: Sessions,
    /// A worker's connection to its supervisor.
    supervisor: Option<OwnedFd>,
    policy: Policy,
    /// The guests have been promised that the proxy polls, and so post without a fence.
    promised_to_poll: bool,
}

impl Proxy {
    /// A proxy with no guests.
    pub fn new(device: Box<dyn Device>, config: Config) -> io::Result<Self> {
        Ok(Self {
            guests: Guests::new(Host::new(device, config.quotas)?),
            sessions: Sessions::default(),
            supervisor: None,
            policy: Policy::new(config.spin),
            promised_to_poll: false,
        })
    }

    /// Takes clients from `listener`, a listening socket made by [`new_socket`](crate::new_socket).
    pub fn listen(&mut self, listener: OwnedFd) -> io::Result<()> {
        self.sessions.listen(&self.guests.host.poller, listener)
    }

    /// A connection from this process. It is answered once the proxy runs.
    pub fn connect(&mut self) -> io::Result<Connection> {
        let (ours, theirs) = protocol::socket_pair()?;
        self.sessions.add(&self.guests.host.poller, ours)?;
        Ok(Connection(theirs))
    }

    /// Makes this proxy a worker, which serves one `client` as guest number `serial`, and stops
    /// when that or its `supervisor` has left.
    pub(crate) fn work_for(
        &mut self,
        supervisor: OwnedFd,
        client: OwnedFd,
        serial: u64,
    ) -> io::Result<()> {
        let poller = &self.guests.host.poller;
        poller.add(supervisor.as_fd(), Token::Supervisor, EventFlags::IN)?;
        (self.supervisor, self.guests.next_serial) = (Some(supervisor), serial);
        self.sessions.add(poller, client)
    }

    /// Confines the calling thread, and the thread of slow verbs, in a process that does other work.
    pub fn confine_threads(&self) -> io::Result<()> {
        let background = self.guests.host.background.as_ref();
        let role = Role::Thread { host_hca: background.is_some() };
        background.map_or(Ok(()), |background| background.call(move || confine(role)))?;
        confine(role)
    }

    /// Serves until `stop` is readable or closed at its other end, and then detaches every guest.
    pub fn run(mut self, stop: BorrowedFd<'_>) -> io::Result<()> {
        self.guests.host.poller.add(stop, Token::Stop, EventFlags::IN)?;
        let outcome = self.serve();
        self.guests.detach_all("the proxy has shut down");
        outcome
    }

    fn serve(&mut self) -> io::Result<()> {
        let [mut last_work, mut last_idle, mut last_descriptors] = [Instant::now(); 3];
        let mut polls_until = last_work;
        loop {
            let mut busy = false;
            for _ in 0..TURNS_PER_CLOCK_READING {
                let worked = self.guests.turn();
                busy |= worked;
                if !worked && self.policy.spin.proxy.is_zero() {
                    busy = false;
                    break;
                }
            }
            self.guests.iter_mut().for_each(Guest::signal);

            let now = Instant::now();
            if now - self.policy.reviewed > REVIEW_PERIOD {
                self.review_spin(now);
            }
            if busy {
                self.policy.note_work(now - last_work, last_idle - last_work);
                last_work = now;
            } else {
                last_idle = now;
            }
            let spin = self.policy.spin.proxy;
            let promises = spin >= POLLING_NOTICE && now - last_work < spin;
            if promises != self.promised_to_poll {
                self.promise_to_poll(promises);
                polls_until = Instant::now() + POLLING_NOTICE;
            }
            let flow = if !busy && now - last_work >= spin && now >= polls_until {
                self.sleep()?
            } else if now - last_descriptors > DESCRIPTOR_PERIOD {
                self.serve_descriptors(Some(Duration::ZERO))?
            } else {
                continue;
            };
            if flow.is_break() {
                return Ok(());
            }
            last_descriptors = Instant::now();
        }
    }

    fn promise_to_poll(&mut self, promises: bool) {
        self.promised_to_poll = promises;
        for guest in self.guests.iter_mut() {
            guest.mailbox.proxy_polls().store(promises.into(), SeqCst);
        }
    }

    /// Announces sleep, looks once more, and blocks.
    fn sleep(&mut self) -> io::Result<ControlFlow<()>> {
        self.guests.host.device.prepare_to_sleep();
        self.guests.iter_mut().for_each(Guest::announce_sleep);
        let busy = self.guests.turn();
        self.guests.iter_mut().for_each(Guest::signal);
        let flow = match busy {
            true => Continue(()),
            false => self.serve_descriptors(self.guests.host.device.next_timer())?,
        };
        self.guests.iter_mut().for_each(|guest| guest.retract_sleep());
        Ok(flow)
    }

    /// Waits for descriptors and serves them. Breaks when it is time to stop.
    fn serve_descriptors(&mut self, timeout: Option<Duration>) -> io::Result<ControlFlow<()>> {
        let Self { guests, sessions, supervisor, .. } = self;
        if supervisor.is_some() && guests.attached.is_empty() && sessions.is_empty() {
            return Ok(Break(()));
        }
        let guests_before = guests.attached.len();
        for (token, flags) in guests.host.poller.wait(timeout)? {
            match token {
                Token::Stop => return Ok(Break(())),
                Token::Stream { guest, number } => guests.stream_changed(guest, number, flags),
                Token::Device => {
                    guests.host.device.collect_events();
                    guests.check_device();
                }
                Token::Launcher(index) => requests::serve_launcher(guests, index),
                Token::Session(index) => requests::serve_session(guests, sessions, index),
                Token::Listener => sessions.accept_all(&guests.host.poller, guests.attached.len()),
                Token::Supervisor => {
                    let serve =
                        |socket: &OwnedFd| requests::serve_supervisor(guests, socket.as_fd());
                    if !supervisor.as_ref().is_some_and(serve) {
                        return Ok(Break(()));
                    }
                }
                // A doorbell is edge-triggered and never read. Waking was all that it had to do.
                Token::Doorbell | Token::Worker(_) => {}
            }
        }
        if guests.attached.len() != guests_before {
            self.promise_to_poll(self.promised_to_poll);
            self.review_spin(Instant::now());
        }
        Ok(Continue(()))
    }

    fn review_spin(&mut self, now: Instant) {
        let busy_guests =
            self.guests.iter_mut().map(|guest| usize::from(guest.wants_a_core())).sum();
        let processor_time = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
        self.policy.review(now, processor_time, busy_guests);
        let nanoseconds = self.policy.spin.guests.as_nanos() as u64;
        for guest in self.guests.iter_mut() {
            let advice = guest.mailbox.spin_nanoseconds();
            // A store would take the line from a guest that reads it at every poll.
            if advice.load(Relaxed) != nanoseconds {
                advice.store(nanoseconds, Relaxed);
            }
        }
    }
}
