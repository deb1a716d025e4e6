//! The system as a Linux program sees it: the host's libraries, and the few files of `/dev`, `/etc`,
//! `/proc` and `/sys` that programs cannot do without.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::view::{Node, View};

/// Debian links some libraries through `/etc/alternatives`.
const SYSTEM_DIRECTORIES: [&str; 6] =
    ["/usr", "/lib", "/lib32", "/lib64", "/libx32", "/etc/alternatives"];

/// The guest fills these in when they are opened, since only it knows what they hold.
const FILLED_BY_THE_GUEST: [&str; 7] = [
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/self/maps",
    "/proc/stat",
    "/proc/sys/kernel/random/boot_id",
    "/sys/devices/system/cpu/online",
    "/sys/devices/system/cpu/possible",
];

/// Shows those of the system's directories that this host has, and the dynamic linker's cache.
pub fn add_system(view: &mut View) -> io::Result<()> {
    let if_present = |outcome: io::Result<()>| match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    };
    for directory in SYSTEM_DIRECTORIES {
        if_present(view.grant(Path::new(directory), false))?;
    }
    if_present(view.show_file(Path::new("/etc/ld.so.cache")).map(drop))
}

pub fn add_files(view: &mut View, program: PathBuf) {
    for directory in ["/dev", "/proc", "/sys"] {
        view.add(directory, Node::Directory { hides_host: true });
    }
    // libpci ends perftest without the first, and UCX logs errors without the others.
    for directory in ["/sys/bus/pci/devices", "/sys/class/net", "/dev/shm"] {
        view.add(directory, Node::Directory { hides_host: false });
    }
    for device in ["/dev/full", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"] {
        view.add(device, Node::Device(device));
    }
    // UCX ignores an RDMA device that has no character device, though it never opens that.
    view.add("/dev/infiniband/uverbs0", Node::Device("/dev/null"));
    for file in FILLED_BY_THE_GUEST {
        view.add(file, Node::text(""));
    }
    view.add("/etc/nsswitch.conf", Node::text("hosts: files\n"));
    view.add("/proc/self/exe", Node::Link(program));
}

/// The guest has no name server, so it knows only the hosts that the command line names.
pub fn add_hosts(view: &mut View, hosts: &[(String, IpAddr)]) {
    let mut text = String::from("127.0.0.1 localhost univerbs\n");
    for (name, ip) in hosts.iter().filter(|(name, _)| name.parse::<IpAddr>().is_err()) {
        text += &format!("{ip} {name}\n");
    }
    view.add("/etc/hosts", Node::text(text));
}
