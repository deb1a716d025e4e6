//! The files, streams and variables that a guest is granted, and nothing more.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use harness::*;
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;

use crate::system_calls::probe;

/// A directory with these files, each of which holds its own name.
fn tree(files: &[&str]) -> TempDir {
    let root = TempDir::new().unwrap();
    for name in files {
        fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
        fs::write(root.path().join(name), name).unwrap();
    }
    root
}

fn run_in(directory: &TempDir, line: &str) -> Command {
    let mut command = command(&format!("run -d soft0 {line}"));
    command.current_dir(directory);
    command
}

fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn a_rust_program_counts_a_data_set_on_two_processors() {
    let root = tree(&["results/counts"]);
    fs::create_dir(root.path().join("data")).unwrap();
    let mut counts = [0; 256];
    for seed in 0..7 {
        let bytes = random_bytes(seed, 300_000 + seed as usize);
        bytes.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
        fs::write(root.path().join(format!("data/{seed}")), bytes).unwrap();
    }
    let program = example_with_std("histogram");
    let line = format!("--cpus 2 --dir data --dir-rw results {program} -- data results/counts");
    let finished = run(&mut run_in(&root, &line)).success();
    assert_eq!(finished.stdout, "2 threads have counted 7 files\n");
    let lines = counts.iter().enumerate().map(|(byte, count)| format!("{byte} {count}\n"));
    let results = fs::read_to_string(root.path().join("results/counts")).unwrap();
    assert_eq!(results, lines.collect::<String>());
}

#[test]
fn nothing_outside_a_grant_is_read_or_written() {
    let guarded = ["secret", "ro/file", "rw/outer/ro/file"];
    let root = tree(&[&guarded[..], &["rw/file"]].concat());
    let at = |name: &str| root.path().join(name);
    symlink("../secret", at("ro/relative")).unwrap();
    symlink(at("secret"), at("rw/absolute")).unwrap();
    mkfifoat(CWD, at("rw/fifo"), Mode::RWXU).unwrap();
    let state = |name| {
        let status = fs::metadata(at(name)).unwrap();
        (status.ctime(), status.ctime_nsec(), status.mode(), fs::read(at(name)).ok())
    };
    let states =
        || [&guarded[..], &["ro", "rw/outer/ro", "."]].concat().into_iter().map(state).collect();
    let before: Vec<_> = states();

    let line = format!("--dir ro --dir-rw rw --dir rw/outer/ro {} -- escape", probe());
    let finished = run(&mut run_in(&root, &line)).success();
    let outcomes = finished.stdout.lines().filter_map(|line| line.rsplit(' ').next());
    let expected = [
        "ENOENT ENOENT ENOENT ENOENT ENOENT ENOENT ENOENT ENOENT EROFS EROFS EROFS EACCES",
        "ok ENOENT ok EROFS ok",
        "EROFS EROFS EROFS EROFS EROFS EXDEV EROFS EROFS EROFS EBUSY",
        "ok ENOTDIR ok ENOTDIR ok",
    ];
    assert_eq!(states(), before, "{finished}");
    assert_eq!(outcomes.collect::<Vec<_>>().join(" "), expected.join(" "), "{finished}");
    assert_eq!(state("rw/file").2, 0o100_755, "no file becomes set-user-ID");
}

#[test]
fn a_program_sees_only_a_few_files_of_the_system() {
    let root = tree(&["secret"]);
    let line = "find -- . /etc /proc /sys -path /etc/alternatives -prune -o ! -type d -print";
    let listing = run(&mut run_in(&root, line)).success().stdout;
    let expected = "/etc/hosts /etc/ld.so.cache /etc/nsswitch.conf /proc/cpuinfo /proc/meminfo \
        /proc/self/exe /proc/self/maps /proc/stat /proc/sys/kernel/random/boot_id \
        /sys/devices/system/cpu/online /sys/devices/system/cpu/possible";
    assert_eq!(listing.lines().collect::<Vec<_>>().join(" "), expected);

    let line =
        "--cpus 3 cat -- /sys/devices/system/cpu/online /proc/cpuinfo /proc/stat /proc/meminfo";
    let text = run(&mut run_in(&root, line)).success().stdout;
    let counts = ["0-2\n", "cpu MHz", "\ncpu2 ", "MemTotal"].map(|word| text.matches(word).count());
    assert_eq!(counts, [1, 3, 1, 1], "{text}");
    run(&mut run_in(&root, "--dir missing true")).fails(2, "--dir missing: No such file");
    run(&mut run_in(&root, "--dir-rw secret true")).fails(2, "--dir-rw secret: Not a directory");
}

