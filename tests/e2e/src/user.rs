//! Running without privileges and outside the checkout, even when the tests run as root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::geteuid;
use tempfile::TempDir;

const NOBODY: u32 = 65534;

/// A user who is not root, with an empty home directory.
pub struct OrdinaryUser {
    home: TempDir,
}

impl Default for OrdinaryUser {
    fn default() -> Self {
        let home = TempDir::new().expect("a temporary directory");
        fs::set_permissions(&home, Permissions::from_mode(0o777)).expect("the directory is ours");
        Self { home }
    }
}

impl OrdinaryUser {
    /// The user's home, working and temporary directory.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Copies a program or an image to the user's home.
    pub fn install(&self, file: impl AsRef<Path>) -> PathBuf {
        // A copy written by this process could not be executed while another test is forking.
        crate::run(Command::new("install").arg(file.as_ref()).arg(self.home())).success();
        self.home().join(file.as_ref().file_name().expect("the path names a file"))
    }

    /// A command that this user runs.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.home()).env("HOME", self.home()).env("TMPDIR", self.home());
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}
