//! Random calls, as a guest that keeps to no rule could make them.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};

use fastrand::Rng;
use hermit_app_abi::files::{Operation, Request, SETUP, Span, WORKING_DIRECTORY};
use rustix::fs::{AtFlags, OFlags};

use super::grants::Grants;
use super::memory::Memory;
use super::session::Session;
use crate::memfd;

const SECRET: &[u8] = b"not granted";
const NAMES: [&str; 12] =
    ["rw", "rw", "ro", "a", "a", "b", "file", "secret", "link", "..", ".", ""];
const OUTPUT: Span = Span { offset: 4096, bytes: 512 };

fn path(random: &mut Rng) -> String {
    let names = (0..random.usize(1..4)).map(|_| NAMES[random.usize(..NAMES.len())]);
    names.collect::<Vec<_>>().join("/").trim_start_matches('/').into()
}

fn argument(random: &mut Rng) -> u64 {
    let open = [OFlags::RDWR | OFlags::CREATE, OFlags::TRUNC, OFlags::PATH | OFlags::NOFOLLOW];
    let at = [
        AtFlags::EMPTY_PATH,
        AtFlags::SYMLINK_NOFOLLOW,
        AtFlags::SYMLINK_FOLLOW,
        AtFlags::REMOVEDIR,
    ];
    match random.u8(..8) {
        0..3 => 0,
        3 => random.u64(..12),
        4 => u64::MAX - random.u64(..2),
        5 => random.choice(open).unwrap().bits().into(),
        _ => random.choice(at).unwrap().bits().into(),
    }
}

/// `latest` is the handle that was opened last.
fn request(random: &mut Rng, ram: &fs::File, latest: u32) -> Request {
    use Operation::*;

    let often = [Open, Open, Close, Rename, SymbolicLink, MakeDirectory, Remove, ChangeDirectory];
    let operation = match random.u32(..80) {
        // Nothing here may reach a socket.
        number if number == Bind as u32 || number == Connect as u32 => 0,
        number @ ..40 => number,
        _ => random.choice(often).unwrap() as u32,
    };
    let mut arguments = [(); 3].map(|()| argument(random));
    if operation == Open as u32 && random.bool() {
        arguments[0] = (OFlags::RDWR | OFlags::CREATE).bits().into();
    }
    // A mode without the owner's permissions would shut the test out of its own directory.
    if [SetMode, Open].iter().any(|&it| it as u32 == operation) {
        arguments[1] |= 0o700;
    } else if operation == MakeDirectory as u32 {
        arguments[0] |= 0o700;
    }
    let has_two = [Rename, Link, SymbolicLink].iter().any(|&it| it as u32 == operation);
    let input = if has_two { path(random) + "\0" + &path(random) } else { path(random) };
    ram.write_all_at(input.as_bytes(), 0).unwrap();
    let (input, wild) = (Span { offset: 0, bytes: input.len() as u64 }, random.u64(..));
    Request {
        operation,
        handle: [WORKING_DIRECTORY, WORKING_DIRECTORY, latest, random.u32(..12)][random.usize(..4)],
        arguments,
        input: if random.u8(..50) == 0 { Span { bytes: wild, ..input } } else { input },
        output: if random.u8(..50) == 0 { Span { offset: wild, ..OUTPUT } } else { OUTPUT },
    }
}

#[test]
fn random_calls_change_and_show_nothing_that_is_not_granted() {
    let ram = memfd::create("ram").unwrap();
    ram.set_len(SETUP).unwrap();
    let (memory, mut succeeded) = (Memory::new(&ram).unwrap(), BTreeSet::new());
    for seed in 0..40 {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        ["ro", "rw/a/ro"].map(at).iter().try_for_each(fs::create_dir_all).unwrap();
        for name in ["ro/file", "rw/file", "rw/a/ro/file"] {
            fs::write(at(name), "granted").unwrap();
        }
        fs::write(at("secret"), SECRET).unwrap();
        symlink(at("secret"), at("rw/link")).unwrap();
        let states = || {
            ["", "secret", "ro", "ro/file", "rw/a/ro", "rw/a/ro/file"].map(|name| {
                let it = fs::metadata(at(name)).unwrap();
                (name, it.ino(), it.mode(), it.len(), it.nlink(), it.ctime(), it.ctime_nsec())
            })
        };
        let before = states();

        let mut grants = Grants::default();
        for (name, is_writable) in [("ro", false), ("rw", true), ("rw/a/ro", false)] {
            grants.view.grant(&at(name), is_writable).unwrap();
        }
        grants.view.start_in(at("rw").canonicalize().unwrap());
        let (mut session, mut random) = (Session::new(grants).unwrap(), Rng::with_seed(seed));
        for handle in 0..WORKING_DIRECTORY {
            let close = Request {
                operation: Operation::Close as u32,
                handle,
                ..zerocopy::FromZeros::new_zeroed()
            };
            session.serve(close, &memory).expect("the test's own streams are closed to the calls");
        }
        let mut latest = 0;
        for _ in 0..2000 {
            let (request, mut output) =
                (request(&mut random, &ram, latest), [0; OUTPUT.bytes as usize]);
            if let Ok(result) = session.serve(request, &memory) {
                succeeded.insert(request.operation);
                if request.operation == Operation::Open as u32 {
                    latest = result as u32;
                }
            }
            ram.read_exact_at(&mut output, OUTPUT.offset).unwrap();
            assert!(!output.starts_with(SECRET), "seed {seed}: {request:?}");
        }
        assert_eq!(states(), before, "seed {seed}");
    }
    // A query needs the number of an `ioctl`, which is not among the arguments that are drawn.
    let missed: Vec<_> =
        (1..=Operation::Poll as u32).filter(|it| !succeeded.contains(it)).collect();
    assert_eq!(missed, [Operation::Query as u32], "these calls never succeeded");
}
