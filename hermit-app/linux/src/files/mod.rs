//! Descriptors, and the things that they lead to.
//!
//! As on Linux, a *descriptor* is a number in the program's table. It names a *description*, which
//! `dup` shares and which holds the flags. That leads to an *object*: a file of the host, a pipe, a
//! socket and so on.

mod counters;
mod description;
mod epoll;
mod generated;
mod host;
mod object;
mod pipe;
mod table;

use alloc::sync::Arc;

use hermit_app_abi::files::STANDARD_INPUT;
use linux_raw_sys::general::{O_RDONLY, O_WRONLY};

pub use self::counters::{EventFd, TimerFd};
pub use self::description::Description;
pub use self::epoll::{Epoll, Event};
pub use self::host::{Handle, HostFile};
pub use self::object::{Object, Ready, Transfer, anonymous_status};
pub use self::pipe::{PIPE_BYTES, PipeEnd};
pub use self::table::{TABLE, add, add_pair, get};
use crate::errno::Result;

/// Makes the launcher's three streams the first three descriptors.
pub fn open_standard_streams() {
    for (handle, access) in (STANDARD_INPUT..).zip([O_RDONLY, O_WRONLY, O_WRONLY]) {
        add(HostFile::standard_stream(handle), access).expect("the table is empty");
    }
}

/// `openat`, where `directory` is a handle of the file server.
pub fn open(directory: u32, path: &[u8], flags: u32, mode: u32) -> Result<Arc<Description>> {
    const STREAMS: [&[u8]; 3] = [b"/dev/stdin", b"/dev/stdout", b"/dev/stderr"];

    if let Some(fd) = STREAMS.iter().position(|&name| name == path) {
        return get(fd);
    }
    let file = HostFile::open(directory, path, flags, mode)?;
    Ok(match generated::in_place_of(&file)? {
        Some(generated) => Description::new(generated, flags),
        None => Description::new(file, flags),
    })
}
