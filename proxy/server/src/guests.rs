//! The guests of one proxy: how they attach and detach, and one turn of serving them all.

use std::io;
use std::mem::take;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::command::MAX_STREAMS;
use kernel_verbs_abi::mailbox::{DataPath, Greeting, MAILBOX_BYTES, ready_bit_of_stream};
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::{OLDEST_VERSION, VERSION};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use slab::Slab;

use crate::context::ObjectPath;
use crate::control;
use crate::guest::{Guest, Identity};
use crate::host::Host;
use crate::mapped::Mapped;
use crate::poller::{Token, signal};
use crate::protocol::{self, Attach, MAX_GUESTS, Reply};
use crate::ram::Ram;
use crate::status::{Status, Traffic};
use crate::streams::{JOB_STREAM, Stream};
use crate::survey::survey;
use crate::trace::Trace;
use crate::violation::Violation;

pub(crate) struct Guests {
    pub host: Host,
    pub attached: Slab<Attached>,
    /// The serial number of the next guest.
    pub next_serial: u64,
    violations: Vec<(usize, Violation)>,
}

pub(crate) struct Attached {
    pub guest: Box<Guest>,
    /// Its launcher's connection. The guest lasts as long as that does.
    pub socket: OwnedFd,
}

impl Guests {
    pub fn new(host: Host) -> Self {
        let (attached, violations) = Default::default();
        Self { host, attached, next_serial: 1, violations }
    }

    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Guest> {
        self.attached.iter_mut().map(|(_, attached)| &mut *attached.guest)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut Guest> {
        self.attached.get_mut(index as usize).map(|attached| &mut *attached.guest)
    }

    /// Gives each guest its share. Returns whether there was anything to do.
    #[inline(always)]
    pub fn turn(&mut self) -> bool {
        let mut busy = self.for_each_guest(
            #[inline(always)]
            |guest, host| guest.take_requests(host),
        );
        busy |= self.let_the_device_work();
        busy | self.for_each_guest(
            #[inline(always)]
            |guest, host| {
                let busy = guest.give_completions(host)?;
                if let Some(call) = guest.schedule.due_call() {
                    control::serve(host, guest, call)?;
                }
                guest.signal_if_asleep(host);
                Ok(busy)
            },
        )
    }

    /// Interrupts every guest that sleeps, or is falling asleep, for what has been published.
    pub fn signal_all(&mut self) {
        self.attached.iter_mut().for_each(|(_, attached)| attached.guest.signal(&mut self.host));
    }

    #[inline(always)]
    fn let_the_device_work(&mut self) -> bool {
        let (progress, attached) = (self.host.device.progress(), &mut self.attached);
        while let Some(path) = progress.ready_cqs.pop().map(ObjectPath::from) {
            if let Some(Attached { guest, .. }) = attached.get_mut(path.guest as usize) {
                guest.mark_ready(path);
            }
        }
        while let Some(touched) = progress.touched_guests.pop() {
            if let Some(Attached { guest, .. }) = attached.get_mut(touched.0 as usize) {
                guest.note(Activity::MEMORY);
            }
        }
        let busy = take(&mut progress.busy);
        if !progress.events.is_empty() || !progress.diagnoses.is_empty() {
            self.deliver_events_and_diagnoses();
        }
        busy
    }

    #[cold]
    fn deliver_events_and_diagnoses(&mut self) {
        let progress = self.host.device.progress();
        let (events, diagnoses) = (take(&mut progress.events), take(&mut progress.diagnoses));
        for event in events {
            self.iter_mut().any(|guest| guest.deliver(event));
        }
        for (guest, cause) in diagnoses {
            if let Some(Attached { guest, .. }) = self.attached.get_mut(guest.0 as usize) {
                guest.diagnose(self.host.limits.name(), &cause);
            }
        }
    }

    #[inline(always)]
    fn for_each_guest(
        &mut self,
        step: impl Fn(&mut Guest, &mut Host) -> Result<bool, Violation>,
    ) -> bool {
        let mut busy = false;
        for (index, Attached { guest, .. }) in &mut self.attached {
            match step(guest, &mut self.host) {
                Ok(worked) => busy |= worked,
                Err(violation) => self.violations.push((index, violation)),
            }
        }
        if !self.violations.is_empty() {
            self.detach_violators();
            busy = true;
        }
        busy
    }

    #[cold]
    fn detach_violators(&mut self) {
        // A device that is gone refuses every post, which is no fault of the guest's.
        self.check_device();
        while let Some((index, violation)) = self.violations.pop() {
            let reason = "the proxy has detached the guest, which broke the protocol";
            self.detach(index as u32, &format!("{reason}: {violation}"));
        }
    }

    /// Detaches every guest if the device is gone. Linux finishes a removal only after that.
    pub fn check_device(&mut self) {
        if self.host.device.removed() {
            self.detach_all(&protocol::device_is_gone(self.host.limits.name()));
        }
    }

    /// One of a guest's streams has become readable or writable, or was closed.
    pub fn stream_changed(&mut self, guest: u32, number: u8, flags: EventFlags) {
        let Some(guest) = self.get_mut(guest) else { return };
        if flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR) {
            guest.mailbox.closed_streams().fetch_or(1 << number, Relaxed);
        }
        guest.give_notice(ready_bit_of_stream(number.into()));
    }

