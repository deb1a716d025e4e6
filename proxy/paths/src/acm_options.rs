//! The preload options of an `ibacm_opts.cfg`. All others are for ibacm, and are passed over.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::lines;

/// The data files that fill a path cache.
#[derive(Debug, Default, PartialEq)]
pub struct Sources {
    /// OpenSM's path record dump.
    pub route_data: Option<PathBuf>,
    /// ibacm's hosts file.
    pub hosts: Option<PathBuf>,
}

/// The files that the options switch on. A relative name starts from `directory`.
pub fn read(source: impl Read, directory: &Path) -> Result<Sources> {
    let (mut has_routes, mut has_hosts) = (false, false);
    let mut route_data = directory.join("ibacm_route.data");
    let mut hosts = directory.join("ibacm_hosts.data");
    lines::for_each(source, |_, line| {
        let (key, value) = key_and_value(line);
        let switch = |formats: &[&str]| match &*value.to_ascii_lowercase() {
            "none" | "no" => Ok(false),
            format if formats.contains(&format) => Ok(true),
            _ => bail!("{key} is {value:.40?}: expected none or {}", formats[0]),
        };
        let file = || {
            ensure!(!value.is_empty(), "{key} names no file");
            Ok(directory.join(value))
        };
        match &*key.to_ascii_lowercase() {
            "route_preload" | "path_rec_fmt" => {
                has_routes = switch(&["opensm_full_v1", "full_opensm_v1"])?
            }
            "addr_preload" => has_hosts = switch(&["acm_hosts"])?,
            "route_data_file" | "path_rec_file" => route_data = file()?,
            "addr_data_file" => hosts = file()?,
            _ => {}
        }
        Ok(())
    })?;
    Ok(Sources { route_data: has_routes.then_some(route_data), hosts: has_hosts.then_some(hosts) })
}

fn key_and_value(line: &str) -> (&str, &str) {
    let separates = |character: char| character.is_whitespace() || character == '=';
    let (key, rest) = line.split_once(separates).unwrap_or((line, ""));
    let rest = rest.trim_start_matches(separates);
    let quoted =
        ['"', '\''].into_iter().find_map(|quote| rest.strip_prefix(quote)?.split_once(quote));
    // A file's name may hold a `#`, so a comment starts only after a space.
    let comment = rest
        .match_indices('#')
        .find(|&(at, _)| at == 0 || rest[..at].ends_with(char::is_whitespace));
    let bare = rest[..comment.map_or(rest.len(), |(at, _)| at)].trim_end();
    (key, quoted.map_or(bare, |(value, _)| value))
}
