//! Finds out from `/proc` where the threads of a benchmark run.

use std::fs;
use std::path::Path;

use anyhow::Result;
use perftest_cli::Placement;
use rustix::process::Pid;

use crate::host;
use crate::pin::Cores;

/// Places in a thread's `stat`, counted from the field after its name.
const USER_TIME: usize = 11;
const LAST_CORE: usize = 36;

/// The threads of one boot.
pub struct Threads<'a> {
    service: Option<&'a Path>,
    guest_processes: Vec<u32>,
    /// The threads that do the guests' work. A VM has none until it has booted.
    guests: Vec<Thread>,
    proxies: Vec<Thread>,
}

#[derive(Clone, Copy)]
struct Thread {
    process: u32,
    id: u32,
}

impl Thread {
    fn main(process: u32) -> Self {
        Self { process, id: process }
    }

    fn all(process: u32) -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
        entries.filter_map(move |entry| {
            Some(Self { process, id: entry.file_name().to_str()?.parse().ok()? })
        })
    }

    fn read(self, file: &str) -> Option<String> {
        fs::read_to_string(format!("/proc/{}/task/{}/{file}", self.process, self.id)).ok()
    }

    fn stat(self, field: usize) -> Option<usize> {
        self.read("stat")?.rsplit_once(") ")?.1.split(' ').nth(field)?.parse().ok()
    }

    fn cores(self) -> Option<Cores> {
        Cores::of(Some(Pid::from_raw(self.id.try_into().ok()?)?)).ok()
    }
}

impl<'a> Threads<'a> {
    pub fn new(service: Option<&'a Path>) -> Self {
        Self { service, guest_processes: Vec::new(), guests: Vec::new(), proxies: Vec::new() }
    }

    pub fn add_guest(&mut self, process: u32) {
        self.guest_processes.push(process);
        self.proxies = self.proxy_threads().unwrap_or_default();
    }

    /// Where the threads are now, if they can be seen.
    pub fn look(&mut self) -> Option<Placement> {
        if self.guests.is_empty() {
            self.guests.extend(self.guest_processes.iter().map(|&process| guest_thread(process)));
        }
        let Self { guests, proxies, .. } = self;
        let last_cores = |threads: &[Thread]| {
            let cores: Vec<_> =
                threads.iter().filter_map(|thread| thread.stat(LAST_CORE)).collect();
            (!cores.is_empty()).then_some(cores)
        };
        let (of_guests, of_proxies) = (last_cores(guests)?, last_cores(proxies)?);
        let allowed = |threads: &[Thread]| {
            threads.iter().filter_map(|thread| thread.cores()).collect::<Cores>().to_string()
        };
        Some(Placement {
            guest_cores: allowed(guests),
            proxy_cores: allowed(proxies),
            shared_core: of_guests.into_iter().find(|core| of_proxies.contains(core)),
        })
    }

    fn proxy_threads(&self) -> Result<Vec<Thread>> {
        let own = std::process::id();
        let Some(service) = self.service else {
            let is_proxy =
                |thread: &Thread| thread.read("comm").is_some_and(|name| name == "proxy\n");
            return Ok(Thread::all(own).filter(is_proxy).collect());
        };
        let connection = host::connect(service)?;
        let Some(process) = connection.process_id() else { return Ok(Vec::new()) };
        let ours = connection.status()?.guests.into_iter().filter(|guest| guest.pid as u32 == own);
        Ok(ours.map(|guest| Thread::main(guest.worker_pid.unwrap_or(process))).collect())
    }
}

/// A process guest has one thread. In QEMU the virtual processor is the busiest beside the main
/// one, and it is the last to be started.
fn guest_thread(process: u32) -> Thread {
    let others = Thread::all(process).filter(|thread| thread.id != process);
    others.max_by_key(|thread| thread.stat(USER_TIME)).unwrap_or(Thread::main(process))
}
