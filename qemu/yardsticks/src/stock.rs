//! Stock perftest on our libraries, beside our own benchmarks and beside rxe.

use std::process::Stdio;
use std::time::Instant;

use harness::{Service, command, eventually, free_port, has_tcp_listener, spawn};

use crate::machine::Guest;
use crate::programs::{Row, against_server, last_row, last_row_of};
use crate::sheet::Sheet;
use crate::sheet::Target::{self, AtMost};

/// Stock perftest sends nothing inline on a device that it does not know, so neither side does.
struct Test {
    kind: &'static str,
    verb: &'static str,
    flags: &'static str,
    /// The figure in our JSON, and its column in the stock table.
    field: &'static str,
    column: usize,
}

const fn test(name: [&'static str; 3], field: &'static str, column: usize) -> Test {
    Test { kind: name[0], verb: name[1], flags: name[2], field, column }
}

const TESTS: [Test; 4] = [
    test(["lat", "write", "-I 0 -n 1000"], "t_typical_us", 4),
    test(["lat", "read", "-n 20000"], "t_typical_us", 4),
    test(["bw", "write", "-I 0 -s 65536 -D 2"], "bw_avg_mib_s", 3),
    test(["bw", "write", "-I 0 -s 2 -D 2"], "msg_rate_mpps", 4),
];

impl Test {
    fn program(&self) -> String {
        format!("ib_{}_{}", self.verb, self.kind)
    }

    /// How many times as long the work takes at the figure `ours` as at `theirs`.
    fn slowdown(&self, ours: f64, theirs: f64) -> f64 {
        if self.kind == "lat" { ours / theirs } else { theirs / ours }
    }

    /// Starts `univerbs SERVER` on a new soft0, and passes the line of the client to `measure`.
    fn between_two_guests(
        &self,
        line: impl Fn(&str, u16, bool) -> String,
        measure: impl FnOnce(&str) -> f64,
    ) -> f64 {
        let (service, port) = (Service::start("-d soft0"), free_port());
        let proxy = format!("--proxy {}", service.socket);
        let _server = spawn(&mut command(&line(&proxy, port, true)));
        eventually("the server listens", || has_tcp_listener(port));
        measure(&line(&proxy, port, false))
    }

    fn stock_on_soft0(&self, guest: Guest) -> f64 {
        let line = |proxy: &str, port, serves| {
            let (grant, host) = if serves { ("listen", "") } else { ("connect", "127.0.0.1") };
            let run = format!("run {} {proxy} --{grant} 127.0.0.1:{port}", guest.flags());
            format!("{run} -- {} -F {} -p {port} {host}", self.program(), self.flags)
        };
        self.between_two_guests(line, |client| last_row_of(&mut command(client))[self.column])
    }

    fn ours_on_soft0(&self, guest: Guest) -> f64 {
        let line = |proxy: &str, port, serves| {
            let role = if serves { &format!("--server {}", guest.flags()) } else { "127.0.0.1" };
            format!("{} {} {proxy} {} -p {port} {role}", self.kind, self.verb, self.flags)
        };
        self.between_two_guests(line, |line| Row::of_command(guest, command(line)).get(self.field))
    }
}

pub fn beside_our_benchmarks(sheet: &mut Sheet) {
    for guest in sheet.guests.clone() {
        for test in TESTS {
            let name = format!("{guest}: `{} {}`", test.program(), test.flags);
            let field = test.field;
            let stock = sheet.measure(&format!("{name}, `{field}`"), || test.stock_on_soft0(guest));
            let ours = sheet.measure(&format!("{name}, ours"), || test.ours_on_soft0(guest));
            let most = guest.pick(AtMost(1.15), AtMost(1.25));
            sheet.ratio(&format!("{name}: its time / ours"), test.slowdown(stock, ours), most);
        }
    }

    let hello = sheet.figure("`hello`, start to exit, ms", milliseconds("@hello"));
    let devinfo = sheet.figure("`ibv_devinfo`, start to exit, ms", milliseconds("ibv_devinfo"));
    sheet.ratio("QEMU: `ibv_devinfo` / `hello`", devinfo / hello, AtMost(3.0));
}

fn milliseconds(program: &str) -> f64 {
    let mut command = command(&format!("run -d soft0 --accel tcg {program}"));
    let began = Instant::now();
    assert!(command.stdout(Stdio::null()).status().unwrap().success());
    began.elapsed().as_secs_f64() * 1e3
}

pub fn beside_rxe(sheet: &mut Sheet) {
    for test in TESTS {
        let (program, Test { flags, field, .. }) = (test.program(), &test);
        let name = format!("`{program} {flags}`");
        let on_rxe = against_server(&program, &format!("-d rxe0 -F -u 18 {flags}"), |flags| {
            last_row(&program, &format!("{flags} 192.0.2.1"))[test.column]
        });
        let on_soft0 = test.stock_on_soft0(Guest::Process);
        sheet.figure(&format!("{name} on rxe, `{field}`"), on_rxe);
        sheet.figure(&format!("{name} on soft0, `{field}`"), on_soft0);
        let ratio = test.slowdown(on_soft0, on_rxe);
        sheet.ratio(&format!("{name}: time on soft0 / on rxe"), ratio, Target::None);
    }
}
