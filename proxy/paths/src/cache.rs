//! A guest's path cache: what ibacm preloads, for the guest's own ports.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};

use kernel_verbs_abi::addressing::PathRecord;
use serde::{Deserialize, Serialize};

use univerbs_device::{AddressAttr, Errno, Error, Mtu, Result};

/// The most paths and names, together, in one cache.
pub const MAX_CACHE_ENTRIES: usize = 1 << 18;
/// The longest name of a host, in bytes.
pub const MAX_HOST_BYTES: usize = 64;

/// One of a guest's InfiniBand ports.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PortAddress {
    /// Its number, from 1.
    pub number: u8,
    /// Its base LID.
    pub lid: u16,
    /// Its GID 0.
    pub gid: Ipv6Addr,
}

/// An entry of a path cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CacheEntry {
    /// The path from a local port to another port.
    Path {
        /// The local port, from 1.
        port: u8,
        /// The destination's LID.
        dlid: u16,
        /// Its GID.
        dgid: Ipv6Addr,
        /// The service level, the MTU's code and the rate's code, unless it is unreachable.
        codes: Option<[u8; 3]>,
    },
    /// The GID of a name or an IP address.
    Host(String, Ipv6Addr),
}

/// Paths by LID and by GID, and GIDs by name. Of two entries for one key, the first is kept.
#[derive(Debug, Default)]
pub struct PathCache {
    paths: BTreeMap<(u8, u16), Destination>,
    lids: HashMap<(u8, Ipv6Addr), u16>,
    hosts: HashMap<String, Ipv6Addr>,
}

/// A GID, and the codes of the path to it.
type Destination = (Ipv6Addr, Option<[u8; 3]>);

/// Normalises a name or an IP address, so that all its spellings find one entry.
fn key_of(host: &str) -> String {
    host.parse::<IpAddr>().map_or_else(|_| host.to_ascii_lowercase(), |ip| ip.to_string())
}

/// A LID in decimal, or in hexadecimal after `0x`.
pub fn parse_lid(text: &str) -> Option<u16> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u16::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

fn unknown(hint: String) -> Error {
    Error::new(Errno::ENOENT, hint)
}

impl PathCache {
    /// Adds an entry, unless the cache is full or the name too long.
    pub fn insert(&mut self, entry: CacheEntry) -> Result<()> {
        if self.paths.len() + self.hosts.len() >= MAX_CACHE_ENTRIES {
            let hint = format!("a path cache holds at most {MAX_CACHE_ENTRIES} paths and names");
            return Err(Error::new(Errno::ENOMEM, hint));
        }
        match entry {
            CacheEntry::Path { port, dlid, dgid, codes } => {
                self.paths.entry((port, dlid)).or_insert_with(|| {
                    self.lids.entry((port, dgid)).or_insert(dlid);
                    (dgid, codes)
                });
            }
            CacheEntry::Host(name, _) if name.len() > MAX_HOST_BYTES => {
                return Err(Error::invalid(format!("a name has at most {MAX_HOST_BYTES} bytes")));
            }
            CacheEntry::Host(name, gid) => _ = self.hosts.entry(key_of(&name)).or_insert(gid),
        }
        Ok(())
    }

    /// Whether route data was loaded for the local `port`.
    pub fn has_paths_from(&self, port: u8) -> bool {
        self.paths.range((port, 0)..=(port, u16::MAX)).next().is_some()
    }

    /// The path from the local `port` to the LID `dlid`.
    pub fn by_lid(&self, port: u8, dlid: u16) -> Result<PathRecord> {
        match self.paths.get(&(port, dlid)) {
            None => {
                Err(unknown(format!("LID {dlid} is unknown: no --route-data has a path to it")))
            }
            Some((_, None)) => {
                let hint = format!("LID {dlid} is unreachable, as the route data says");
                Err(Error::new(Errno::EHOSTUNREACH, hint))
            }
            Some(&(dgid, Some([sl, mtu, static_rate]))) => {
                let dgid = dgid.into();
                let address =
                    AddressAttr { dgid, dlid, sl, static_rate, port, ..Default::default() };
                Ok(PathRecord { address, mtu: Mtu(mtu), reserved: [0; 3] })
            }
        }
    }

    /// The path from `port` to a name, an IP address, a GID or a LID. If only the destination's GID
    /// is known, the MTU is zero.
    pub fn resolve(&self, port: u8, destination: &str) -> Result<PathRecord> {
        let host = self.hosts.get(&key_of(destination)).copied();
        let gid = match (host.or(destination.parse().ok()), parse_lid(destination)) {
            (Some(gid), _) => gid,
            (None, Some(lid)) => return self.by_lid(port, lid),
            (None, None) => {
                return Err(unknown(format!(
                    "{destination:?} is unknown: it is no LID or GID, and no --hosts file lists it"
                )));
            }
        };
        let address = AddressAttr { dgid: gid.into(), port, ..Default::default() };
        let only_the_gid = Ok(PathRecord { address, ..Default::default() });
        self.lids.get(&(port, gid)).map_or(only_the_gid, |&lid| self.by_lid(port, lid))
    }
}
