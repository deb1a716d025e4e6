//! `--pin`: the cores of the guests and of the proxy. A thread or a process inherits the cores of
//! the thread that starts it, so the launcher moves there for just that moment.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::options::Options;
use crate::usage::refuse;

#[derive(Clone, Debug, Default)]
pub struct Pin {
    pub guests: Option<Cores>,
    pub proxy: Option<Cores>,
}

impl Pin {
    /// The cores of guest `index` of `count` alone. The guests divide their list among them, unless
    /// it has too few cores.
    pub fn of_guest(self, index: usize, count: usize) -> Self {
        let share = |Cores(all)| match all.len() {
            cores if cores >= count => {
                Cores(all[index * cores / count..(index + 1) * cores / count].into())
            }
            _ => Cores(all),
        };
        Self { guests: self.guests.map(share), proxy: None }
    }
}

impl FromStr for Pin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (guests, proxy) = text.split_once(':').unwrap_or((text, ""));
        let part = |text: &str| (!text.trim().is_empty()).then(|| text.parse()).transpose();
        match (part(guests)?, part(proxy)?) {
            (None, None) => {
                Err("expected the guests' cores, a colon and the proxy's, as in 2:3".into())
            }
            (guests, proxy) => Ok(Self { guests, proxy }),
        }
    }
}

/// Cores as Linux numbers them, in rising order.
#[derive(Clone, Debug, PartialEq)]
pub struct Cores(Vec<usize>);

impl Cores {
    /// Those that a thread may run on.
    pub fn of(thread: Option<Pid>) -> Result<Self> {
        let set = sched_getaffinity(thread)?;
        Ok(Self((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()))
    }

    fn move_here(&self) -> Result<()> {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|&core| set.set(core));
        sched_setaffinity(None, &set).with_context(|| format!("cannot run on the cores {self}"))
    }

    /// Calls `start` on these cores, and then goes back.
    fn visit<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = Self::of(None)?;
        self.move_here()?;
        let started = start();
        before.move_here().and(started)
    }
}

impl FromStr for Cores {
    type Err = String;

    /// Reads a list such as `0-3,6`, and checks that this process may use all of it.
    fn from_str(text: &str) -> Result<Self, String> {
        let core = |text: &str| text.trim().parse().ok().filter(|&core| core < CpuSet::MAX_CPU);
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(core(first)?..=core(last)?).filter(|range| !range.is_empty())
        };
        let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
        let ranges =
            ranges.ok_or_else(|| format!("{text:?} is no list of cores, such as 2 or 0-3,6"))?;
        let mut cores = Self(ranges.into_iter().flatten().collect());
        cores.0.sort_unstable();
        cores.0.dedup();
        // Linux drops the cores that are offline or outside the cpuset, and does not say so.
        let everywhere = Self((0..CpuSet::MAX_CPU).collect());
        let usable = everywhere.visit(|| Self::of(None)).map_err(|error| format!("{error:#}"))?;
        match cores.0.iter().find(|core| !usable.0.contains(core)) {
            Some(core) => {
                Err(format!("there is no core {core} for this process, which may use {usable}"))
            }
            None => Ok(cores),
        }
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let range = |cores: &[usize]| match cores {
            [first, .., last] => format!("{first}-{last}"),
            _ => cores[0].to_string(),
        };
        let ranges: Vec<_> = self.0.chunk_by(|one, next| one + 1 == *next).map(range).collect();
        f.write_str(&ranges.join(","))
    }
}

impl FromIterator<Self> for Cores {
    fn from_iter<T: IntoIterator<Item = Self>>(all: T) -> Self {
        let cores: std::collections::BTreeSet<_> =
            all.into_iter().flat_map(|cores| cores.0).collect();
        Self(cores.into_iter().collect())
    }
}

/// Calls `start`, which starts the proxy's threads, on the proxy's cores.
pub fn proxy<T>(options: &Options, start: impl FnOnce() -> Result<T>) -> Result<T> {
    match options.pin.as_ref().and_then(|pin| pin.proxy.as_ref()) {
        Some(_) if options.proxy.is_some() => {
            refuse!(
                "--pin cannot move a proxy service: give only the guests' cores, and start the service under taskset"
            )
        }
        Some(cores) => cores.visit(start),
        None => start(),
    }
}

/// Calls `start`, which starts guest `index` of `count`, on that guest's cores.
pub fn guest<T>(
    options: &Options,
    index: usize,
    count: usize,
    start: impl FnOnce() -> Result<T>,
) -> Result<T> {
    match options.pin.clone().and_then(|pin| pin.of_guest(index, count).guests) {
        Some(cores) => cores.visit(start),
        None => start(),
    }
}
