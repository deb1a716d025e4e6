//! One suite of verbs tests, for every device and every kind of guest. A failure is a panic.
//!
//! The guest needs `--cm-listen` and `--cm-connect` for its own address: on RoCE that of its GID,
//! and otherwise 127.0.0.1. It also needs `--cm-listen ::` and `--cm-connect 239.1.2.3`.
//!
//! Each test expects what the InfiniBand specification says. `quirks` lists where devices differ.
#![no_std]

extern crate alloc;

/// Declares a module's tests, each of which gets a new [`rig::Rig`].
macro_rules! tests {
    ($($(#[$meta:meta])* fn $name:ident($rig:ident) $body:block)*) => {
        $($(#[$meta])* fn $name($rig: &crate::rig::Rig) -> kernel_verbs::Result<()> {
            $body
            Ok(())
        })*
        pub(crate) const TESTS: &[crate::Test] = &[$((stringify!($name), $name)),*];
    };
}

mod cm_datagrams;
mod cm_identifiers;
mod completions;
mod connections;
mod datagrams;
pub mod differential;
mod errors;
mod futures;
mod lifetimes;
pub mod misuse;
mod posting;
mod quirks;
mod rig;
mod shared_queues;
mod states;
mod transfers;
mod windows;

use core::fmt::Arguments;

type Test = (&'static str, fn(&rig::Rig) -> kernel_verbs::Result<()>);

const MODULES: &[&[Test]] = &[
    transfers::TESTS,
    datagrams::TESTS,
    errors::TESTS,
    states::TESTS,
    posting::TESTS,
    completions::TESTS,
    futures::TESTS,
    shared_queues::TESTS,
    windows::TESTS,
    lifetimes::TESTS,
    connections::TESTS,
    cm_identifiers::TESTS,
    cm_datagrams::TESTS,
];

/// What the suite needs from the kernel that it runs on.
#[derive(Clone, Copy)]
pub struct Runtime {
    /// Prints a line.
    pub print: fn(Arguments<'_>),
    /// How many allocations there have been.
    pub allocations: fn() -> u64,
    /// Memory of this length whose pages are not physically contiguous.
    pub scattered: fn(usize) -> &'static mut [u8],
}

/// Runs the tests whose names contain `filter` on port 1, or with `--list` names them all.
pub fn run(runtime: Runtime, filter: &str) {
    let tests = MODULES.iter().copied().flatten();
    if filter == "--list" {
        return tests.for_each(|(name, _)| (runtime.print)(format_args!("{name}")));
    }
    let mut tests = tests.filter(|(name, _)| name.contains(filter)).peekable();
    assert!(tests.peek().is_some(), "no test matches {filter:?}");
    run_each(runtime, tests);
}

/// Runs `count` tests on `port`, from number `first` on.
pub fn run_on_port(runtime: Runtime, port: u8, first: usize, count: usize) {
    rig::PORT.store(port, core::sync::atomic::Ordering::Relaxed);
    run_each(runtime, MODULES.iter().copied().flatten().skip(first).take(count));
}

fn run_each(runtime: Runtime, tests: impl Iterator<Item = &'static Test>) {
    let mut count = 0;
    for (name, test) in tests {
        (runtime.print)(format_args!("{name}"));
        rig::Rig::new(runtime)
            .and_then(|rig| test(&rig))
            .unwrap_or_else(|error| panic!("{name}: {error}"));
        count += 1;
    }
    (runtime.print)(format_args!("{count} tests passed"));
}
