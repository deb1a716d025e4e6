//! `univerbs resolve`: looks a path up in ibacm's files, with no guest.

use std::io::{self, Write};
use std::net::Ipv6Addr;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use serde_json::json;
use univerbs_device::{AddressAttr, rates};
use univerbs_paths::{PathCache, load_paths_from_lid, parse_lid};

use crate::preload::{Files, bad_file, warn};
use crate::usage::refuse;

#[derive(Args)]
#[command(
    after_help = "Example:\n  univerbs resolve --route-data opensm-path-records.dump --hosts ibacm_hosts.data --from 203 node2"
)]
pub struct Flags {
    /// A LID, a GID, or a name or IP address from the hosts file
    #[arg(value_name = "DEST")]
    destination: String,
    /// The base LID of the source port, in decimal or after 0x
    #[arg(long, value_name = "LID", value_parser = parse_source)]
    from: u16,
    /// The first half of the subnet's GIDs, which the dump does not hold
    #[arg(long, value_name = "GID", default_value = "fe80::")]
    subnet_prefix: Ipv6Addr,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: Files,
}

fn parse_source(text: &str) -> Result<u16, &'static str> {
    parse_lid(text).ok_or("expected a LID such as 203 or 0xcb")
}

pub fn main(flags: &Flags) -> Result<()> {
    let (sources, destination) = (flags.files.sources()?, flags.destination.trim());
    let Some(route_data) = &sources.route_data else {
        refuse!("there are no paths: give --route-data, or --acm-options with route_preload on");
    };
    let prefix = (flags.subnet_prefix.to_bits() >> 64) as u64;
    let paths = load_paths_from_lid(route_data, flags.from, prefix, warn).map_err(bad_file)?;
    let mut cache = PathCache::default();
    for entry in [paths, sources.hosts()?].concat() {
        cache.insert(entry)?;
    }

    let path = cache.resolve(1, destination).map_err(|error| anyhow!(error.hint))?;
    let (AddressAttr { dlid, dgid, sl, static_rate, .. }, mtu) = (path.address, path.mtu.bytes());
    let Some(rate) = rates::gigabits(static_rate) else {
        bail!(
            "{destination:?} is unknown: the route data has no path from LID {} to GID {dgid}",
            flags.from
        );
    };
    let answer = if flags.json {
        let rate = if rate.fract() == 0.0 { json!(rate as u32) } else { json!(rate) };
        let path = json!({"dlid": dlid, "dgid": dgid.to_string(), "sl": sl, "mtu": mtu, "rate_gbps": rate});
        format!("{path:#}")
    } else {
        format!("LID {dlid}, GID {dgid}, SL {sl}, MTU {mtu}, {rate} Gbit/s")
    };
    Ok(writeln!(io::stdout(), "{answer}")?)
}
