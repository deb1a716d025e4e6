//! Backtraces, and the real gdb.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use harness::*;
use rustix::process::Signal;

/// The file and the line of the only place in a test guest's `file` that has `words`.
fn place_of(file: &str, words: &str) -> String {
    let source = fs::read_to_string(workspace().join("tests/guests/src/bin").join(file)).unwrap();
    format!("{file}:{}\n", source.lines().position(|line| line.contains(words)).unwrap() + 1)
}

#[test]
fn a_panic_and_a_fault_have_a_backtrace_with_files_and_lines() {
    let caller = place_of("runtime-probe/main.rs", "failures::cause(");
    for guest in GUEST_KINDS {
        for (failure, words) in [
            ("panic", "the answer is"),
            ("write-null", "mov byte ptr"),
            ("overflow-stack", "recurse(depth + 1)"),
        ] {
            let failed = univerbs!("run @runtime-probe --guest {guest} -- {failure}");
            let failed = failed.fails(1, "backtrace:\n");
            let (_, backtrace) = failed.stderr.split_once("backtrace:").unwrap();
            let place = place_of("runtime-probe/failures.rs", words);
            let (_, callers) = backtrace.split_once(&place).unwrap_or_else(|| panic!("{failed}"));
            let last = if failure == "overflow-stack" { "and more" } else { &caller };
            assert!(callers.contains(last) && !backtrace.contains("panic"), "{failed}");
        }
    }
}

/// In `mode`, the main thread sleeps, and `threads` others hang in `function`.
fn check_forced_guests(flags: &[&str], mode: &str, threads: usize, function: &str) {
    let mut guests: Vec<_> =
        flags.iter().map(|it| start!("run @debug-probe {it} -- {mode}")).collect();
    for guest in &mut guests {
        guest.wait_for("ready");
        guest.signal(Signal::INT);
    }
    for forced in guests.into_iter().map(Running::finish) {
        let count = |words| forced.stderr.matches(words).count();
        let counts = ["backtrace:", &format!("::{function}\n"), "::sleep_for_ever\n"].map(count);
        assert_eq!(counts, [threads + 1, threads, 1], "{forced}");
        assert_eq!(forced.status.signal(), Some(2), "{forced}");
    }
}

#[test]
fn a_guest_that_is_forced_shows_where_each_thread_hangs() {
    let flags = ["--guest process", "--cpus 1", "--cpus 4"];
    check_forced_guests(&flags, "threads", 2, "spin_for_ever");
}

#[test]
fn a_guest_that_is_forced_shows_the_threads_that_are_being_switched() {
    check_forced_guests(&["--cpus 1", "--cpus 2"], "yielding-threads", 3, "yield_for_ever");
}

#[test]
#[ignore = "needs kvm"]
fn a_guest_that_is_forced_shows_its_threads_under_kvm() {
    check_forced_guests(&["--accel kvm"], "threads", 2, "spin_for_ever");
    check_forced_guests(&["--accel kvm"], "yielding-threads", 3, "yield_for_ever");
}

/// Starts `line` with `--gdb`, and then the command that it prints, with `commands`.
fn start_debugging(line: &str, commands: &[&str]) -> [Running; 2] {
    let mut guest = start!("run --gdb -d soft0 {line}");
    guest.wait_for("/commands\n");
    let printed = guest.stderr();
    let mut words = printed.rsplit_once(": ").unwrap().1.split_whitespace();
    let mut gdb = Command::new(words.next().unwrap());
    gdb.args(["-batch", "-nx"]).args(words).args(commands.iter().flat_map(|it| ["-ex", it]));
    [spawn(&mut gdb), guest]
}

/// Returns the output of gdb and of the guest.
fn debug(line: &str, commands: &[&str]) -> [Finished; 2] {
    let [gdb, guest] = start_debugging(line, commands);
    let gdb = gdb.finish();
    assert!(gdb.stdout.contains("Breakpoint "), "{gdb}\n{}", guest.stderr());
    [gdb, guest.finish().success()]
}

fn check_gdb(flags: &str) {
    let commands = [
        "break main",
        "continue",
        "break place_for_a_breakpoint",
        "continue",
        "backtrace",
        "shell sleep 4",
        "delete",
        "continue",
    ];
    let [gdb, guest] = debug(&format!("@debug-probe {flags} -- deadline"), &commands);
    let caller = place_of("debug-probe.rs", "    place_for_a_breakpoint();");
    assert!(gdb.stdout.contains("main () at") && gdb.stdout.contains(&caller), "{gdb}");
    let seconds: u32 = guest.stdout.split(' ').next().unwrap().parse().unwrap();
    assert!(seconds < 4, "the guest's clock ran while it was stopped: {guest}");
}

#[test]
fn gdb_stops_an_image_in_main_and_its_clock_stands_still() {
    GUEST_KINDS.iter().for_each(|guest| check_gdb(&format!("--guest {guest}")));
}

/// The lab's emulated processor has no hardware breakpoints for a nested guest, so this interrupts.
#[test]
#[ignore = "needs kvm"]
fn the_clock_stands_still_while_gdb_stops_kvm() {
    let line = "@runtime-probe --accel kvm -- longest-gap";
    let [gdb, mut guest] = start_debugging(line, &["shell sleep 4", "detach"]);
    guest.wait_for("ready");
    gdb.signal(Signal::INT);
    assert!(gdb.finish().success().stdout.contains("SIGINT"));
    guest.signal(Signal::INT);
    let guest = guest.finish().fails(130, "");
    assert!(guest.stdout.lines().last().unwrap().parse::<u32>().unwrap() < 4, "{guest}");
}

#[test]
fn gdb_stops_a_linux_program_in_main() {
    for guest in GUEST_KINDS {
        let line = format!("--guest {guest} {}", c_program("job"));
        let [gdb, guest] = debug(&line, &["break main", "continue", "delete", "continue"]);
        assert!(gdb.stdout.contains("main (") && guest.stdout.contains("alone"), "{gdb}");
    }
}
