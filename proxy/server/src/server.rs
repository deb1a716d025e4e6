//! The proxy's loop: turns while there is work, a spin when there is none, and then sleep.

use std::io;
use std::mem::take;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use kernel_verbs_abi::mailbox::POLLING_NOTICE;
use rustix::event::epoll::EventFlags;
use univerbs_device::Device;

use crate::client::Connection;
use crate::guest::Guest;
use crate::guests::Guests;
use crate::host::Host;
use crate::listener::{Connector, Sessions};
use crate::poller::Token;
use crate::quota::Quotas;
use crate::sandbox::{Role, confine};
use crate::spin::{LONG_SPIN, Observation, Policy};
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
    /// The turns with work that the policy has not heard of.
    busy_turns: u32,
    /// The guests have been promised that the proxy polls, and so post without a fence.
    promised_to_poll: bool,
}

impl Proxy {
    /// A proxy with no guests.
    pub fn new(device: Box<dyn Device>, config: Config) -> io::Result<Self> {
        Ok(Self {
            guests: Guests::new(Host::new(device, config.quotas, config.spin)?),
            sessions: Sessions::default(),
            supervisor: None,
            policy: Policy::new(config.spin),
            busy_turns: 0,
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

    /// The way for other threads to connect while the proxy runs. It replaces any earlier one.
    pub fn connector(&mut self) -> io::Result<Connector> {
        self.sessions.connector(&self.guests.host.poller)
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
        let [mut last_work, mut last_descriptors, mut polls_until] = [Instant::now(); 3];
        let (mut spin, mut has_waited) = (self.policy.spin(), false);
        loop {
            let idle = self.take_turns(!spin.proxy.is_zero());
            let (now, busy_turns) = (Instant::now(), take(&mut self.busy_turns));
            let interrupts = take(&mut self.guests.host.interrupts);
            if busy_turns > 0 {
                // Work that is merely slow, such as a long copy, is no stall.
                let elapsed = now - last_work;
                let stalled = elapsed >= LONG_SPIN && (has_waited || interrupts > 0);
                self.policy.observe(Observation { busy_turns, elapsed, interrupts, stalled });
                last_work = now;
                if std::mem::replace(&mut spin, self.policy.spin()) != spin {
                    self.advise_guests();
                }
            }
            has_waited = busy_turns == 0;

            let promises = spin.proxy >= POLLING_NOTICE && now - last_work < spin.proxy;
            if promises != self.promised_to_poll {
                self.promise_to_poll(promises);
                polls_until = Instant::now() + POLLING_NOTICE;
            }
            let flow = if idle && now - last_work >= spin.proxy && now >= polls_until {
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

    /// Takes turns until it is time to read the clock. Returns whether the last had nothing to do.
    #[inline(never)]
    fn take_turns(&mut self, spins: bool) -> bool {
        let mut busy = false;
        for _ in 0..TURNS_PER_CLOCK_READING {
            busy = self.guests.turn();
            self.busy_turns += u32::from(busy);
            // A guest that was woken may have taken this core, which the policy must hear of soon.
            if !(busy || spins) || self.guests.host.interrupts > 0 {
                break;
            }
        }
        self.guests.signal_all();
        !busy
    }

    fn advise_guests(&mut self) {
        let nanoseconds = self.policy.spin().guests.as_nanos() as u64;
        for guest in self.guests.iter_mut() {
            guest.mailbox.spin_nanoseconds().store(nanoseconds, Relaxed);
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
        let flow = match self.take_turns(false) && self.busy_turns == 0 {
            false => Continue(()),
            true => self.serve_descriptors(self.guests.host.device.next_timer())?,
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
        let serial_before = guests.next_serial;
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
        if guests.next_serial != serial_before {
            self.promise_to_poll(self.promised_to_poll);
            self.advise_guests();
        }
        Ok(Continue(()))
    }
}
