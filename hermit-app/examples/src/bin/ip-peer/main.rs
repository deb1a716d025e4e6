//! IP over InfiniBand between two guests of one proxy.
//!
//! ```text
//! univerbs run ip-peer --proxy SOCKET -- connected 10.0.0.1/24
//! univerbs run ip-peer --proxy SOCKET -- connected 10.0.0.2/24 10.0.0.1 64
//! ```
//!
//! The first answers pings, echoes UDP, and checksums TCP streams. The second tries each, with a
//! stream of 64 MiB. Where broadcasts do not arrive, add the QPN and the GID that the first prints.

#![no_std]
#![no_main]

extern crate alloc;

mod client;
mod host;
mod server;

use alloc::vec::Vec;
use core::net::{Ipv4Addr, Ipv6Addr};

use ipoib::{Config, Mode};
use kernel_verbs::{Context, Result};

use self::host::Host;

hermit_app::entry!(main);

const ECHO_PORT: u16 = 7;
const STREAM_PORT: u16 = 5001;
const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);

/// The server's address, the stream's MiB, and perhaps the server's QPN and GID.
type ClientArguments = (Ipv4Addr, u32, Option<(u32, Ipv6Addr)>);

fn parse(words: &[&str]) -> Option<(Config, Option<ClientArguments>)> {
    let mode = match *words.first()? {
        "datagram" => Mode::Datagram,
        "connected" => Mode::Connected,
        _ => return None,
    };
    let config = Config::new(words.get(1)?.parse().ok()?, mode);
    let [server, mebibytes, ref rest @ ..] = words[2..] else {
        return (words.len() == 2).then_some((config, None));
    };
    let link_address = match rest {
        [] => None,
        [qpn, gid] => Some((qpn.parse().ok()?, gid.parse().ok()?)),
        _ => return None,
    };
    Some((config, Some((server.parse().ok()?, mebibytes.parse().ok()?, link_address))))
}

fn main() -> Result<u8> {
    let Some((config, client_arguments)) = parse(&hermit_app::args().collect::<Vec<_>>()) else {
        hermit_app::eprintln!(
            "usage: ip-peer datagram|connected ADDRESS/BITS [SERVER MIB [QPN GID]]"
        );
        return Ok(2);
    };
    let context = Context::open()?;
    let port = context.port(1)?;
    let mut host = Host::new(&context, &port, config)?;
    let Some((server, mebibytes, link_address)) = client_arguments else {
        return server::serve(&mut host).map(|()| 0);
    };

    if let Some((qpn, gid)) = link_address {
        host.device.introduce(server, port.address_of(0, gid.into()), qpn)?;
    }
    client::ping(&mut host, server)?;
    client::echo(&mut host, server)?;
    if link_address.is_none() {
        client::echo(&mut host, GROUP)?;
    }
    client::stream(&mut host, server, mebibytes)?;
    let counters = host.device.counters();
    hermit_app::println!(
        "frames: {} over UD, {} over RC, {} dropped",
        counters.datagrams,
        counters.connected,
        counters.dropped
    );
    Ok(0)
}
