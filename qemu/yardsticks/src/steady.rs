//! Measuring while the floor is steady.
//!
//! The host of a virtual machine moves its cores about. While two of them share a cache, all that
//! crosses between them is several times faster, so a ratio of measurements from two placements
//! means nothing. A core mostly moves when it has been idle.

use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use harness::{Running, spawn};

use crate::bare::probe_floor;
use crate::programs::{BUSY_LOOP, on_core};
use crate::statistics::median;

/// A floor counts as the usual one within this factor.
const TOLERANCE: f64 = 1.6;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Long enough for the cores to fall idle.
const REST: Duration = Duration::from_millis(5);

/// The floor that this machine has most of the time, in µs.
pub static USUAL_FLOOR: LazyLock<f64> = LazyLock::new(|| {
    let probe = || {
        std::thread::sleep(REST);
        probe_floor()
    };
    median((0..101).map(|_| probe()).collect())
});

/// Repeats `measure` until the floor was `floor` just before and after it. Gives NaN if that does
/// not happen in time.
pub fn at_floor(floor: f64, mut measure: impl FnMut() -> f64) -> f64 {
    let is_steady = || (floor / TOLERANCE..floor * TOLERANCE).contains(&probe_floor());
    let began = Instant::now();
    while began.elapsed() < TIME_LIMIT {
        std::thread::sleep(REST);
        let _awake = keep_cores_awake();
        if let Some(value) = is_steady().then(&mut measure).filter(|_| is_steady()) {
            return value;
        }
    }
    f64::NAN
}

/// Starts a loop on each core, which gives way to any other process.
fn keep_cores_awake() -> Vec<Running> {
    let spin = || spawn(Command::new("chrt").args(["--idle", "0", "sh", "-c", BUSY_LOOP]));
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count();
    (0..cores as usize).map(|core| on_core(core, spin)).collect()
}
