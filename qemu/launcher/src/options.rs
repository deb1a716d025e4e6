//! The flags of every command that boots a guest.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use hermit_app_abi::{LARGE_PAGE_BYTES, MAX_RAM_BYTES};

use crate::pin::Pin;
use crate::preload::Files;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Guest options")]
pub struct Options {
    /// The RDMA device [default: the first active host HCA, else soft0]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    pub device: Option<String>,

    /// What runs the image
    #[arg(long, value_enum, default_value = "qemu")]
    pub guest: GuestKind,

    /// QEMU's accelerator
    #[arg(long, value_enum, default_value = "auto")]
    pub accel: Accel,

    /// Each guest's RAM, such as 256M or 6G; the host pays only for what the guest touches
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = parse_memory)]
    pub memory: u64,

    /// How work requests and completions cross the boundary
    #[arg(long, value_enum, default_value = "ring")]
    pub data_path: DataPath,

    /// Attach to the proxy service at this socket, in place of a proxy of one's own
    #[arg(long, value_name = "PATH")]
    pub proxy: Option<PathBuf>,

    /// How long guest and proxy spin before they sleep [default: while it pays]
    #[arg(long, value_name = "MICROSECONDS", conflicts_with = "proxy")]
    pub spin: Option<u32>,

    /// Place the guests and the proxy on these cores, as in 2:3 or 0-3,6:7; either part may be empty
    #[arg(long, value_name = "GUEST_CORES:PROXY_CORE")]
    pub pin: Option<Pin>,

    /// Print each verb, request and completion, and a Linux unikernel's system calls
    #[arg(long)]
    pub trace: bool,

    #[command(flatten)]
    pub preload: Files,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum GuestKind {
    /// A virtual machine
    Qemu,
    /// A Linux process, for quick tests and debuggers; it is not isolated
    Process,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Accel {
    /// KVM where it can run the guest, TCG elsewhere
    Auto,
    /// Hardware virtualisation
    Kvm,
    /// Emulation
    Tcg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DataPath {
    /// Shared rings, with no exit from the guest
    Ring,
    /// One hypercall for each post and poll
    Hypercall,
}

impl From<DataPath> for univerbs_proxy::DataPath {
    fn from(path: DataPath) -> Self {
        match path {
            DataPath::Ring => Self::RING,
            DataPath::Hypercall => Self::HYPERCALL,
        }
    }
}

/// A number of bytes. K, M and G are powers of 1024, as in QEMU and perftest.
pub fn parse_size(text: &str) -> Result<u64, String> {
    parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
        .map_err(|_| "expected a size such as 4096, 256M or 6G".into())
}

fn parse_memory(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        ..LARGE_PAGE_BYTES => Err("too little memory; give a unit, as in 256M".into()),
        bytes @ ..=MAX_RAM_BYTES => Ok(bytes.next_multiple_of(LARGE_PAGE_BYTES)),
        _ => Err(format!("a guest has at most {}G", MAX_RAM_BYTES >> 30)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_sizes_are_binary_and_rounded_up_to_large_pages() {
        for (text, mebibytes) in
            [("256M", 256), ("6g", 6144), ("1 GiB", 1024), ("1.5GB", 1536), ("17M", 18)]
        {
            assert_eq!(parse_memory(text), Ok(mebibytes << 20), "{text}");
        }
    }

    #[test]
    fn impossible_memory_sizes_are_refused() {
        for text in ["", "0", "512", "-1G", "lots", "257G", "99999999999999999999G"] {
            assert!(parse_memory(text).is_err(), "{text}");
        }
    }
}
