//! ibacm's hosts file: on each line a name or an IP address, and its GID.

use std::io::Read;

use anyhow::{Result, bail, ensure};

use crate::cache::{CacheEntry, MAX_CACHE_ENTRIES, MAX_HOST_BYTES};
use crate::lines::{self, Warnings};

/// The rest of a cache is for paths.
const MAX_HOSTS: usize = MAX_CACHE_ENTRIES / 2;
const FORM: &str = "a name or an address, and then a GID such as fe80::8:f104:39a:169";

pub fn read(source: impl Read, warnings: &mut Warnings) -> Result<Vec<CacheEntry>> {
    let (mut hosts, mut first_bad) = (Vec::new(), None);
    lines::for_each(source, |number, line| {
        let mut words = lines::without_comment(line).split_whitespace();
        match (words.next(), words.next().and_then(|gid| gid.parse().ok())) {
            (Some(name), Some(_)) if name.len() > MAX_HOST_BYTES => {
                warnings.skip(number, format_args!("a name has at most {MAX_HOST_BYTES} bytes"))
            }
            (Some(name), Some(gid)) => hosts.push(CacheEntry::Host(name.into(), gid)),
            _ => {
                first_bad.get_or_insert(number);
                warnings.skip(number, format_args!("expected {FORM}"));
            }
        }
        ensure!(hosts.len() <= MAX_HOSTS, "there are over {MAX_HOSTS} hosts");
        Ok(())
    })?;
    match first_bad {
        Some(line) if hosts.is_empty() => bail!("line {line}: expected {FORM}; no line has that"),
        _ => Ok(hosts),
    }
}
