//! Programs under test. Every wait ends, and a failure shows all that the program printed.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::process::{Pid, Signal, kill_process};

/// Only a hang reaches this, even on a loaded machine or in the lab.
const TIME_LIMIT: Duration = Duration::from_secs(240);

fn within_time_limit(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > TIME_LIMIT {
            return false;
        }
        // Rare looks at a long run leave the cores to it.
        thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
    }
    true
}

/// Waits until `condition` holds, and fails the test if it never does.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within_time_limit(condition), "waited in vain until {what}");
}

/// Runs `command` to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    spawn(command).finish()
}

/// Starts `command` and captures its output.
#[track_caller]
pub fn spawn(command: &mut Command) -> Running {
    let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().expect("a temporary file"));
    let copy = |file: &File| file.try_clone().expect("a free descriptor");
    command.stdin(Stdio::null()).stdout(copy(&stdout)).stderr(copy(&stderr));
    let description = format!("{command:?}");
    let child = command.spawn().unwrap_or_else(|error| panic!("{description}: {error}"));
    Running { child, description, stdout, stderr }
}

/// A program that has been started. Dropping it kills it.
pub struct Running {
    child: Child,
    description: String,
    stdout: File,
    stderr: File,
}

impl Running {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The process ids of its children: for `univerbs`, its guests.
    pub fn children(&self) -> Vec<u32> {
        let parent = format!("PPid:\t{}\n", self.id());
        let entries = fs::read_dir("/proc").expect("/proc is mounted").flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .filter(|id| {
                fs::read_to_string(format!("/proc/{id}/status"))
                    .is_ok_and(|status| status.contains(&parent))
            })
            .collect()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the child has not been reaped");
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Waits until it has printed `text` on either stream.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let printed = |this: &Self| this.stdout().contains(text) || this.stderr().contains(text);
        within_time_limit(|| printed(self) || self.has_ended());
        assert!(printed(self), "expected {text:?} from {}", self.kill());
    }

    /// Waits for its end.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let ended = within_time_limit(|| self.has_ended());
        let finished = self.kill();
        assert!(ended, "no end after {TIME_LIMIT:?}: {finished}");
        finished
    }

    /// Whether it has ended.
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("the child is ours").is_some()
    }

    fn kill(&mut self) -> Finished {
        let _ = self.child.kill();
        let status = self.child.wait().expect("the child is ours");
        Finished {
            description: self.description.clone(),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Reads without moving the offset, which the writer shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().expect("the file is open").len() as usize];
    file.read_exact_at(&mut bytes, 0).expect("the file only grows");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A program that has ended.
pub struct Finished {
    description: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Asserts exit status 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "expected success from {self}");
        self
    }

    /// Asserts this exit status, and that standard error names `cause`.
    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) -> Self {
        let as_expected = self.status.code() == Some(status) && self.stderr.contains(cause);
        assert!(as_expected, "expected status {status} and {cause:?} from {self}");
        self
    }

    /// Standard output, which must be one JSON document.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self}"))
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { description, status, stdout, stderr } = self;
        write!(f, "{description:.500}\n{status}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}
