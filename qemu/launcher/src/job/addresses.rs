//! The addresses by which the ranks' connection managers reach each other.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use univerbs_proxy::Grant;

/// More would not fit the message that attaches a guest.
const MAX_NAMED_RANKS: usize = 1024;

fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// An address of the device's network interface, IPv4 if it has one.
pub fn of_device(device: &str) -> Option<IpAddr> {
    if device == univerbs_soft_hca::NAME {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    // RoCE names the interface with each GID. IPoIB's belongs to the same PCI device.
    let sysfs = Path::new("/sys/class/infiniband").join(device);
    let of_roce = entries(&sysfs.join("ports"))
        .filter_map(|port| fs::read_to_string(port.path().join("gid_attrs/ndevs/0")).ok());
    let of_ipoib =
        entries(&sysfs.join("device/net")).filter_map(|it| it.file_name().into_string().ok());
    let names: Vec<_> = of_roce.chain(of_ipoib).collect();
    let interfaces = if_addrs::get_if_addrs().ok()?.into_iter();
    let ours =
        interfaces.filter(|interface| names.iter().any(|name| name.trim() == interface.name));
    ours.map(|interface| interface.ip()).min_by_key(IpAddr::is_ipv6)
}

/// Lets rank `own` listen at its address, and connect to that of each rank.
pub fn grants(own: u32, addresses: &[Option<IpAddr>]) -> Vec<Grant> {
    let grant = |rank: usize, listens| {
        Some(Grant { name: format!("rank{rank}"), ip: addresses[rank]?, port: None, listens })
    };
    let any = Ipv4Addr::UNSPECIFIED;
    let any = Grant { name: any.to_string(), ip: any.into(), port: None, listens: true };
    let peers = (0..addresses.len().min(MAX_NAMED_RANKS)).filter_map(|rank| grant(rank, false));
    peers.chain(grant(own as usize, true)).chain([any]).collect()
}
