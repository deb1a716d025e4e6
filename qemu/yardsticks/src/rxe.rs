//! Our client beside the stock one, each against a passive stock server on rxe.

use crate::programs::{Row, against_server, last_row};
use crate::report::Sheet;
use crate::report::Target::{self, AtLeast, AtMost};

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
        for (guest, name) in [("qemu", "a QEMU guest"), ("process", "a process guest")] {
            let ours = against_server(&program, &shared, |flags| {
                Row::of(&format!("{kind} {verb} {flags} --guest {guest} 192.0.2.1")).get(field)
            });
            sheet.ratio(
                &format!("`{kind} {verb} {flags}`: {name} / stock"),
                ours / stock,
                if guest == "qemu" { target } else { Target::None },
            );
        }
    }
}
