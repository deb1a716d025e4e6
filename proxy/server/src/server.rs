//! The proxy's loop: turns while there is work, a spin when there is none, and then sleep.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{self, ObjectKind};
use kernel_verbs_abi::mailbox::ready_bit;
use kernel_verbs_abi::sleep::Activity;
use rustix::event::epoll::EventFlags;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::time::{ClockId, clock_gettime};

use crate::client::Connection;
use crate::context::Place;
use crate::guest::{Guest, Host, Violation};
use crate::quota::Quotas;
use crate::sessions::{Poller, Session, Token};
use crate::spin::{Policy, REVIEW_PERIOD};
use univerbs_device::{Device, Event, Progress, Slab, Subject};

/// Reading the clock costs as much as several empty turns.
const TURNS_PER_CLOCK_READING: usize = 64;
/// How often a proxy that is awake looks at its descriptors. The system call delays a request.
const DESCRIPTOR_PERIOD: Duration = Duration::from_micros(500);

/// How a proxy treats its guests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// The limits of each guest.
    pub quotas: Quotas,
    /// How long both sides spin before they sleep. By default that depends on the free cores.
    pub spin: Option<Duration>,
}

/// Serves guests from one device.
pub struct Proxy {
    pub(crate) host: Host,
    pub(crate) guests: Slab<Box<Guest>>,
    pub(crate) sessions: Slab<Session>,
    pub(crate) listener: Option<OwnedFd>,
    pub(crate) attachments: u64,
    progress: Progress,
    violations: Vec<(u32, Violation)>,
    policy: Policy,
}

impl Proxy {
    /// A proxy with no guests.
    pub fn new(device: Box<dyn Device>, config: Config) -> io::Result<Self> {
        let poller = Poller::new()?;
        if let Some(source) = device.event_source() {
            poller.add(source, Token::DEVICE, EventFlags::IN)?;
        }
        let mut quotas = config.quotas;
        quotas.objects = quotas.objects.min(Quotas::NONE.objects);
        let host = Host {
            limits: device.describe(),
            device,
            quotas,
            usage: Default::default(),
            guest_count: 0,
            poller,
            epoch: Instant::now(),
            staging: Default::default(),
            completions: [Default::default(); _],
        };
        let (guests, sessions, progress, violations) = Default::default();
        let policy = Policy::new(config.spin);
        Ok(Self {
            host,
            guests,
            sessions,
            listener: None,
            attachments: 0,
            progress,
            violations,
            policy,
        })
    }

    /// Takes clients from `listener`, a listening socket from [`client::new_socket`](crate::client::new_socket).
    pub fn listen(&mut self, listener: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        self.host.poller.add(listener.as_fd(), Token::LISTENER, EventFlags::IN | EventFlags::ET)?;
        self.listener = Some(listener);
        Ok(())
    }