#[test]
fn a_program_gets_the_variables_that_are_given() {
    let line = "run -d soft0 --env A=1 --env B==x --env A=2 env";
    assert_eq!(univerbs!("{line}").success().stdout, "B==x\nA=2\n");
    let process = univerbs!("{line} --guest process").success().stdout;
    assert!(process.lines().any(|line| line == "A=2"), "{process}");
    univerbs!("run --env A env").fails(2, "NAME=VALUE");
}

#[test]
fn the_standard_streams_carry_any_bytes_through_pipes() {
    let bytes = random_bytes(1, 1 << 20);
    let mut cat = command("run -d soft0 cat");
    let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (cat.stdin.take().unwrap(), cat.stdout.take().unwrap());
    let mut copy = vec![0; bytes.len()];
    std::thread::scope(|scope| {
        scope.spawn(|| input.write_all(&bytes).unwrap());
        output.read_exact(&mut copy).unwrap();
    });
    assert!(copy == bytes);

    // A reader that has left ends the program with SIGPIPE.
    drop(output);
    input.write_all(b"more").unwrap();
    assert_eq!(cat.wait().unwrap().code(), Some(141));
}

#[test]
fn a_mapped_file_is_written_by_the_end_of_the_program() {
    let root = tree(&["file"]);
    run(&mut run_in(&root, &format!("--dir-rw . {} -- mapped", probe()))).success();
    assert_eq!(fs::read(root.path().join("file")).unwrap(), b"new\0");
}

#[test]
fn a_full_disk_gives_the_program_its_error() {
    let root = TempDir::new().unwrap();
    let mut shell = Command::new("unshare");
    let script = r#"mount -t tmpfs -o size=64k none "$1"; cd "$1"; shift; exec "$@""#;
    shell.args(["--map-root-user", "--mount", "sh", "-ec", script, "sh"]).arg(root.path());
    let copy = command("run -d soft0 --dir-rw . dd -- if=/dev/zero of=file bs=48k count=2");
    let finished = run(shell.arg(binary()).args(copy.get_args()));
    finished.fails(1, "No space left on device").fails(1, "65536 bytes");

    let full = File::options().write(true).open("/dev/full").unwrap();
    let output = command("run -d soft0 echo").stdout(full).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("echo: write error: No space left"));
}

#[test]
fn an_image_gets_files_input_and_variables() {
    for guest in GUEST_KINDS {
        let (root, data) = (tree(&["secret", "in/data", "out/copy"]), random_bytes(2, 200_000));
        let at = |name: &str| root.path().join(name);
        fs::write(at("in/data"), &data).unwrap();
        symlink("../secret", at("in/link-to-secret")).unwrap();

        let line = format!("--guest {guest} --cpus 2 --dir in --dir-rw out --env A=1 @file-probe");
        let (input, mut feed) = io::pipe().unwrap();
        let printed = |path: &Path| fs::read_to_string(path).unwrap();
        let mut probe = run_in(&root, &line);
        let mut probe =
            probe.stdin(input).stdout(File::create(at("log")).unwrap()).spawn().unwrap();
        eventually("it waits for input", || {
            printed(&at("log")).contains("waiting") || probe.try_wait().unwrap().is_some()
        });
        feed.write_all(b"typed").unwrap();
        drop(feed);
        eventually("it ends", || probe.try_wait().unwrap().is_some());
        assert!(probe.wait().unwrap().success());

        let expected = r#"[("A", "1")] None
["data", "link-to-secret"]
secret: no such file or directory, or no --dir grants it
in/link-to-secret: no such file or directory, or no --dir grants it
in/data: not UTF-8
in/data: read-only: grant its directory with --dir-rw
in/data: not open for that
waiting for input
"#;
        assert_eq!(printed(&at("log")), expected);
        assert_eq!(printed(&at("out/input")), "typed");
        assert!(["out/copy", "out/second-copy"].iter().all(|it| fs::read(at(it)).unwrap() == data));
    }
}

#[test]
fn a_guest_overwrites_no_earlier_output_and_leaves_no_set_id_bit() {
    let root = tree(&["rw/tool"]);
    let mut shell = Command::new("sh");
    let script = r#"chmod 4700 rw/tool; echo earlier; "$0" run --dir-rw rw "$1" -- rw/tool"#;
    shell.args(["-ec", script]).arg(binary()).arg(plain_c_program("streams", &[]));
    assert_eq!(run(shell.current_dir(&root)).success().stdout, "earlier\nlater\n");
    assert_eq!(root.path().join("rw/tool").metadata().unwrap().mode() & 0o7777, 0o700);
}

#[test]
fn input_after_another_threads_short_read_is_a_new_edge() {
    let root = tree(&[]);
    let mut shell = Command::new("sh");
    let script = r#"mkfifo back
        for _ in 1 2 3; do echo line; read -r _; sleep 0.2; done <back | "$0" run "$1" -- edges >back"#;
    shell.args(["-ec", script]).arg(binary()).arg(plain_c_program("streams", &[]));
    run(shell.current_dir(&root)).success();
}
