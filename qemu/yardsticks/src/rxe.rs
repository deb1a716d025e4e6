//! univerbs on rxe, beside programs that use it natively. These sections run in the lab.

use std::path::PathBuf;
use std::process::Command;

use harness::{Finished, binary, run, univerbs, workspace};

use crate::programs::{Row, against_server, last_row};
use crate::sheet::Sheet;
use crate::sheet::Target::{self, AtLeast, AtMost};

/// Our client beside the stock one, each against a passive stock server.
pub fn against_stock(sheet: &mut Sheet) {
    for (kind, verb, flags, field, column, target) in [
        ("lat", "read", "-n 2000", "t_typical_us", 4, AtMost(1.1)),
        ("bw", "write", "-I 0 -s 65536 -n 500", "bw_avg_mib_s", 3, AtLeast(0.95)),
        ("bw", "write", "-I 0 -s 2 -n 10000", "msg_rate_mpps", 4, AtLeast(0.95)),
    ] {
        let (program, shared) = (format!("ib_{verb}_{kind}"), format!("-d rxe0 -F -u 18 {flags}"));
        let stock = against_server(&program, &shared, |flags| {
            last_row(&program, &format!("{flags} 192.0.2.1"))[column]
        });
        sheet.figure(&format!("`{program} {flags}`, `{field}`"), stock);
        for guest in sheet.guests.clone() {
            let ours = against_server(&program, &shared, |flags| {
                Row::of(guest, &format!("{kind} {verb} {flags} 192.0.2.1")).get(field)
            });
            let name = format!("{guest}: `{kind} {verb} {flags}` / stock");
            sheet.ratio(&name, ours / stock, guest.pick(Target::None, target));
        }
    }
}

fn native_program() -> PathBuf {
    binary().with_file_name("control-cost-native")
}

/// The lab's changes to files are thrown away, and compiling is slow there.
pub fn build_native_program() {
    let source = workspace().join("qemu/yardsticks/src/control_cost.c");
    let mut cc = Command::new("cc");
    cc.args("-O2 -Wall -Wextra -Werror -fanalyzer -o".split(' '));
    run(cc.arg(native_program()).arg(source).arg("-libverbs")).success();
}

/// The image `control-cost` beside `control_cost.c`, which does the same on libibverbs.
pub fn control_path(sheet: &mut Sheet) {
    const STEPS: [&str; 4] =
        ["registering 4 KiB", "registering 1 GiB", "making a QP", "connecting a QP"];
    let times = |finished: Finished| -> Vec<f64> {
        finished.success().stdout.split_whitespace().map(|time| time.parse().unwrap()).collect()
    };
    let native = times(run(Command::new(native_program()).arg("rxe0")));
    for (step, &time) in STEPS.iter().zip(&native) {
        sheet.figure(&format!("native: {step}, µs"), time);
    }
    for guest in sheet.guests.clone() {
        let ours = times(univerbs!("run @control-cost -d rxe0 --memory 1200M {}", guest.flags()));
        for ((step, ours), &native) in STEPS.iter().zip(ours).zip(&native) {
            let ours = sheet.figure(&format!("{guest}: {step}, µs"), ours);
            sheet.ratio(&format!("{guest}: {step} / native"), ours / native, Target::None);
        }
    }
}
