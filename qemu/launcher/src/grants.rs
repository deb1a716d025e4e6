//! The addresses that the command line grants to a guest's connection manager.

use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Context, Result};
use univerbs_proxy::Grant;

/// `HOST` or `HOST:PORT`. An IPv6 address needs brackets before a port.
#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub host: String,
    pub port: Option<u16>,
}

pub fn parse_address(text: &str) -> Result<Address, &'static str> {
    const FORM: &str = "expected a host or an IP address, perhaps with a colon and a port from 1";
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if text.parse::<IpAddr>().is_err() && !text.ends_with(']') => {
            (host, Some(port.parse().ok().filter(|&port| port > 0).ok_or(FORM)?))
        }
        _ => (text, None),
    };
    let host = host.trim_matches(['[', ']']);
    if host.is_empty() { Err(FORM) } else { Ok(Address { host: host.into(), port }) }
}

impl Address {
    /// Looks the host up now, since the proxy may not. IPv4 comes first, as in perftest.
    pub fn grant(&self, listens: bool) -> Result<Grant> {
        let failure = || format!("cannot resolve {}", self.host);
        let found = (self.host.as_str(), 0).to_socket_addrs().with_context(failure)?;
        let ip =
            found.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6).with_context(failure)?;
        Ok(Grant { name: self.host.clone(), ip, port: self.port, listens })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_told_from_the_end_of_an_ipv6_address() {
        for (text, host, port) in [
            ("node1", "node1", None),
            ("192.0.2.1:7", "192.0.2.1", Some(7)),
            ("fe80::7", "fe80::7", None),
            ("[fe80::7]", "fe80::7", None),
            ("[fe80::1]:7", "fe80::1", Some(7)),
        ] {
            assert_eq!(parse_address(text), Ok(Address { host: host.into(), port }));
        }
        assert!(
            ["", ":7", "node1:", "node1:0", "node1:70000"]
                .iter()
                .all(|text| parse_address(text).is_err())
        );
    }
}
