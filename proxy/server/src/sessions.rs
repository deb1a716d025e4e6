//! Descriptors: clients that connect, guests that attach and detach, and what wakes the proxy.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use kernel_verbs_abi::command::ObjectKind;
use kernel_verbs_abi::mailbox::{DataPath, Greeting, MAILBOX_BYTES};
use kernel_verbs_abi::{OLDEST_VERSION, VERSION};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::net::{RecvFlags, SocketFlags, accept_with, sockopt};
use zerocopy::IntoBytes;

use crate::client::signal;
use crate::guest::{Guest, Identity};
use crate::mapped::Mapped;
use crate::protocol::{self, Grant, GuestStatus, PortAddress, Reply, Request, Segment, Status};
use crate::ram::Ram;
use crate::streams::Stream;
use crate::{MAX_GUESTS, Proxy, control};
use univerbs_device::{Description, Device, GuestId, LinkLayer, Result};

const MAX_NAME_CHARACTERS: usize = 40;
const MAX_SESSIONS: usize = MAX_GUESTS + 64;

/// What a ready descriptor stands for.
#[derive(Clone, Copy)]
pub(crate) struct Token(u64);

impl Token {
    pub const STOP: Self = Self(0);
    pub const LISTENER: Self = Self(1);
    pub const DEVICE: Self = Self(2);
    const DOORBELL: Self = Self(3);
    const SESSION: u64 = 4;
    const STREAM: u64 = 5;

    fn new(kind: u64, index: u32, stream: usize) -> Self {
        Self(kind | (stream as u64) << 8 | u64::from(index) << 32)
    }
}

pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub fn add(
        &self,
        fd: BorrowedFd<'_>,
        token: Token,
        flags: EventFlags,
    ) -> rustix::io::Result<()> {
        epoll::add(&self.0, fd, EventData::new_u64(token.0), flags)
    }

    /// Closing is not enough while another process has the descriptor too.
    pub fn remove(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.0, fd);
    }
}

/// A client's connection.
pub(crate) struct Session {
    socket: OwnedFd,
    guest: Option<u32>,
}

