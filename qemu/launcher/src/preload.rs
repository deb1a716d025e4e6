//! The flags that name ibacm's files, and filling the guests' path caches from them.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use univerbs_paths::{CacheEntry, load_hosts, load_options, load_paths};
use univerbs_proxy::client::Attachment;

use crate::usage::Usage;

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
pub struct Sources {
    pub route_data: Option<PathBuf>,
    hosts: Option<PathBuf>,
}

pub fn warn(warning: &str) {
    let _ = writeln!(io::stderr(), "warning: {warning}");
}

/// A file that cannot be used counts as a mistake on the command line.
pub fn bad_file(error: anyhow::Error) -> anyhow::Error {
    Usage(format!("{error:#}")).into()
}

impl Files {
    pub fn sources(&self) -> Result<Sources> {
        let named = self.acm_options.as_ref().map(|path| load_options(path, warn));
        let named = named.transpose().map_err(bad_file)?.unwrap_or_default();
        Ok(Sources {
            route_data: self.route_data.clone().or(named.route_data),
            hosts: self.hosts.clone().or(named.hosts),
        })
    }
}

impl Sources {
    pub fn hosts(&self) -> Result<Vec<CacheEntry>> {
        self.hosts.as_ref().map_or(Ok(Vec::new()), |path| load_hosts(path, warn).map_err(bad_file))
    }

    /// Fills each guest's cache.
    pub fn fill(&self, guests: &[&Attachment]) -> Result<()> {
        let mut caches = vec![self.hosts()?; guests.len()];
        if let Some(path) = &self.route_data {
            let ports = guests.iter().map(|guest| guest.ports()).collect::<Result<Vec<_>, _>>()?;
            let paths = load_paths(path, &ports, warn).map_err(bad_file)?;
            caches.iter_mut().zip(paths).for_each(|(cache, paths)| cache.extend(paths));
        }
        let mut pairs = guests.iter().zip(caches);
        pairs
            .try_for_each(|(guest, cache)| guest.preload(&cache))
            .context("cannot fill the path cache")
    }
}
