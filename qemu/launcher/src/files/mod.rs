//! The file server: a thread for each guest, which serves the files, standard streams and sockets
//! that the command line grants. It does not trust the guest, and the proxy knows nothing of it.
//!
//! `grants` builds a `view`, the tree that the guest sees. `server` takes the guest's calls from its
//! `memory`, and `session` carries them out, with `paths` for those that name a path.

#[cfg(test)]
mod fuzz;
mod grants;
mod handle;
mod job;
mod made_up;
mod memory;
mod network;
mod paths;
mod server;
mod session;
mod view;

pub use self::grants::{Flags, Grants};
pub use self::server::Server;

/// What a call gives the guest. Its errors are the guest's to handle.
type Result<T> = rustix::io::Result<T>;

/// cap-std reports a path that leads out of its directory with an error that has no number.
fn errno(error: std::io::Error) -> rustix::io::Errno {
    rustix::io::Errno::from_io_error(&error).unwrap_or(rustix::io::Errno::ACCESS)
}
