//! What becomes of the speed when guest and proxy are pinned, or have no core each.

use std::process::Command;
use std::time::Instant;

use harness::{Running, Service, spawn};

use crate::bare;
use crate::machine::Guest::{self, Qemu};
use crate::programs::{BUSY_LOOP, Row, on_core, typical};
use crate::sheet::Sheet;
use crate::sheet::Target::{self, AtMost};

/// Two runs that should take the same time may differ by this factor.
const THE_SAME: f64 = 1.2;

fn busy_processes(count: usize) -> Vec<Running> {
    (0..count).map(|_| spawn(Command::new("sh").args(["-c", BUSY_LOOP]))).collect()
}

pub fn measure(sheet: &mut Sheet) {
    for guest in sheet.guests.clone() {
        pinned(sheet, guest);
        // The default 1,000 iterations show whether the policy is right from the start.
        for count in [1, 2, 4, 8] {
            let _busy = busy_processes(count);
            let name = format!("{guest}: `lat write` beside {count} busy");
            against_sleeping(sheet, &name, "µs", 2.0, |spin| {
                typical(guest, &format!("lat write {spin}"))
            });
        }
        let _busy = busy_processes(2);
        let name = format!("{guest}: `bw write -q 1638` beside 2 busy, start to exit");
        against_sleeping(sheet, &name, "s", THE_SAME, |spin| {
            let began = Instant::now();
            Row::of(guest, &format!("bw write -s 2 -n 5 -q 1638 {spin}"));
            began.elapsed().as_secs_f64()
        });
    }
}

/// Runs `measure` with the default policy and with `--spin 0`.
fn against_sleeping(
    sheet: &mut Sheet,
    name: &str,
    unit: &str,
    most: f64,
    measure: impl Fn(&str) -> f64,
) {
    let default = sheet.figure(&format!("{name}, {unit}"), measure(""));
    let sleeping = sheet.figure(&format!("{name}, `--spin 0`, {unit}"), measure("--spin 0"));
    sheet.ratio(&format!("{name} / with `--spin 0`"), default / sleeping, AtMost(most));
}

/// As with `taskset` on a service, and another on its guest.
fn pinned(sheet: &mut Sheet, guest: Guest) {
    let latency = |service: Service| {
        typical(guest, &format!("lat write -n 50000 --proxy {}", service.socket))
    };
    let start = || Service::start("-d soft0");
    let free =
        sheet.measure(&format!("{guest}: `lat write` on a service, µs"), || latency(start()));
    let name = format!("{guest}: `lat write` pinned to a core each");
    let pinned = sheet.measure(&format!("{name}, µs"), || {
        let service = on_core(0, start);
        on_core(1, || latency(service))
    });
    sheet.ratio(&format!("{name} / unpinned"), pinned / free, AtMost(THE_SAME));
}

pub fn scarce_cores(sheet: &mut Sheet) {
    let doorbell = sheet.figure("a doorbell on one core, µs", on_core(0, bare::doorbell));
    let line = "lat write -n 10000 --guests 2";
    let two = sheet.figure("`lat write --guests 2`, µs", typical(Qemu, line));
    sheet.ratio("`lat write --guests 2` / the doorbell", two / doorbell, AtMost(4.0));

    let (service, mut idle) = (Service::start("-d soft0"), Command::new("chrt"));
    idle.args(["--idle", "0"]).arg(harness::binary()).args(line.split(' '));
    idle.args(["--proxy", &service.socket]);
    let name = "`lat write --guests 2` with the guests under `chrt --idle`";
    let idle =
        sheet.figure(&format!("{name}, µs"), Row::of_command(Qemu, idle).get("t_typical_us"));
    sheet.ratio(&format!("{name} / the doorbell"), idle / doorbell, Target::None);

    let one = on_core(0, || typical(Qemu, "lat write -n 10000"));
    let one = sheet.figure("`lat write` on one core, µs", one);
    sheet.ratio("`lat write` on one core / the doorbell", one / doorbell, Target::None);

    let _busy = busy_processes(1);
    let row = Row::of(Qemu, "lat write -D 2 -f 0");
    sheet.figure("`lat write` beside a busy process, µs", row.get("t_typical_us"));
    sheet.figure("`lat write` beside a busy process, mean, µs", row.get("t_avg_us"));
}
