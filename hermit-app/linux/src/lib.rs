//! Runs one unmodified Linux program on `hermit-app`, and serves its system calls.
//!
//! The program runs in user mode, each of its threads on one of the runtime's. This layer never
//! touches the program's addresses. It reaches their pages through the runtime's view of RAM, so a
//! bad pointer is an error and never a fault.
//!
//! The mailbox belongs to the program's libibverbs, so this layer makes no hypercall after the boot.

#![no_std]

extern crate alloc;

mod calls;
mod errno;
mod events;
mod exit;
mod files;
mod futex;
mod loader;
mod memory;
mod program;
mod run;
mod signals;
mod sockets;
mod system;
mod thread;
mod time;
mod timers;
mod trace;
mod user;
mod wait;

use alloc::format;
use alloc::vec::Vec;

use hermit_app::eprintln;

/// The exit status when the program cannot be loaded, as for any other mistake on the command line.
const REFUSED: u8 = 2;

/// Loads the program and runs it. The guest's arguments are its path, and then its own `argv`.
pub fn main() -> u8 {
    let mut arguments = hermit_app::args();
    let path = arguments.next().unwrap_or_default();
    program::set_path(path);
    files::open_standard_streams();
    time::set_real_time(system::host_time());
    let variables = hermit_app::env::vars().map(|(name, value)| format!("{name}={value}"));

    match loader::load(path, &arguments.collect::<Vec<_>>(), &variables.collect::<Vec<_>>()) {
        Ok(context) => {
            events::start();
            run::main_thread(context)
        }
        Err(error) => {
            eprintln!("error: cannot run {path}: {error}");
            REFUSED
        }
    }
}
