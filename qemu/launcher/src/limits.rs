//! Naming the resource limit behind a failure.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use signal_hook::consts::SIGXFSZ;

/// Makes a write past `ulimit -f` fail, where it would kill the process.
pub fn survive_the_file_size_limit() {
    let _ = signal_hook::flag::register(SIGXFSZ, Arc::default());
}

/// What to add to `message` if it tells of a limit. The cause may have come from QEMU, the dynamic
/// loader or the proxy, so only its text is left of it.
pub fn advice(message: &str) -> Option<String> {
    let limit_behind = |errno: Errno, resource| {
        let cause = io::Error::from(errno).to_string();
        message.contains(cause.split(" (").next()?).then(|| getrlimit(resource).current)?
    };
    let files = limit_behind(Errno::MFILE, Resource::Nofile)
        .map(|limit| format!("; raise `ulimit -n`, which is {limit}"));
    files.or_else(|| {
        let limit = limit_behind(Errno::FBIG, Resource::Fsize)?;
        Some(format!(
            "; raise `ulimit -f`, which allows {limit} bytes and counts a guest's RAM as a file"
        ))
    })
}

/// A job's proxy holds several descriptors for each guest, and the usual soft limit is only 1,024.
pub fn allow_all_descriptors() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, raised);
}
