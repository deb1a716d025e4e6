//! Runs the `univerbs` command as a user does, with a time limit.
//!
//! The release binary and each image are built when a test first asks for them, so
//! `cargo test -p harness NAME` needs no preparation. A test that needs rxe has `rxe` in its name
//! and is marked `#[ignore = "needs rxe"]`; `tests/run rxe NAME` runs it in the lab.

mod process;
mod products;
mod user;

use std::process::Command;

pub use process::{Finished, Running, eventually, run, spawn};
pub use products::{binary, build_everything, image, workspace};
pub use user::OrdinaryUser;

/// The values of `--guest`.
pub const GUEST_KINDS: [&str; 2] = ["process", "qemu"];

/// `univerbs ARGUMENTS`, for [`run`] or [`spawn`].
pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments);
    command
}

/// `univerbs run IMAGE OPTIONS -- GUEST_ARGUMENTS`, for [`run`] or [`spawn`].
pub fn image_command(name: &str, options: &[&str], guest_arguments: &[&str]) -> Command {
    command(&[&["run", &image(name)], options, &["--"], guest_arguments].concat())
}

/// Runs `univerbs ARGUMENTS` to its end.
pub fn univerbs(arguments: &[&str]) -> Finished {
    run(&mut command(arguments))
}

/// Runs the image that is the binary `name` of an image package to its end.
pub fn run_image(name: &str, options: &[&str], guest_arguments: &[&str]) -> Finished {
    run(&mut image_command(name, options, guest_arguments))
}
