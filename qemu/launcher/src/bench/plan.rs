//! What each guest of a benchmark is granted, so that it can reach its peer and nothing else.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use perftest::{ISOLATED_DEVICE, Role, SERVER_NAME, Settings};
use perftest_cli::Flags;
use univerbs_proxy::Grant;

use crate::boot::Plan;
use crate::grants::Address;
use crate::sockets;
use crate::usage::refuse;

pub fn plan(ends: &[Settings], flags: &Flags, device: &str) -> Result<Vec<Plan>> {
    let port = ends[0].server_port;
    let (mut sockets, server) = match flags.rdma_cm {
        true if ends[0].is_isolated => refuse!("{ISOLATED_DEVICE}"),
        true => (Vec::new().into_iter(), Some(server_address(flags, port, device)?.grant(false)?)),
        false => (open_sockets(flags, port)?.into_iter(), None),
    };
    let plan = |settings: &Settings| {
        let directions: &[bool] = match settings.role {
            Role::Both => &[true, false],
            Role::Server => &[true],
            Role::Client => &[false],
        };
        let grant = |&listens| Some(Grant { name: SERVER_NAME.into(), listens, ..server.clone()? });
        Plan {
            name: format!("{} {} ({})", settings.kind, settings.verb, settings.role),
            arguments: vec![settings.encode()],
            cpus: 1,
            streams: sockets.next().into_iter().collect(),
            grants: directions.iter().filter_map(grant).collect(),
            files: Default::default(),
        }
    };
    Ok(ends.iter().map(plan).collect())
}

fn server_address(flags: &Flags, port: u16, device: &str) -> Result<Address> {
    let host = match flags.host.as_deref().or(flags.bind.as_deref()) {
        Some(host) => host,
        None if flags.server => flags.bind_address(),
        None if device == univerbs_soft_hca::NAME => "127.0.0.1",
        None => {
            refuse!("-R with both ends here needs an IP address of {device}: give it with --bind")
        }
    };
    Ok(Address { host: host.into(), port: Some(port) })
}

fn open_sockets(flags: &Flags, port: u16) -> Result<Vec<OwnedFd>> {
    Ok(if flags.server {
        let address = flags.bind_address();
        vec![sockets::listen((address, port), &format!("{address} port {port}"))?]
    } else if let Some(host) = &flags.host {
        vec![sockets::connect((host.as_str(), port), &format!("{host} port {port}"))?]
    } else if flags.guests == Some(2) {
        UnixStream::pair().map(|(client, server)| vec![client.into(), server.into()])?
    } else {
        Vec::new()
    })
}
