//! The service: a proxy in a process of its own, which guests of many launchers share.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::{fs, fs::File};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use univerbs_device::Device;

use crate::log::{self, Log};
use crate::protocol::{self, Reply};
use crate::sandbox::{self, Role};
use crate::server::{Config, Proxy};
use crate::supervisor::Supervisor;

/// Where and how a service serves.
pub struct Service<'a> {
    /// The path of its socket.
    pub socket: &'a Path,
    /// The socket's permissions.
    pub mode: u32,
    /// How it treats its guests.
    pub config: Config,
    /// If each guest is to have a process of its own: the command that calls [`work`] for the guest
    /// with a given serial number.
    pub worker: Option<&'a dyn Fn(u64) -> Command>,
}

impl Service<'_> {
    /// Confines this process, and serves `device` until SIGINT or SIGTERM.
    pub fn serve(self, device: Box<dyn Device>) -> io::Result<()> {
        let (log, stop, path) = (Log::start()?, stop_signal()?, self.socket);
        // Each guest takes several descriptors, and its memory is pinned in the service's name.
        for resource in [Resource::Nofile, Resource::Memlock] {
            let maximum = getrlimit(resource).maximum;
            let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
        }
        let attr = device.describe();
        let listener = crate::listener::claim(path, self.mode)?;
        let identity = || fs::symlink_metadata(path).map(|file| (file.dev(), file.ino())).ok();
        let ours = identity();
        let begin = |role| {
            sandbox::confine(role)?;
            tracing::info!(device = attr.name(), socket = %path.display(), "serving");
            io::Result::Ok(())
        };
        let serve = || match self.worker {
            Some(worker) => {
                let (Config { quotas, spin }, pipe) = (self.config, log.pipe_for_workers()?);
                let supervisor = Supervisor::new(device, quotas, spin, worker, pipe, listener)?;
                begin(Role::Supervisor)?;
                supervisor.run(stop.as_fd())
            }
            None => {
                let mut proxy = Proxy::new(device, self.config)?;
                proxy.listen(listener)?;
                begin(Role::Service)?;
                proxy.run(stop.as_fd())
            }
        };
        let outcome = serve();
        // A successor may have taken the path while the guests were being detached.
        if identity() == ours {
            let _ = fs::remove_file(path);
        }
        tracing::info!("stopped");
        outcome
    }
}

/// The life of a worker process: serves the guest numbered `serial` from the device that `open`
/// gives. Its supervisor passes it that guest's connection as standard input, and its own as
/// standard output.
pub fn work(
    serial: u64,
    config: Config,
    open: impl FnOnce() -> io::Result<Box<dyn Device>>,
) -> io::Result<()> {
    log::start_in_worker();
    let _ = rustix::thread::set_name(c"univerbs-worker");
    // Before the provider can start a thread.
    sandbox::isolate_from_other_processes()?;
    let (client, supervisor) = take_sockets()?;
    let stop = stop_signal()?;
    let device = match open() {
        Ok(device) => device,
        Err(error) => {
            tracing::error!(guest = serial, %error, "cannot open the device");
            return protocol::send(client.as_fd(), &Reply::Refused(error.to_string()), &[]);
        }
    };
    let mut proxy = Proxy::new(device, config)?;
    proxy.work_for(supervisor, client, serial)?;
    sandbox::confine(Role::Worker)?;
    proxy.run(stop.as_fd())
}

/// Moves the sockets out of standard input and output, where a provider's prints would reach them.
fn take_sockets() -> io::Result<(OwnedFd, OwnedFd)> {
    let client = io::stdin().as_fd().try_clone_to_owned()?;
    let supervisor = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok((client, supervisor))
}

/// A socket that becomes readable at SIGINT or SIGTERM.
fn stop_signal() -> io::Result<UnixStream> {
    let (stop, stopper) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, stopper.try_clone()?)?;
    }
    Ok(stop)
}
