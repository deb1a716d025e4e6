//! A running `univerbs proxy`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Awkward, Running, command, eventually, spawn, univerbs};

/// A proxy service with a socket in a directory of its own.
pub struct Service {
    /// Its process.
    pub process: Running,
    /// The path of its socket.
    pub socket: String,
    _directory: TempDir,
}

impl Service {
    /// Starts one with these flags, and waits until it serves.
    pub fn start(flags: &str) -> Self {
        Self::with_command(flags, command)
    }

    /// As [`start`](Self::start), on the awkward provider. There a guest can reach only itself.
    pub fn on(provider: &Awkward, flags: &str) -> Self {
        Self::with_command(flags, |line| provider.command(line))
    }

    fn with_command(flags: &str, command: impl Fn(&str) -> Command) -> Self {
        let directory = TempDir::new().expect("a temporary directory");
        let socket = directory.path().join("proxy").display().to_string();
        let mut process = spawn(&mut command(&format!("proxy --socket {socket} {flags}")));
        process.wait_for("serving");
        Self { process, socket, _directory: directory }
    }

    /// What `--status --json` prints.
    pub fn status(&self) -> Value {
        univerbs!("proxy --socket {} --status --json", self.socket).success().json()
    }

    /// Waits until it has no guest, and counts its descriptors, its mappings of files, and the
    /// objects in its device.
    pub fn holdings(&self) -> [u64; 3] {
        eventually("the guests are detached", || self.status()["guests"][0].is_null());
        eventually("their workers have ended", || self.process.children().is_empty());
        let objects = self.status()["device_objects"].as_u64().expect("a count");
        let process = PathBuf::from(format!("/proc/{}", self.process.id()));
        // The connection that has just asked may still be open.
        let count = |_| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            fs::read_dir(process.join("fd")).expect("it runs").count()
        };
        let descriptors = (0..5).map(count).min().unwrap_or(0);
        let maps = fs::read_to_string(process.join("maps")).expect("it runs");
        [descriptors as u64, maps.lines().filter(|line| line.contains('/')).count() as u64, objects]
    }
}