    /// A connection from this process. It is answered once the proxy runs.
    pub fn connect(&mut self) -> io::Result<Connection> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        self.add_session(ours)?;
        Ok(Connection(theirs))
    }

    /// Serves until `stop` is readable or closed at its other end, and then detaches every guest.
    pub fn run(mut self, stop: BorrowedFd<'_>) -> io::Result<()> {
        self.host.poller.add(stop, Token::STOP, EventFlags::IN)?;
        let outcome = self.serve();
        for index in self.guests.iter().map(|(index, _)| index).collect::<Vec<_>>() {
            self.detach(index, "the proxy has shut down");
        }
        outcome
    }

    fn serve(&mut self) -> io::Result<()> {
        let [mut last_work, mut last_idle, mut last_descriptors] = [Instant::now(); 3];
        loop {
            let mut busy = false;
            for _ in 0..TURNS_PER_CLOCK_READING {
                let worked = self.turn();
                busy |= worked;
                if !worked && self.policy.spin.proxy.is_zero() {
                    busy = false;
                    break;
                }
            }
            self.signal_guests();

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
            let sleeps = !busy && now - last_work >= self.policy.spin.proxy;
            if sleeps || now - last_descriptors > DESCRIPTOR_PERIOD {
                if if sleeps {
                    self.sleep()?
                } else {
                    self.serve_descriptors(Some(Duration::ZERO))?
                } {
                    return Ok(());
                }
                last_descriptors = Instant::now();
            }
        }
    }

    /// Gives each guest its share. Returns whether there was anything to do.
    #[inline(always)]
    fn turn(&mut self) -> bool {
        let mut busy = self.for_each_guest(
            #[inline(always)]
            |guest, host| guest.take_requests(host),
        );
        self.host.device.progress(&mut self.progress);
        busy |= std::mem::take(&mut self.progress.busy);

        while let Some(Place { guest, context, object }) =
            self.progress.ready_cqs.pop().map(Place::from)
        {
            if let Some((_, context)) =
                self.guests.get_mut(guest).and_then(|guest| guest.contexts.at(context))
            {
                context.mark_ready(object);
            }
        }
        while let Some(touched) = self.progress.touched_guests.pop() {
            if let Some(guest) = self.guests.get_mut(touched.0) {
                guest.note(Activity::MEMORY);
            }
        }
        if !self.progress.events.is_empty() {
            std::mem::take(&mut self.progress.events)
                .into_iter()
                .for_each(|event| self.route(event));
        }
        self.for_each_guest(
            #[inline(always)]
            |guest, host| guest.give_results(host),
        ) | busy
    }

    #[inline(always)]
    fn for_each_guest(
        &mut self,
        step: impl Fn(&mut Guest, &mut Host) -> Result<bool, Violation>,
    ) -> bool {
        let mut busy = false;
        for (index, guest) in self.guests.iter_mut() {
            match step(guest, &mut self.host) {
                Ok(worked) => busy |= worked,
                Err(violation) => self.violations.push((index, violation)),
            }
        }
        while let Some((index, violation)) = self.violations.pop() {
            self.detach(
                index,
                &format!("the proxy has detached the guest, which broke the protocol: {violation}"),
            );
            busy = true;
        }
        busy
    }

    #[cold]
    fn route(&mut self, event: Event) {
        for (_, guest) in self.guests.iter_mut() {
            let Some(context) =
                guest.contexts.values_mut().find(|context| context.id == event.context)
            else {
                continue;
            };
            let (subject, object) = match event.subject {
                Subject::Connection(cookie) => {
                    let Place { context: index, object, .. } = cookie.into();
                    // A handle's low bits are its index, and a ready bit depends on no others.
                    let bit = ready_bit(Handle { bits: index }, Handle { bits: object });
                    guest.mailbox.view.mark_ready(bit);
                    return guest.give_notice();
                }
                Subject::Device => (ObjectKind::CONTEXT, 0),
                Subject::Port(port) => (ObjectKind::PORT, port.into()),
                Subject::Cq(cookie) | Subject::Qp(cookie) | Subject::Srq(cookie) => {
                    let Some((handle, object)) = context.objects.at(Place::from(cookie).object)
                    else {
                        return;
                    };
                    (object.body.kind(), handle.bits)
                }
            };
            context.queue_event(command::Event { kind: event.kind, subject, object });
            return guest.give_notice();
        }
    }

    fn signal_guests(&mut self) {
        self.guests.iter_mut().for_each(|(_, guest)| guest.signal());
    }

    /// Announces sleep, looks once more, and blocks. Returns whether it is time to stop.
    fn sleep(&mut self) -> io::Result<bool> {
        self.host.device.prepare_to_sleep();
        self.guests.iter_mut().for_each(|(_, guest)| guest.announce_sleep());
        let busy = self.turn();
        self.signal_guests();
        let stop = !busy && self.serve_descriptors(self.host.device.next_timer())?;
        self.guests.iter().for_each(|(_, guest)| guest.retract_sleep());
        Ok(stop)
    }

    pub(crate) fn guests_changed(&mut self) {
        self.host.guest_count = self.guests.len();
        self.review_spin(Instant::now());
    }

    fn review_spin(&mut self, now: Instant) {
        let busy_guests =
            self.guests.iter_mut().map(|(_, guest)| usize::from(guest.wants_a_core())).sum();
        let processor_time = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
        self.policy.review(now, processor_time, busy_guests);
        let nanoseconds = self.policy.spin.guests.as_nanos() as u64;
        for (_, guest) in self.guests.iter() {
            let advice = guest.mailbox.view.spin_nanoseconds();
            // A store would take the line from a guest that reads it at every poll.
            if advice.load(Relaxed) != nanoseconds {
                advice.store(nanoseconds, Relaxed);
            }
        }
    }
}
