//! Ports, and the addresses of peers as seen from one.

use alloc::format;
use core::net::{Ipv4Addr, Ipv6Addr};

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::addressing::{PathRecord, ResolvePath};
use kernel_verbs_abi::verbs::{
    AddressAttr, DeviceFeatures, Errno, GRH_BYTES, Gid, GidKind, LinkLayer, PortAttr, PortState,
    WcFlags, WorkCompletion,
};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::link::Link;

/// An active port, with the GID and P_Key to use on it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Its state when it was chosen.
    pub attr: PortAttr,
    /// The source GID.
    pub gid: Gid,
    /// Where that stands in the port's table.
    pub gid_index: u8,
    /// The P_Key's place in its table; 0 unless changed.
    pub pkey_index: u16,
    /// Whether every address needs a GRH, as on RoCE and on some InfiniBand virtual functions.
    #[doc(alias = "IBV_QPF_GRH_REQUIRED")]
    pub grh_required: bool,
}

impl Port {
    /// The way to the port that has `lid` and `gid`. It has a GRH if the port requires one, and
    /// for multicast. The service level and the rate are those of the preloaded path, if any.
    pub fn address_of(&self, lid: u16, gid: Gid) -> AddressAttr {
        AddressAttr {
            dgid: gid,
            dlid: lid,
            is_global: (self.grh_required || gid.is_multicast()).into(),
            sgid_index: self.gid_index,
            hop_limit: u8::MAX,
            port: self.number,
            ..self.cached_path(lid).unwrap_or_default().address
        }
    }

    /// The way to this port itself.
    pub fn own_address(&self) -> AddressAttr {
        self.address_of(self.attr.lid, self.gid)
    }

    /// The way back to the sender of a datagram (`ibv_init_ah_from_wc`). `received` is the receive
    /// buffer, which starts with the GRH. The answer leaves from this port's GID.
    #[doc(alias("ibv_init_ah_from_wc", "ibv_create_ah_from_wc"))]
    pub fn address_of_sender(&self, wc: &WorkCompletion, received: &[u8]) -> Result<AddressAttr> {
        let mut address = self.address_of(wc.slid, Gid::default());
        (address.sl, address.src_path_bits) = (wc.sl, wc.dlid_path_bits);
        address.is_global = wc.flags.contains(WcFlags::GRH).into();
        if address.is_global == 0 {
            return Ok(address);
        }
        let grh: &[u8; GRH_BYTES] = received.first_chunk().ok_or_else(|| {
            let hint = format!("{} bytes cannot hold the {GRH_BYTES}-byte GRH", received.len());
            Error::verb("create_ah", Errno::EINVAL, hint)
        })?;
        if self.attr.link_layer == LinkLayer::ETHERNET && holds_ipv4_header(grh) {
            address.dgid =
                Ipv4Addr::new(grh[32], grh[33], grh[34], grh[35]).to_ipv6_mapped().into();
            address.traffic_class = grh[21];
        } else {
            let first = u32::from_be_bytes([grh[0], grh[1], grh[2], grh[3]]);
            address.dgid.0.copy_from_slice(&grh[8..24]);
            (address.traffic_class, address.flow_label) = ((first >> 20) as u8, first & 0xf_ffff);
        }
        Ok(address)
    }

    pub(crate) fn cached_path(&self, lid: u16) -> Option<PathRecord> {
        (self.attr.has_paths != 0).then(|| self.query_path(&format!("{lid:#x}")).ok())?
    }

    pub(crate) fn query_path(&self, destination: &str) -> Result<PathRecord> {
        let command = ResolvePath { port: self.number.into() };
        Ok(Link::get()?.call_with(Handle::NONE, &command, destination.as_bytes(), &mut [])?.0)
    }
}

/// RoCE v2 over IPv4 puts its 20-byte header in the second half of the GRH's room, and leaves the
/// first half undefined. That half can therefore look like the start of a true GRH, and then only
/// the header's length and checksum tell the two apart.
fn holds_ipv4_header(grh: &[u8; GRH_BYTES]) -> bool {
    let ipv4 = &grh[GRH_BYTES / 2..];
    let (version, length_in_words) = (ipv4[0] >> 4, ipv4[0] & 0xf);
    // A header's 16-bit words add up to 0xffff in ones' complement, which is zero modulo 0xffff.
    let sum: u32 = ipv4.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    version == 4 && (grh[0] >> 4 != 6 || length_in_words == 5 && sum.is_multiple_of(0xffff))
}

impl Context {
    /// Port `number`, which must be active. On RoCE it picks a routable RoCE v2 GID, IPv4 first,
    /// since entry 0 is usually a link-local address that reaches nobody.
    pub fn port(&self, number: u8) -> Result<Port> {
        let mut best = self.port_with_gid(number, 0);
        let attr = self.query_port(number)?;
        if attr.link_layer != LinkLayer::ETHERNET || attr.state != PortState::ACTIVE {
            return best;
        }
        let mut best_rank = (false, false, false);
        for index in (0..=u8::MAX).take(attr.gid_table_len as usize) {
            let entry = self.query_gid(number, index.into())?;
            let ip = Ipv6Addr::from(entry.gid);
            let rank = (
                entry.kind == GidKind::ROCE_V2,
                !ip.is_unicast_link_local(),
                ip.to_ipv4_mapped().is_some(),
            );
            if !ip.is_unspecified() && rank > best_rank {
                (best, best_rank) = (self.port_with_gid(number, index), rank);
            }
            if best_rank == (true, true, true) {
                break;
            }
        }
        best
    }

    /// Port `number`, which must be active, with the GID at `gid_index`.
    pub fn port_with_gid(&self, number: u8, gid_index: u8) -> Result<Port> {
        let (attr, device) = (self.query_port(number)?, self.device().name());
        if attr.state != PortState::ACTIVE {
            let state = attr.state;
            let hint =
                format!("port {number} of {device} is {state}: bring it up, or pick another");
            return Err(Error::verb("query_port", Errno::ENETDOWN, hint));
        }
        let gid = self.query_gid(number, gid_index.into())?.gid;
        if gid == Gid::default() {
            let hint = format!("GID {gid_index} of {device} is unused: see `univerbs devices`");
            return Err(Error::verb("query_gid", Errno::ENOENT, hint));
        }
        let grh_required = attr.link_layer == LinkLayer::ETHERNET
            || self.device().features.contains(DeviceFeatures::GRH_REQUIRED);
        Ok(Port { number, attr, gid, gid_index, pkey_index: 0, grh_required })
    }
}
