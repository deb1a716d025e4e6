//! The directory in which a program finds its libraries, and the socket by which it attaches.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::{env, io};

use hermit_app_abi::process::{DIRECTORY_VARIABLE, SOCKET};

use crate::private_directory::{PrivateDirectory, path_of};
use crate::{memfd, sockets};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library.so"));
/// ld.so loads one file once, whatever its names. The vendors' libraries are among these because
/// the stock ones need the private parts of the stock libibverbs.
const NAMES: [&str; 4] = ["libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1", "libefa.so.1"];

/// It holds only links and a socket, and is removed when dropped.
pub struct Directory {
    /// A short path to it, which has none of the characters that ld.so takes for separators.
    path: String,
    listener: OwnedFd,
    /// In memory, so that it can be executed however the temporary directory is mounted.
    _library: File,
    _directory: PrivateDirectory,
}

/// The one file that stands in for libibverbs and its relatives.
pub fn library() -> io::Result<File> {
    let mut file = memfd::create("libibverbs")?;
    file.write_all(LIBRARY)?;
    Ok(file)
}

impl Directory {
    pub fn new() -> anyhow::Result<Self> {
        let (directory, library) = (PrivateDirectory::new()?, library()?);
        let path = directory.short_path(".");
        NAMES.iter().try_for_each(|name| symlink(path_of(&library), format!("{path}/{name}")))?;
        let listener = sockets::listen_for_packets(&directory.short_path(SOCKET))?;
        Ok(Self { path, listener, _library: library, _directory: directory })
    }

    pub fn listener(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// The variables that lead a program here. The preloading also wins over a program's `RPATH`.
    /// They keep what the user has `given`, or else what the launcher has inherited.
    pub fn environment(&self, given: &[(String, String)]) -> [(&str, OsString); 3] {
        let inherited = |name| {
            let given =
                given.iter().find(|(other, _)| other == name).map(|(_, value)| value.into());
            given.or_else(|| env::var_os(name)).filter(|value| !value.is_empty())
        };
        let joined = |parts: [Option<OsString>; 2]| {
            parts.into_iter().flatten().collect::<Vec<_>>().join(":".as_ref())
        };
        let (path, library) = (&self.path, format!("{}/{}", self.path, NAMES[0]));
        [
            (DIRECTORY_VARIABLE, path.into()),
            ("LD_LIBRARY_PATH", joined([Some(path.into()), inherited("LD_LIBRARY_PATH")])),
            // A sanitizer's runtime insists on being the first.
            ("LD_PRELOAD", joined([inherited("LD_PRELOAD"), Some(library.into())])),
        ]
    }
}
