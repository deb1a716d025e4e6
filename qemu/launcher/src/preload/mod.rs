//! Filling path caches from ibacm's files.

mod acm_options;
mod dump;
mod hosts;
mod lines;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use univerbs_proxy::client::Attachment;
use univerbs_proxy::{CacheEntry, PortAddress};

use self::dump::{Dump, guid_in};
use self::lines::Warnings;
use crate::Usage;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Path cache (empty by default)")]
pub struct Files {
    /// OpenSM's path record dump, which gives each InfiniBand path its SL, MTU and rate
    #[arg(long, value_name = "FILE")]
    route_data: Option<PathBuf>,
    /// An ibacm_hosts.data, which gives names and IP addresses their GIDs
    #[arg(long, value_name = "FILE")]
    hosts: Option<PathBuf>,
    /// An ibacm_opts.cfg that names those files; the two flags override it
    #[arg(long, value_name = "FILE")]
    acm_options: Option<PathBuf>,
}

/// The data files in effect.
#[derive(Debug, Default, PartialEq)]
pub struct Sources {
    pub route_data: Option<PathBuf>,
    hosts: Option<PathBuf>,
}

/// Parses the file at `path`, and prints the warnings. A failure is bad usage.
fn load<T>(path: &Path, parse: impl FnOnce(File, &mut Warnings) -> Result<T>) -> Result<T> {
    let (mut warnings, name) = (Warnings::default(), path.display());
    let parsed = File::open(path).map_err(Into::into).and_then(|file| parse(file, &mut warnings));
    let parsed = parsed.map_err(|error| Usage(format!("cannot use {name}: {error:#}")))?;
    warnings.into_lines().for_each(|warning| eprintln!("warning: {name}: {warning}"));
    Ok(parsed)
}

impl Files {
    pub fn sources(&self) -> Result<Sources> {
        let read = |path: &PathBuf| {
            load(path, |file, _| acm_options::read(file, path.parent().unwrap_or(path)))
        };
        let named = self.acm_options.as_ref().map(read).transpose()?.unwrap_or_default();
        Ok(Sources {
            route_data: self.route_data.clone().or(named.route_data),
            hosts: self.hosts.clone().or(named.hosts),
        })
    }
}

impl Sources {
    pub fn hosts(&self) -> Result<Vec<CacheEntry>> {
        self.hosts.as_ref().map_or(Ok(Vec::new()), |path| load(path, hosts::read))
    }

    /// Fills each guest's cache. The files are read once, so they may be pipes.
    pub fn fill(&self, guests: &[&Attachment]) -> Result<()> {
        let mut caches = vec![self.hosts()?; guests.len()];
        if let Some(path) = &self.route_data {
            let ports = guests.iter().map(|guest| guest.ports()).collect::<Result<Vec<_>, _>>()?;
            load(path, |file, warnings| add_paths(file, &ports, &mut caches, warnings))?;
        }
        let mut pairs = guests.iter().zip(caches);
        pairs
            .try_for_each(|(guest, cache)| guest.preload(&cache))
            .context("cannot fill the path cache")
    }
}

fn add_paths(
    file: File,
    ports: &[Vec<PortAddress>],
    caches: &mut [Vec<CacheEntry>],
    warnings: &mut Warnings,
) -> Result<()> {
    let all = || ports.iter().flatten();
    ensure!(
        all().next().is_some(),
        "route data is for InfiniBand, and the device has no such port"
    );
    let wanted = |lid, guid| all().any(|port| (port.lid, guid_in(port.gid)) == (lid, guid));
    let dump = Dump::read(file, wanted, warnings)?;
    for (ports, cache) in ports.iter().zip(caches) {
        // A second port may be unplugged, or on another subnet.
        let (found, missing): (Vec<_>, _) =
            ports.iter().map(|port| dump.paths_from(port)).partition(Result::is_ok);
        let usable = if found.is_empty() { missing } else { found };
        cache.extend(usable.into_iter().collect::<Result<Vec<_>>>()?.concat());
    }
    Ok(())
}

/// The paths in the dump at `path` that start at `lid`, as port 1 of a subnet with this `prefix`.
pub fn paths_from(path: &Path, lid: u16, prefix: u64) -> Result<Vec<CacheEntry>> {
    load(path, |file, warnings| {
        let dump = Dump::read(file, |other, _| other == lid, warnings)?;
        let guid =
            dump.guid_of(lid).with_context(|| format!("it has no port with base LID {lid}"))?;
        let gid = (u128::from(prefix) << 64 | u128::from(guid)).into();
        dump.paths_from(&PortAddress { number: 1, lid, gid })
    })
}
