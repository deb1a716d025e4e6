//! Opening the files. Each is read once, so it may be a pipe. Errors and warnings name the file.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::acm_options::{self, Sources};
use crate::cache::{CacheEntry, PortAddress};
use crate::dump::{Dump, guid_in};
use crate::hosts;
use crate::lines::Warnings;

/// Takes a warning about a line that was skipped.
pub type Warn = fn(&str);

fn load<T>(
    path: &Path,
    warn: Warn,
    parse: impl FnOnce(File, &mut Warnings) -> Result<T>,
) -> Result<T> {
    let (mut warnings, name) = (Warnings::default(), path.display());
    let parsed = File::open(path).map_err(Into::into).and_then(|file| parse(file, &mut warnings));
    let parsed = parsed.with_context(|| format!("cannot use {name}"))?;
    warnings.into_lines().for_each(|warning| warn(&format!("{name}: {warning}")));
    Ok(parsed)
}

/// The data files that the `ibacm_opts.cfg` at `path` switches on.
pub fn load_options(path: &Path, warn: Warn) -> Result<Sources> {
    load(path, warn, |file, _| acm_options::read(file, path.parent().unwrap_or(path)))
}

/// The names and addresses in the `ibacm_hosts.data` at `path`.
pub fn load_hosts(path: &Path, warn: Warn) -> Result<Vec<CacheEntry>> {
    load(path, warn, hosts::read)
}

/// For each of `guests`, the paths in the dump at `path` that start at one of its ports.
pub fn load_paths(
    path: &Path,
    guests: &[Vec<PortAddress>],
    warn: Warn,
) -> Result<Vec<Vec<CacheEntry>>> {
    load(path, warn, |file, warnings| {
        let all = || guests.iter().flatten();
        ensure!(
            all().next().is_some(),
            "route data is for InfiniBand, and the device has no such port"
        );
        let wanted = |lid, guid| all().any(|port| (port.lid, guid_in(port.gid)) == (lid, guid));
        let dump = Dump::read(file, wanted, warnings)?;
        let paths_of = |ports: &Vec<PortAddress>| {
            // A second port may be unplugged, or on another subnet, so one port in the dump is enough.
            let (found, missing): (Vec<_>, _) =
                ports.iter().map(|port| dump.paths_from(port)).partition(Result::is_ok);
            let usable = if found.is_empty() { missing } else { found };
            Ok(usable.into_iter().collect::<Result<Vec<_>>>()?.concat())
        };
        guests.iter().map(paths_of).collect()
    })
}

/// The paths in the dump at `path` that start at `lid`, as port 1 of a subnet with this `prefix`.
pub fn load_paths_from_lid(
    path: &Path,
    lid: u16,
    prefix: u64,
    warn: Warn,
) -> Result<Vec<CacheEntry>> {
    load(path, warn, |file, warnings| {
        let dump = Dump::read(file, |other, _| other == lid, warnings)?;
        let guid =
            dump.guid_of(lid).with_context(|| format!("it has no port with base LID {lid}"))?;
        let gid = (u128::from(prefix) << 64 | u128::from(guid)).into();
        dump.paths_from(&PortAddress { number: 1, lid, gid })
    })
}
