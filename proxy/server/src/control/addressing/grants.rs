//! Which addresses a guest may use. `--cm-listen` grants local ones, and `--cm-connect` remote ones.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use univerbs_device::{Errno, Error, Result};

use crate::protocol::Grant;

pub(super) struct Grants<'a> {
    pub list: &'a [Grant],
    pub any_address: bool,
}

impl Grants<'_> {
    /// The address of `host`, which is a granted address or the name that one was granted by.
    pub fn look_up(&self, host: &str, listens: bool) -> Result<IpAddr> {
        let ip = host.parse().ok();
        let is_named =
            |grant: &&Grant| Some(grant.ip) == ip || grant.name.eq_ignore_ascii_case(host);
        let found = self.list.iter().filter(|grant| grant.listens == listens).find(is_named);
        found.map(|grant| grant.ip).ok_or_else(|| refusal(format_args!("{host:?}"), listens))
    }

    pub fn check_listen(&self, address: SocketAddr) -> Result<()> {
        self.check(address, true, |port| port == address.port())
    }

    /// Port 0 is how a client picks its source, so any port's grant allows it. A wildcard with
    /// port 0 names no address at all: resolving binds that anyway.
    pub fn check_bind(&self, address: SocketAddr) -> Result<()> {
        if address.ip().is_unspecified() && address.port() == 0 && !self.list.is_empty() {
            return Ok(());
        }
        self.check(address, true, |port| [port, 0].contains(&address.port()))
    }

    /// Nothing can listen at port 0. It only serves to find the way to a host or a group, so any
    /// port's grant allows it.
    pub fn check_destination(&self, address: SocketAddr) -> Result<()> {
        self.check(address, false, |port| [port, 0].contains(&address.port()))
    }

    /// `suffices` judges a grant that is for one port only.
    fn check(
        &self,
        address: SocketAddr,
        listens: bool,
        suffices: impl Fn(u16) -> bool,
    ) -> Result<()> {
        let allows = |grant: &Grant| {
            grant.listens == listens && grant.ip == address.ip() && grant.port.is_none_or(&suffices)
        };
        if self.any_address || self.list.iter().any(allows) {
            Ok(())
        } else {
            Err(refusal(address, listens))
        }
    }
}

fn refusal(address: impl Display, listens: bool) -> Error {
    let flag = if listens { "--cm-listen" } else { "--cm-connect" };
    Error::new(Errno::EACCES, format!("{address} was not granted to this guest: see {flag}"))
}
