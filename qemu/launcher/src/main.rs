//! The `univerbs` command. `boot` runs images and `program` runs Linux programs. `host` gives them a
//! proxy, and each subcommand has a module of its own.

mod bench;
mod boot;
mod devices;
mod doctor;
mod files;
mod gdb;
mod grants;
mod host;
mod job;
mod limits;
mod manual;
mod memfd;
mod new;
mod options;
mod pin;
mod preload;
mod private_directory;
mod program;
mod resolve;
mod run;
mod service;
mod signals;
mod sockets;
mod status;
mod stderr;
mod trace;
mod usage;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use perftest::Kind;
use perftest_cli::{BANDWIDTH_EXAMPLES, LATENCY_EXAMPLES, hide_for, plot};

use self::usage::Usage;

/// RDMA verbs for unikernels: boots guests under QEMU and serves their verbs
#[derive(Parser)]
#[command(name = "univerbs", version, after_help = format!("{EXAMPLES}\n\n{EXIT_STATUS}"))]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  univerbs lat write -a          latency of every size, with both ends in one guest
  univerbs bw send --guests 2    bandwidth between two guests
  univerbs doctor                check this machine";

const EXIT_STATUS: &str = "\
Exit status:
  0        done
  1        the run failed: a guest's panic or fault, a wrong result, or trouble on the host
  2        bad usage, or a program that cannot be run
  130      interrupted by Ctrl-C or SIGTERM; if the guest does not stop, univerbs dies of that signal
  128 + N  a Linux program was killed by signal N
  other    `run` passes on the guest's own status, and for a job the first that is not 0";

#[derive(Subcommand)]
enum Command {
    /// Measure latency, as ib_send_lat, ib_write_lat, ib_read_lat and ib_atomic_lat do
    #[command(after_help = LATENCY_EXAMPLES, mut_args = hide_for(Kind::Latency))]
    Lat(Box<bench::Flags>),
    /// Measure bandwidth, as ib_send_bw, ib_write_bw, ib_read_bw and ib_atomic_bw do
    #[command(after_help = BANDWIDTH_EXAMPLES, mut_args = hide_for(Kind::Bandwidth))]
    Bw(Box<bench::Flags>),
    /// Boot an image built on hermit-app or Hermit OS, or a Linux program
    #[command(after_help = EXIT_STATUS)]
    Run(Box<run::Flags>),
    /// Make a Rust package that builds an image, and has a test
    New(new::Flags),
    /// List the RDMA devices, with their ports and GIDs
    Devices(devices::Flags),
    /// Check that this machine can run guests, and say how to mend what is wrong
    Doctor(doctor::Flags),
    /// Serve one device to many guests, or ask such a service what it is doing
    Proxy(service::Flags),
    /// Look a path up in OpenSM's path record dump, as a guest would
    Resolve(resolve::Flags),
    /// Draw saved results as a chart, in SVG or PNG
    Plot(plot::Flags),
    /// Write the man pages and shell completions to a directory
    #[command(hide = true)]
    Manual(manual::Flags),
}

fn main() -> ExitCode {
    #[allow(unsafe_code)]
    // SAFETY: no thread has been started yet.
    unsafe {
        univerbs_host_hca::prepare_environment()
    };
    limits::survive_the_file_size_limit();
    let outcome = match Cli::parse().command {
        Command::Lat(flags) => bench::main(Kind::Latency, &flags),
        Command::Bw(flags) => bench::main(Kind::Bandwidth, &flags),
        Command::Run(flags) => run::main(*flags),
        Command::New(flags) => new::main(&flags).map(|()| 0),
        Command::Devices(flags) => devices::main(&flags).map(|()| 0),
        Command::Doctor(flags) => doctor::main(&flags),
        Command::Proxy(flags) => service::main(&flags).map(|()| 0),
        Command::Resolve(flags) => resolve::main(&flags).map(|()| 0),
        Command::Plot(flags) => plot::main(&flags).map(|()| 0),
        Command::Manual(flags) => manual::main(&flags, Cli::command()).map(|()| 0),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        let cut_off = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        if !cut_off || error.chain().count() > 1 {
            let message = format!("{error:#}");
            stderr::report!("error: {message}{}", limits::advice(&message).unwrap_or_default());
        }
        if error.is::<Usage>() || error.is::<perftest_cli::Usage>() { 2 } else { 1 }
    }))
}
