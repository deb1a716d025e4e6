//! The path cache, which `--route-data` and `--hosts` fill before the guest starts.

use alloc::format;
use alloc::string::ToString;
use core::net::Ipv4Addr;

use kernel_verbs_abi::verbs::{AddressAttr, Errno, LinkLayer, Mtu};

use crate::port::Port;
use crate::{Error, Result};

/// The way to a remote port, for a [`Connection`](crate::Connection) or an address handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// Its GID and LID, with the service level and the rate.
    pub address: AddressAttr,
    /// The largest packet on the way.
    pub mtu: Mtu,
}

impl Port {
    /// The path to a name or an IP address in the hosts file, to a GID, or to a LID in decimal or
    /// after `0x`. On InfiniBand it comes from the route data. On RoCE a GID is all that a path
    /// needs, and an IP address is a GID. It fails with `ENOENT` or `EHOSTUNREACH`.
    pub fn resolve(&self, destination: &str) -> Result<Path> {
        let on_ethernet = self.attr.link_layer == LinkLayer::ETHERNET;
        let found = match (self.query_path(destination), destination.parse::<Ipv4Addr>()) {
            (Err(_), Ok(ip)) if on_ethernet => self.query_path(&ip.to_ipv6_mapped().to_string()),
            (found, _) => found,
        }?;
        let AddressAttr { dlid, dgid, .. } = found.address;
        if !on_ethernet && found.mtu.bytes() == 0 {
            let hint =
                format!("{destination:?} is unknown: no --route-data has a path to GID {dgid}");
            return Err(Error::verb("resolve_path", Errno::ENOENT, hint));
        }
        let address = self.address_of(dlid, dgid);
        Ok(Path { address, mtu: self.mtu_to(&address) })
    }

    /// The MTU of the preloaded path to `address`, or else the port's.
    pub fn mtu_to(&self, address: &AddressAttr) -> Mtu {
        let own = self.attr.active_mtu;
        self.cached_path(address.dlid).map_or(own, |path| path.mtu.min(own))
    }
}
