//! Lets an ordinary Linux program use [`kernel_verbs`]. Call [`attach`] first, and start the program
//! with `univerbs run`. It then boots as a unikernel, or with `--guest process` runs as a process.
//!
//! ```no_run
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     kernel_verbs_linux::attach()?;
//!     println!("{}", kernel_verbs::Context::open()?.device().name());
//!     Ok(())
//! }
//! ```
//!
//! `docs/linux-programs.md` says how to set up `cargo run` and `cargo test`, and what registering
//! memory does to a process.

mod platform;
mod process;
mod unikernel;

use std::io;

/// Makes this process a guest of the proxy, unless it is one already. Any thread may call it.
///
/// The child of a `fork` is no guest until it calls this too. The objects that it has inherited stay
/// its parent's: to the child their device is lost.
pub fn attach() -> io::Result<()> {
    unikernel::attach().unwrap_or_else(|| {
        process::attach_once(|| kernel_verbs::attach(&platform::Linux).map_err(io::Error::other))
    })
}
