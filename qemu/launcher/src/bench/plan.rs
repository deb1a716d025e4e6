//! What each guest of a benchmark is granted, so that it can reach its peer and nothing else.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use perftest::{ISOLATED_DEVICE, Role, SERVER_NAME, SOURCE_NAME, Settings};
use perftest_cli::Flags;
use univerbs_proxy::Grant;

use crate::boot::Plan;
use crate::grants::Address;
use crate::usage::refuse;
use crate::{signals, sockets};

/// How long a client's later boots try to reach the server, which may be a stock one in a loop.
const RECONNECT_TIME: Duration = Duration::from_secs(15);
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

/// Plans the boots of one command.
pub struct Planner<'a> {
    flags: &'a Flags,
    device: &'a str,
    /// A server listens from its first boot to its last, so that a client can connect in between.
    listener: Option<OwnedFd>,
}

impl<'a> Planner<'a> {
    pub fn new(flags: &'a Flags, device: &'a str) -> Self {
        Self { flags, device, listener: None }
    }

    /// A plan for each of `ends`.
    pub fn plan(&mut self, ends: &[Settings]) -> Result<Vec<Plan>> {
        let (sockets, server) = match ends[0].has_cm_control() {
            true if ends[0].is_isolated => refuse!("{ISOLATED_DEVICE}"),
            true => (Vec::new(), Some(self.server_address(ends[0].server_port)?.grant(false)?)),
            false => (self.open_sockets(&ends[0])?, None),
        };
        let source = self.flags.bind_source_ip.filter(|_| ends[0].has_source);
        let source =
            source.map(|ip| Grant { name: SOURCE_NAME.into(), ip, port: None, listens: true });
        let mut sockets = sockets.into_iter();
        let plan = |settings: &Settings| {
            let directions: &[bool] = match settings.role {
                Role::Both => &[true, false],
                Role::Server => &[true],
                Role::Client => &[false],
            };
            let grant =
                |&listens| Some(Grant { name: SERVER_NAME.into(), listens, ..server.clone()? });
            Plan {
                name: format!("{} {} ({})", settings.kind, settings.verb, settings.role),
                arguments: vec![settings.encode()],
                cpus: 1,
                streams: sockets.next().into_iter().collect(),
                grants: directions.iter().filter_map(grant).chain(source.clone()).collect(),
                ..Plan::default()
            }
        };
        Ok(ends.iter().map(plan).collect())
    }

    fn server_address(&self, port: u16) -> Result<Address> {
        let (flags, device) = (self.flags, self.device);
        let host = match (&flags.host, &flags.bind) {
            (Some(host), _) if flags.ipv6_addr => self.resolve(host, port)?[0].ip().to_string(),
            (Some(host), _) | (_, Some(host)) => host.clone(),
            _ if flags.server => flags.bind_address().into(),
            _ if device == univerbs_soft_hca::NAME => "127.0.0.1".into(),
            _ => refuse!(
                "-R or -z with both ends here needs an IP address of {device}: give it with --bind"
            ),
        };
        Ok(Address { host, port: Some(port) })
    }

    /// The addresses of `host` that the flags allow. There is at least one.
    fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>> {
        let failure = || format!("cannot resolve {host} port {port}");
        let found = (host, port).to_socket_addrs().with_context(failure)?;
        let allowed: Vec<_> =
            found.filter(|address| address.is_ipv6() || !self.flags.ipv6_addr).collect();
        anyhow::ensure!(!allowed.is_empty(), "{host} has no IPv6 address: drop --ipv6-addr");
        Ok(allowed)
    }

    fn open_sockets(&mut self, settings: &Settings) -> Result<Vec<OwnedFd>> {
        let (flags, port) = (self.flags, settings.server_port);
        Ok(if flags.server {
            let address = flags.bind_address();
            let listen = || sockets::listen((address, port), &format!("{address} port {port}"));
            let listener = self.listener.take().map_or_else(listen, Ok)?;
            self.listener =
                (settings.further_boots > 0).then(|| listener.try_clone()).transpose()?;
            vec![listener]
        } else if let Some(host) = &flags.host {
            let (addresses, shown) = (self.resolve(host, port)?, format!("{host} port {port}"));
            let began = Instant::now();
            loop {
                match sockets::connect_from(flags.bind_source_ip, &addresses[..], &shown) {
                    Err(_)
                        if settings.awaits_server
                            && began.elapsed() < RECONNECT_TIME
                            && !signals::has_come() =>
                    {
                        thread::sleep(RECONNECT_PAUSE)
                    }
                    outcome => break vec![outcome?],
                }
            }
        } else if flags.guests == Some(2) {
            UnixStream::pair().map(|(client, server)| vec![client.into(), server.into()])?
        } else {
            Vec::new()
        })
    }
}
