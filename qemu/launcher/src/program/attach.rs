//! Making a guest of each process that opens the device. `hermit_app_abi::process` has the protocol.

use std::io::{self, IoSlice, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::{Builder, Scope};

use anyhow::{Context, Result};
use hermit_app_abi::process::ATTACHED;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, accept_with, sendmsg,
};
use rustix::process::{Resource, getrlimit};
use univerbs_proxy::client::{Attachment, GuestSpec};
use univerbs_proxy::{DataPath, Grant, Rank, Segment};

use crate::boot::ram_file;
use crate::host::Started;
use crate::options::Options;
use crate::preload::Sources;
use crate::stderr::report;
use crate::trace::Trace;

/// The size of a RAM file. It costs only what is registered, and the quotas limit that.
const RAM_BYTES: u64 = 128 << 30;

pub struct Attacher {
    proxy: Started,
    ram_bytes: u64,
    data_path: DataPath,
    grants: Vec<Grant>,
    paths: Sources,
    traces: bool,
    rank: Option<Rank>,
    /// The stream to the meetings of its job, if it has one.
    streams: Vec<OwnedFd>,
}

/// Waits until one of `sources` is readable or closed, and returns the index of the first.
fn first_ready<const N: usize>(sources: [BorrowedFd<'_>; N]) -> io::Result<Option<usize>> {
    let mut sources = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
    Ok(sources.iter().position(|source| !source.revents().is_empty()))
}

fn send(socket: &OwnedFd, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(fds));
    Ok(sendmsg(socket, &[IoSlice::new(bytes)], &mut rights, SendFlags::NOSIGNAL)?)
}

impl Attacher {
    pub fn new(
        options: &Options,
        proxy: Started,
        grants: Vec<Grant>,
        job: Option<(Rank, OwnedFd)>,
    ) -> Result<Self> {
        let (rank, stream) = job.unzip();
        let streams = stream.into_iter().collect();
        let limits = [Resource::As, Resource::Fsize].map(|resource| getrlimit(resource).current);
        // One half of the file is for the library's own pages.
        let ram_bytes = if limits == [None; 2] { RAM_BYTES } else { 2 * options.memory };
        let (data_path, paths) = (options.data_path.into(), options.preload.sources()?);
        Ok(Self {
            proxy,
            ram_bytes,
            data_path,
            grants,
            paths,
            traces: options.trace,
            rank,
            streams,
        })
    }

    /// Serves the clients of `listener` on threads of `scope`, until the result is dropped.
    pub fn serve<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        listener: BorrowedFd<'scope>,
    ) -> io::Result<PipeWriter> {
        let (stop, stopper) = io::pipe()?;
        let accept_all = move || -> io::Result<()> {
            while first_ready([stop.as_fd(), listener])? == Some(1) {
                let (socket, stop) =
                    (accept_with(listener, SocketFlags::CLOEXEC)?, stop.try_clone()?);
                Builder::new().spawn_scoped(scope, move || self.serve_process(&socket, &stop))?;
            }
            Ok(())
        };
        Builder::new().name("attach".into()).spawn_scoped(scope, move || {
            if let Err(error) = accept_all() {
                report!("error: no further process can open the device: {error}");
                // Those that try are refused at once, and do not wait.
                let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
            }
        })?;
        Ok(stopper)
    }

    /// Keeps the process attached until it, the proxy or the whole program has ended.
    fn serve_process(&self, socket: &OwnedFd, stop: &PipeReader) {
        match self.attach(socket) {
            Ok((_trace, attachment)) => {
                let sources = [socket.as_fd(), stop.as_fd(), attachment.socket()];
                if let Ok(Some(2)) = first_ready(sources) {
                    attachment.declare_lost("the proxy has died");
                }
            }
            Err(error) => _ = send(socket, format!("{error:#}").as_bytes(), &[]),
        }
    }

    fn attach(&self, socket: &OwnedFd) -> Result<(Option<Trace>, Attachment)> {
        let pid = socket_peercred(socket)?.pid.as_raw_pid();
        let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let (name, ram) = (format!("{} ({pid})", name.trim_end()), ram_file(self.ram_bytes)?);
        let whole = vec![Segment { address: 0, offset: 0, length: self.ram_bytes }];
        let mut spec = GuestSpec::new(&name, ram.as_fd(), whole, self.data_path);
        (spec.grants, spec.any_address) = (self.grants.clone(), true);
        (spec.rank, spec.streams) = (self.rank, &self.streams);
        let trace;
        (trace, spec.trace) = self.traces.then(Trace::start).transpose()?.unzip();
        let attachment =
            self.proxy.connect()?.attach(spec).context("cannot attach the process to the proxy")?;
        self.paths.fill(&[&attachment])?;
        let Attachment { mailbox, doorbell, interrupt, .. } = &attachment;
        send(
            socket,
            ATTACHED,
            &[ram.as_fd(), mailbox.as_fd(), doorbell.as_fd(), interrupt.as_fd()],
        )?;
        Ok((trace, attachment))
    }
}
