//! A process's hypercall device, which it gets from the launcher.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::time::Duration;
use std::{env, fmt};

use hermit_app_abi::process::{ATTACHED, DIRECTORY_VARIABLE, SOCKET};
use kernel_verbs_abi::mailbox::{MAILBOX_BYTES, MAILBOX_LINES, Mailbox};
use kernel_verbs_abi::shared::SharedLines;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::mm::{MapFlags, mmap, mmap_anonymous};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketAddrUnix,
    SocketFlags, SocketType, connect, recvmsg, socket_with,
};

use super::remap::READ_WRITE;

pub(crate) const INHERITED: &str =
    "it belongs to the process that forked this one: open the device again in the child";
/// The launcher waits less long for the proxy.
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Device {
    /// The guest lasts as long as this connection.
    launcher: OwnedFd,
    /// It is never unmapped, because objects may outlive the device.
    mailbox: NonNull<u8>,
    doorbell: OwnedFd,
    interrupt: OwnedFd,
}

fn no_device(reason: impl fmt::Display) -> io::Error {
    io::Error::other(format!("no RDMA device: {reason}"))
}

impl Device {
    /// Asks the launcher for a new guest, and returns its device and its RAM file.
    pub fn open() -> io::Result<(Self, OwnedFd)> {
        let directory = env::var_os(DIRECTORY_VARIABLE)
            .ok_or_else(|| no_device("start the program with `univerbs run`"))?;
        let launcher = connect_to(&Path::new(&directory).join(SOCKET)).map_err(|error| {
            no_device(format_args!("the `univerbs run` that started this has ended ({error})"))
        })?;
        let [ram, mailbox, doorbell, interrupt] = receive(&launcher).map_err(no_device)?;
        // SAFETY: the kernel picks an unused address.
        let mailbox = unsafe {
            mmap(ptr::null_mut(), MAILBOX_BYTES, READ_WRITE, MapFlags::SHARED, mailbox, 0)
        }?;
        let mailbox = NonNull::new(mailbox.cast()).expect("Linux never picks address 0");
        Ok((Self { launcher, mailbox, doorbell, interrupt }, ram))
    }

    pub fn mailbox(&self) -> NonNull<u8> {
        self.mailbox
    }

    pub fn ring_doorbell(&self) {
        signal(&self.doorbell);
    }

    /// Writes to the same eventfd as the proxy does.
    pub fn interrupt_sleep(&self) {
        signal(&self.interrupt);
    }

    pub fn sleep(&self, timeout: Duration) {
        let mut sources =
            [&self.interrupt, &self.launcher].map(|fd| PollFd::new(fd, PollFlags::IN));
        // Every error is an early return.
        let _ = poll(&mut sources, timeout.try_into().ok().as_ref());
        if !sources[0].revents().is_empty() {
            let _ = rustix::io::read(&self.interrupt, &mut [0; 8]);
        }
        if sources[1].revents().contains(PollFlags::NVAL) {
            self.declare_lost("the program has closed its descriptors");
        } else if !sources[1].revents().is_empty() {
            self.declare_lost("`univerbs run` has ended");
        }
    }

    /// In the child of a fork: makes sure that inherited objects cannot disturb the parent's calls.
    pub fn leave_to_parent(self) {
        let (address, flags) = (self.mailbox.as_ptr().cast(), MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: this replaces only the mailbox, which consists of atomics that may change at any
        // time.
        unsafe { mmap_anonymous(address, MAILBOX_BYTES, READ_WRITE, flags) }
            .expect("replacing a whole mapping needs no new one");
        self.declare_lost(INHERITED);
    }

    fn declare_lost(&self, reason: &str) {
        // SAFETY: this many lines are mapped there, for ever.
        let mailbox = Mailbox::new(unsafe { SharedLines::new(self.mailbox, MAILBOX_LINES) });
        if !mailbox.is_lost() {
            mailbox.declare_lost(reason);
        }
    }
}

fn signal(eventfd: &OwnedFd) {
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}

fn connect_to(path: &Path) -> rustix::io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    set_socket_timeout(&socket, Timeout::Send, Some(LAUNCHER_TIMEOUT))?;
    set_socket_timeout(&socket, Timeout::Recv, Some(LAUNCHER_TIMEOUT))?;
    let address = SocketAddrUnix::new(path)?;
    retry_on_intr(|| connect(&socket, &address))?;
    Ok(socket)
}

/// The descriptors of the launcher's one packet, or why there are none.
fn receive(launcher: &OwnedFd) -> Result<[OwnedFd; 4], String> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let (mut ancillary, mut text) = (RecvAncillaryBuffer::new(&mut space), [0; 4096]);
    let packet = retry_on_intr(|| {
        let parts = &mut [IoSliceMut::new(&mut text)];
        recvmsg(launcher, parts, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
    })
    .map_err(|error| format!("`univerbs run` does not answer ({error})"))?;
    let fds: Vec<_> = match ancillary.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(fds)) => fds.collect(),
        _ => Vec::new(),
    };
    match &text[..packet.bytes] {
        ATTACHED => fds.try_into().map_err(|_| "too many open files: raise `ulimit -n`".into()),
        [] => Err("`univerbs run` has ended".into()),
        reason => Err(String::from_utf8_lossy(reason).into()),
    }
}
