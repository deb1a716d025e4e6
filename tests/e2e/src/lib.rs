//! Runs the `univerbs` command as a user does, with a time limit.
//!
//! The release binary and each image are built when a test first asks for them, so
//! `cargo test -p harness NAME` needs no preparation. A test that is marked
//! `#[ignore = "needs rxe"]` or `#[ignore = "needs kvm"]` runs in the lab, by `tests/run lab NAME`.

mod awkward;
mod c_programs;
mod command_line;
mod network;
mod process;
mod products;
mod raw_guest;
mod release;
mod service;
mod spy;
mod user;

pub use awkward::Awkward;
pub use c_programs::{c_program, c_program_on_static_library, plain_c_program};
pub use command_line::command;
pub use network::PrivateNetwork;
pub use process::{Finished, Running, eventually, run, spawn};
pub use products::{
    binary, build_everything, example_with_std, hermit_os_image, image, in_lab, workspace,
};
pub use raw_guest::{Failure, RawContext, RawGuest, RawQp, sealed_ram};
pub use release::Release;
pub use service::Service;
pub use spy::{Record, Spy};
pub use user::OrdinaryUser;

/// The values of `--guest`.
pub const GUEST_KINDS: [&str; 2] = ["process", "qemu"];

/// A TCP port of the loopback interface that nothing listens on.
pub fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").expect("loopback is up");
    listener.local_addr().expect("it is bound").port()
}

/// Whether a TCP socket listens on `port`. Connecting to find out would disturb a stock server.
pub fn has_tcp_listener(port: u16) -> bool {
    let read = |table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
    let sockets = ["tcp", "tcp6"].map(read).concat();
    sockets
        .lines()
        .any(|socket| socket.contains(&format!(":{port:04X} ")) && socket.contains(" 0A "))
}

/// A value for `PATH` that has `directory` first.
pub fn path_with(directory: &std::path::Path) -> String {
    format!("{}:{}", directory.display(), std::env::var("PATH").expect("PATH is set"))
}