    /// Makes a guest of `request` and the descriptors that came with it, and sends it its device
    /// over `socket`. The caller then passes it to [`insert`](Self::insert).
    pub fn prepare(
        &mut self,
        request: Attach,
        fds: Vec<OwnedFd>,
        socket: BorrowedFd<'_>,
    ) -> io::Result<Box<Guest>> {
        if self.attached.len() >= MAX_GUESTS {
            return Err(io::Error::other(protocol::too_many_guests()));
        }
        let mut fds = fds.into_iter();
        let ram =
            fds.next().ok_or_else(|| io::Error::other("the request lacks the guest's RAM"))?;
        let trace = request.traced.then(|| fds.next_back()).flatten();
        if fds.len() > MAX_STREAMS {
            return Err(io::Error::other(format!("a guest has at most {MAX_STREAMS} sockets")));
        }
        let (name, pid) = (request.printable_name(), protocol::peer_pid(socket));
        let ram = Ram::new(ram, request.segments).map_err(io::Error::other)?;
        let mailbox_file = sealed_mailbox_file()?;
        let new_eventfd = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let mut guest = Box::new(Guest {
            index: self.attached.vacant_key() as u32,
            identity: Identity { serial: self.next_serial, name, pid },
            mailbox: Mapped::mailbox(mailbox_file.as_fd())?,
            doorbell: new_eventfd()?,
            interrupt: new_eventfd()?,
            ram,
            streams: Vec::new(),
            grants: request.grants,
            any_address: request.any_address,
            rank: request.rank,
            paths: Default::default(),
            contexts: Default::default(),
            greeted: false,
            usage: Default::default(),
            traffic: Default::default(),
            trace: None,
            logged_diagnoses: 0,
            schedule: Default::default(),
        });
        guest.mailbox.greet(Greeting {
            oldest_version: OLDEST_VERSION,
            newest_version: VERSION,
            data_path: DataPath(request.data_path),
        });
        let poller = &self.host.poller;
        let connect = || {
            let of_job = request.rank.and(fds.len().checked_sub(1));
            for (index, fd) in fds.enumerate() {
                let number = if Some(index) == of_job { JOB_STREAM } else { index as u8 };
                let token = Token::Stream { guest: guest.index, number };
                guest.streams.push(Stream::new(poller, token, fd)?);
            }
            if let Some(socket) = trace {
                guest.trace = Some(Box::new(Trace::new(poller, socket)?));
                guest.mailbox.is_traced().store(1, Relaxed);
            }
            poller.add(guest.doorbell.as_fd(), Token::Doorbell, EventFlags::IN | EventFlags::ET)?;
            let device = [mailbox_file.as_fd(), guest.doorbell.as_fd(), guest.interrupt.as_fd()];
            protocol::send(socket, &Reply::Attached, &device)
        };
        if let Err(error) = connect() {
            guest.close_sockets(poller);
            return Err(error);
        }
        Ok(guest)
    }

    /// Starts to serve `guest`, for as long as its launcher keeps `socket` open.
    pub fn insert(&mut self, guest: Box<Guest>, socket: OwnedFd) {
        let (index, Identity { serial, name, pid }) = (guest.index, &guest.identity);
        tracing::info!(guest = serial, name, pid, "attached");
        let watched = self.host.poller.add(socket.as_fd(), Token::Launcher(index), EventFlags::IN);
        self.attached.insert(Attached { guest, socket });
        (self.next_serial, self.host.guest_count) = (self.next_serial + 1, self.attached.len());
        if let Err(error) = watched {
            self.detach(index, &format!("the proxy cannot watch its launcher: {error}"));
        }
    }

    /// Frees all that a guest holds. Only then is it told, so it never sees the device touch memory.
    pub fn detach(&mut self, index: u32, reason: &str) {
        let Some(Attached { mut guest, socket }) = self.attached.try_remove(index as usize) else {
            return;
        };
        control::close_all(&mut self.host, &mut guest);
        // The next guest may get this index.
        self.host.device.progress().diagnoses.retain(|(guest, _)| guest.0 != index);
        guest.mailbox.declare_lost(reason);
        signal(&guest.interrupt);
        self.host.poller.remove(guest.doorbell.as_fd());
        self.host.poller.remove(socket.as_fd());
        guest.close_sockets(&self.host.poller);
        let Traffic { sends, send_bytes, .. } = guest.traffic;
        tracing::info!(guest = guest.identity.serial, reason, sends, send_bytes, "detached");
        self.host.guest_count = self.attached.len();
        // A turn walks over the vacant entries too.
        self.attached.shrink_to_fit();
    }

    pub fn detach_all(&mut self, reason: &str) {
        for index in self.iter_mut().map(|guest| guest.index).collect::<Vec<_>>() {
            self.detach(index, reason);
        }
    }

    pub fn status(&mut self) -> Status {
        let device = &mut *self.host.device;
        let guests = self.attached.iter().map(|(_, attached)| survey(&attached.guest, device));
        let guests = guests.collect();
        Status::new(device, self.host.quotas, self.host.fixed_spin, guests)
    }
}

fn sealed_mailbox_file() -> io::Result<OwnedFd> {
    let file = memfd_create("mailbox", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, MAILBOX_BYTES as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}
