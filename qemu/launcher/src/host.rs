//! The proxy that a command's guests attach to: a thread of its own, or a service.

use std::io::{self, PipeWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use univerbs_device::{Description, Device};
use univerbs_proxy::client::Connection;
use univerbs_proxy::{Config, Connector, Proxy, Quotas};

use crate::options::Options;
use crate::usage::refuse;
use crate::{devices, sockets};

pub struct Host {
    pub description: Description,
    /// Whether registrations count against this process's locked-memory limit.
    pub locks_memory: bool,
    provider: Provider,
}

enum Provider {
    Own(Box<dyn Device>, Config),
    Service(PathBuf),
}

/// A proxy that takes guests.
pub enum Started {
    Own { connector: Connector, _thread: ProxyThread },
    Service(PathBuf),
}

/// Stops the thread when dropped, once it has freed what the guests held.
pub struct ProxyThread(Option<(PipeWriter, JoinHandle<()>)>);

pub fn connect(path: &Path) -> Result<Connection> {
    Connection::open(path).map_err(|error| {
        let path = path.display();
        let advice = match error.kind() {
            io::ErrorKind::PermissionDenied => format!(
                "you may not open the socket {path}: join its group, or ask for another --socket-mode"
            ),
            io::ErrorKind::WouldBlock => format!("the proxy at {path} takes no connection: is it stopped?"),
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                format!("no proxy answers at {path}: start one with `univerbs proxy --socket {path}`")
            }
            _ => format!("cannot connect to the proxy at {path}"),
        };
        anyhow::Error::new(error).context(advice)
    })
}

impl Host {
    pub fn find(options: &Options) -> Result<Self> {
        let Some(path) = &options.proxy else {
            let mut device = devices::open(options.device.as_deref())?;
            // These limits are no quotas that the user could raise.
            let description =
                Description { quota_flags: Vec::new(), ..Quotas::NONE.describe(&mut *device)? };
            let config = Config {
                quotas: Quotas::NONE,
                spin: options.spin.map(|spin| Duration::from_micros(spin.into())),
            };
            return Ok(Self {
                description,
                locks_memory: device.locks_memory(),
                provider: Provider::Own(device, config),
            });
        };
        let description =
            connect(path)?.describe().context("cannot ask the proxy for its device")?;
        let served = description.device.name();
        if let Some(wanted) = options.device.as_deref().filter(|&wanted| wanted != served) {
            refuse!("-d is {wanted:?}, and the proxy at {} serves {served}", path.display());
        }
        Ok(Self { description, locks_memory: false, provider: Provider::Service(path.clone()) })
    }

    pub fn start(self) -> Result<Started> {
        self.start_at(None)
    }

    /// A proxy of this command's own also takes other commands' guests, at `socket`.
    pub fn start_at(self, socket: Option<&str>) -> Result<Started> {
        let mut proxy = match self.provider {
            Provider::Own(device, config) => Proxy::new(device, config)?,
            Provider::Service(path) => return Ok(Started::Service(path)),
        };
        if let Some(path) = socket {
            proxy.listen(sockets::listen_for_packets(path)?)?;
        }
        let connector = proxy.connector()?;
        let (stop, stopper) = io::pipe()?;
        let thread = thread::Builder::new().name("proxy".into()).spawn(move || {
            if let Err(error) = proxy.confine_threads().and_then(|()| proxy.run(stop.as_fd())) {
                let _ = writeln!(io::stderr(), "error: the proxy failed: {error}");
            }
        })?;
        Ok(Started::Own { connector, _thread: ProxyThread(Some((stopper, thread))) })
    }
}

impl Started {
    /// A connection for one guest.
    pub fn connect(&self) -> Result<Connection> {
        match self {
            Self::Own { connector, .. } => Ok(connector.connect()?),
            Self::Service(path) => connect(path),
        }
    }
}

impl Drop for ProxyThread {
    fn drop(&mut self) {
        if let Some((stopper, thread)) = self.0.take() {
            drop(stopper);
            let _ = thread.join();
        }
    }
}

pub const HOW_TO_LOCK_MORE: &str = "raise `ulimit -l`, or memlock in /etc/security/limits.conf";

/// How much memory a host HCA can pin for this process, if that is limited.
pub fn locked_memory_limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}
