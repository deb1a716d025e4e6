//! A temporary directory for the sockets and links that a command shares with other processes.

use std::fs::{File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

/// Only this user may enter it. It is removed when dropped.
pub struct PrivateDirectory {
    handle: File,
    directory: TempDir,
}

/// The path by which this user's other processes reach the open `file`.
pub fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

impl PrivateDirectory {
    pub fn new() -> Result<Self> {
        let private = Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix("univerbs-").permissions(private).tempdir();
        let directory = directory.context("cannot make a temporary directory: see TMPDIR")?;
        Ok(Self { handle: File::open(&directory)?, directory })
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// A path to `name` that fits a socket's address, and has no character that needs quoting.
    pub fn short_path(&self, name: &str) -> String {
        format!("{}/{name}", path_of(&self.handle))
    }
}
