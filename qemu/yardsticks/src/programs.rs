//! Running univerbs, UCX and stock perftest, and reading their figures.

use std::process::Command;

use harness::{command, eventually, free_port, run, spawn};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::Value;

use crate::machine::Guest;

/// A shell script that only keeps a core busy.
pub const BUSY_LOOP: &str = "while :; do :; done";

/// The first row of a benchmark of ours.
pub struct Row(Value);

impl Row {
    /// Runs `univerbs LINE`, on soft0 unless the line names a device.
    pub fn of(guest: Guest, line: &str) -> Self {
        let device = if line.contains(" -d ") { "" } else { "-d soft0" };
        Self::of_command(guest, command(&format!("{line} {device}")))
    }

    pub fn of_command(guest: Guest, mut command: Command) -> Self {
        command.args(guest.flags().split(' ')).arg("--json");
        Self(run(&mut command).success().json()["results"][0].take())
    }

    pub fn get(&self, field: &str) -> f64 {
        self.0[field].as_f64().unwrap_or_else(|| panic!("no {field} in {}", self.0))
    }
}

pub fn typical(guest: Guest, line: &str) -> f64 {
    Row::of(guest, line).get("t_typical_us")
}

pub fn message_rate(guest: Guest, line: &str) -> f64 {
    Row::of(guest, line).get("msg_rate_mpps")
}

/// Runs `work`, and all that it starts, on the `index`th of the cores that this program may use.
pub fn on_core<T>(index: usize, work: impl FnOnce() -> T) -> T {
    let (all, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    let core = (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core)).nth(index);
    one.set(core.expect("the yardsticks need two cores"));
    sched_setaffinity(None, &one).unwrap();
    let outcome = work();
    sched_setaffinity(None, &all).unwrap();
    outcome
}

/// Runs `client` against the server that `program` starts with these flags, on a free port.
pub fn against_server<T>(program: &str, flags: &str, client: impl FnOnce(&str) -> T) -> T {
    let port = free_port();
    let flags = format!("{flags} -p {port}");
    let _server = spawn(&mut stock(program, &flags));
    eventually("the server listens", || harness::has_tcp_listener(port));
    client(&flags)
}

fn stock(program: &str, flags: &str) -> Command {
    let mut command = Command::new(program);
    command.args(flags.split(' ')).env("UCX_TLS", "self,sm");
    command
}

/// The numbers in the last row of a stock client's table.
pub fn last_row(program: &str, flags: &str) -> Vec<f64> {
    last_row_of(&mut stock(program, flags))
}

pub fn last_row_of(client: &mut Command) -> Vec<f64> {
    let table = run(client).success().stdout;
    let numbers = |row: &str| row.split_whitespace().map(|field| field.parse().ok()).collect();
    let row = table.lines().filter_map(numbers).rfind(|row: &Vec<f64>| row.len() > 3);
    row.unwrap_or_else(|| panic!("no row in {table}"))
}

/// What `ucx_perftest` measures between two processes that share memory.
pub struct Ucx {
    pub typical_us: f64,
    pub mib_per_second: f64,
    pub mpps: f64,
}

pub fn ucx(test: &str, bytes: u32, iterations: u32) -> Ucx {
    let flags = format!("-f -t {test} -s {bytes} -n {iterations} -w {}", iterations / 10);
    let row = against_server("ucx_perftest", &flags, |flags| {
        last_row("ucx_perftest", &format!("127.0.0.1 {flags}"))
    });
    Ucx { typical_us: row[1], mib_per_second: row[5], mpps: row[7] / 1e6 }
}