impl Proxy {
    /// Waits for descriptors and serves them. Returns whether it is time to stop.
    pub(crate) fn serve_descriptors(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = [std::mem::MaybeUninit::uninit(); 64];
        let events = match epoll::wait(&self.host.poller.0, &mut events, timeout.as_ref()) {
            Err(rustix::io::Errno::INTR) => return Ok(false),
            outcome => outcome?.0,
        };
        // Streams go first: their guest's index may pass to another guest below.
        events.sort_unstable_by_key(|event| event.data.u64() & 0xff != Token::STREAM);
        for event in events {
            let (bits, flags) = (event.data.u64(), event.flags);
            let index = (bits >> 32) as u32;
            match bits & 0xff {
                kind if kind == Token::STOP.0 => return Ok(true),
                kind if kind == Token::LISTENER.0 => self.accept_clients(),
                kind if kind == Token::DEVICE.0 => self.host.device.collect_events(),
                Token::SESSION => self.serve_session(index),
                Token::STREAM => {
                    let Some(guest) = self.guests.get_mut(index) else { continue };
                    if flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR) {
                        guest
                            .mailbox
                            .view
                            .closed_streams()
                            .fetch_or(1 << (bits >> 8 & 63), Relaxed);
                    }
                    guest.give_notice();
                }
                // A doorbell is edge-triggered and never read. Waking was all that it had to do.
                _ => {}
            }
        }
        Ok(false)
    }

    fn accept_clients(&mut self) {
        while let Some(Ok(socket)) =
            self.listener.as_ref().map(|listener| accept_with(listener, SocketFlags::CLOEXEC))
        {
            // A client that cannot be served finds its connection closed.
            let _ = self.add_session(socket);
        }
    }

    pub(crate) fn add_session(&mut self, socket: OwnedFd) -> io::Result<()> {
        if self.sessions.len() >= MAX_SESSIONS {
            return Err(io::Error::other(format!("the proxy has its {MAX_SESSIONS} connections")));
        }
        let token = Token::new(Token::SESSION, self.sessions.next_index(), 0);
        self.host.poller.add(socket.as_fd(), token, EventFlags::IN)?;
        self.sessions.insert(Session { socket, guest: None });
        Ok(())
    }

    fn serve_session(&mut self, index: u32) {
        let Some(session) = self.sessions.get(index) else { return };
        let received = protocol::receive(session.socket.as_fd(), RecvFlags::DONTWAIT);
        let reply = match (received, session.guest) {
            (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => return,
            (Ok((request @ (Request::Ports | Request::Preload(_)), _)), Some(guest)) => {
                return self.prepare(index, guest, request);
            }
            (_, Some(guest)) => return self.detach(guest, "its launcher has left"),
            (Ok((Request::Ports | Request::Preload(_), _)), None) => {
                Reply::Refused("no guest is attached".into())
            }
            (Err(error), None) => {
                Reply::Refused(format!("the proxy cannot read the request: {error}"))
            }
            (Ok((Request::Status, _)), None) => Reply::Status(self.status()),
            (Ok((Request::Describe, _)), None) => match Description::of(&mut *self.host.device) {
                Ok(Description { ports, .. }) => Reply::Description {
                    device: self.host.quotas.lower(&*self.host.device).as_bytes().into(),
                    ports: ports.iter().map(|port| port.as_bytes().into()).collect(),
                },
                Err(error) => Reply::Refused(error.to_string()),
            },
            (Ok((Request::Attach { name, segments, data_path, grants }, fds)), None) => {
                match self.attach(index, &name, segments, DataPath(data_path), grants, fds) {
                    Ok(()) => return,
                    Err(error) => Reply::Refused(error.to_string()),
                }
            }
        };
        if let Some(session) = self.sessions.remove(index) {
            self.host.poller.remove(session.socket.as_fd());
            let _ = protocol::send(session.socket.as_fd(), &reply, &[]);
        }
    }

    /// Answers a launcher that is filling its guest's path cache.
    fn prepare(&mut self, session: u32, guest: u32, request: Request) {
        let reply = match (request, self.guests.get_mut(guest)) {
            (Request::Preload(entries), Some(guest)) => entries
                .into_iter()
                .try_for_each(|entry| guest.paths.insert(entry))
                .map(|()| Reply::Preloaded),
            _ => infiniband_ports(&mut *self.host.device, GuestId(guest)).map(Reply::Ports),
        };
        let reply = reply.unwrap_or_else(|error| Reply::Refused(error.hint));
        if let Some(session) = self.sessions.get(session) {
            let _ = protocol::send(session.socket.as_fd(), &reply, &[]);
        }
    }

    fn attach(
        &mut self,
        session: u32,
        name: &str,
        segments: Vec<Segment>,
        data_path: DataPath,
        grants: Vec<Grant>,
        fds: Vec<OwnedFd>,
    ) -> io::Result<()> {
        if self.guests.len() >= MAX_GUESTS {
            return Err(io::Error::other(format!("the proxy has its {MAX_GUESTS} guests")));
        }
        let mut fds = fds.into_iter();
        let ram =
            fds.next().ok_or_else(|| io::Error::other("the request lacks the guest's RAM"))?;
        let ram = Ram::new(ram, segments).map_err(io::Error::other)?;
        let mailbox_file =
            memfd_create("mailbox", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&mailbox_file, MAILBOX_BYTES as u64)?;
        fcntl_add_seals(&mailbox_file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mailbox = Mapped::mailbox(mailbox_file.as_fd())?;
        mailbox.view.greet(Greeting {
            oldest_version: OLDEST_VERSION,
            newest_version: VERSION,
            data_path,
        });
        let new_eventfd = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let (doorbell, interrupt) = (new_eventfd()?, new_eventfd()?);

        let Some(Session { socket, guest: attached }) = self.sessions.get_mut(session) else {
            return Ok(());
        };
        let pid = sockopt::socket_peercred(&*socket).map_or(0, |peer| peer.pid.as_raw_pid());
        let name = name
            .chars()
            .filter(|character| !character.is_control())
            .take(MAX_NAME_CHARACTERS)
            .collect();
        self.attachments += 1;
        let index = self.guests.next_index();
        let mut guest = Box::new(Guest {
            index,
            identity: Identity { serial: self.attachments, name, pid, session },
            mailbox,
            doorbell,
            interrupt,
            ram,
            streams: Vec::new(),
            grants,
            paths: Default::default(),
            contexts: Default::default(),
            greeted: false,
            usage: Default::default(),
            traffic: Default::default(),
            pace: Default::default(),
        });
        let poller = &self.host.poller;
        let connect = || {
            for (number, fd) in fds.enumerate() {
                guest.streams.push(Stream::new(
                    poller,
                    Token::new(Token::STREAM, index, number),
                    fd,
                )?);
            }
            poller.add(guest.doorbell.as_fd(), Token::DOORBELL, EventFlags::IN | EventFlags::ET)?;
            let device = [mailbox_file.as_fd(), guest.doorbell.as_fd(), guest.interrupt.as_fd()];
            protocol::send(socket.as_fd(), &Reply::Attached, &device)
        };
        if let Err(error) = connect() {
            guest.streams.drain(..).for_each(|stream| stream.close(poller));
            return Err(error);
        }
        tracing::info!(guest = guest.identity.serial, name = guest.identity.name, pid, "attached");
        *attached = Some(self.guests.insert(guest));
        self.guests_changed();
        Ok(())
    }

    /// Frees all that a guest holds. Only then is it told, so it never sees the device touch memory.
    pub(crate) fn detach(&mut self, index: u32, reason: &str) {
        let Some(mut guest) = self.guests.remove(index) else { return };
        control::close_all(&mut self.host, &mut guest);
        guest.mailbox.view.declare_lost(reason);
        signal(&guest.interrupt);
        self.host.poller.remove(guest.doorbell.as_fd());
        guest.streams.drain(..).for_each(|stream| stream.close(&self.host.poller));
        if let Some(session) = self.sessions.remove(guest.identity.session) {
            self.host.poller.remove(session.socket.as_fd());
        }
        tracing::info!(guest = guest.identity.serial, reason, "detached");
        self.guests_changed();
    }

    fn status(&self) -> Status {
        let describe = |guest: &Guest| {
            let kinds = guest.contexts.iter().flat_map(|(_, context)| {
                context
                    .objects
                    .iter()
                    .map(|(_, object)| object.body.kind())
                    .chain([ObjectKind::CONTEXT])
            });
            let mut counts = BTreeMap::new();
            kinds.for_each(|kind| *counts.entry(kind).or_default() += 1);
            GuestStatus {
                id: guest.identity.serial,
                name: guest.identity.name.clone(),
                pid: guest.identity.pid,
                objects: counts
                    .into_iter()
                    .map(|(kind, count)| (format!("{kind:?}").to_lowercase(), count))
                    .collect(),
                registered_bytes: guest.usage.registered_bytes,
                queue_bytes: guest.usage.queue_bytes,
                mappings: guest.usage.mappings,
                traffic: guest.traffic,
            }
        };
        Status {
            device: self.host.limits.name().into(),
            device_objects: self.host.device.object_count(),
            quotas: self.host.quotas,
            guests: self.guests.iter().map(|(_, guest)| describe(guest)).collect(),
        }
    }
}

fn infiniband_ports(device: &mut dyn Device, guest: GuestId) -> Result<Vec<PortAddress>> {
    let (count, context) = (device.describe().port_count as u8, device.open(guest)?);
    let address = |number| {
        let port = device.query_port(context, number).ok()?;
        let gid = device.query_gid(context, number, 0).ok()?.gid.into();
        (port.link_layer == LinkLayer::INFINIBAND).then_some(PortAddress {
            number,
            lid: port.lid,
            gid,
        })
    };
    let ports = (1..=count).filter_map(address).collect();
    device.close(context);
    Ok(ports)
}
