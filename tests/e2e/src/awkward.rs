//! The awkward provider: a host HCA that needs neither hardware nor rxe, with habits of real ones.
//! `tests/awkward-provider/src/habits.rs` says what each habit does.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

use crate::products::{in_lab, target_dir, workspace};

/// host-hca tells providers apart by the names of their files. The library has a copy for each of
/// these, and the first is one that host-hca does not know.
const PROVIDERS: [&str; 3] = ["awkward", "mlx5", "vmw_pvrdma"];

/// QEMU links libibverbs too, and must get the real one.
const QEMU_WRAPPER: &str = "#!/bin/sh
unset LD_LIBRARY_PATH
PATH=${PATH#*:} exec qemu-system-x86_64 \"$@\"
";

/// A set of habits, for the commands that it is applied to. Each process has a fabric of its own.
pub struct Awkward {
    habits: String,
    provider: String,
    /// Where the provider looks for the files that remove and resume it.
    signals: TempDir,
}

impl Awkward {
    /// The device's name, for `-d`.
    pub const DEVICE: &str = "awkward0";
    /// The habits of a ConnectX card.
    pub const MLX5: &str = "as-mlx5,scatter,round-up";
    /// With the habit `crash`, registering this many bytes kills the process.
    pub const CRASH_BYTES: u64 = 66_601;
    /// With `slow`, registering this many prints "awkward0 stalls", and waits for
    /// [`resume`](Self::resume).
    pub const SLOW_BYTES: u64 = 66_602;
    /// With `stuck`, a region of this many bytes cannot be deregistered.
    pub const STUCK_BYTES: u64 = 66_603;

    /// `habits` are separated by commas. A first word `as-NAME` makes it pose as that provider.
    pub fn new(habits: &str) -> Self {
        let (provider, habits) = match habits.strip_prefix("as-") {
            Some(rest) => rest.split_once(',').unwrap_or((rest, "")),
            None => (PROVIDERS[0], habits),
        };
        assert!(PROVIDERS.contains(&provider), "it cannot pose as {provider}");
        let signals = TempDir::new().expect("a temporary directory");
        Self { habits: habits.into(), provider: provider.into(), signals }
    }

    /// The variables that make a program find this provider in place of the host's libraries.
    pub fn environment(&self) -> [(&'static str, OsString); 5] {
        [
            ("LD_LIBRARY_PATH", directory().join(&self.provider).into()),
            ("PATH", crate::path_with(&directory().join("bin")).into()),
            ("SYSFS_PATH", directory().into()),
            ("AWKWARD_HABITS", self.habits.clone().into()),
            ("AWKWARD_DIRECTORY", self.signals.path().into()),
        ]
    }

    /// A [`command`](crate::command) with that environment. awkward0 is its default device.
    pub fn command(&self, line: &str) -> Command {
        let mut command = crate::command(line);
        command.envs(self.environment());
        command
    }

    /// With the habit `removal`, takes the device away from every process, within 20 ms.
    pub fn remove(&self) {
        fs::write(self.signals.path().join("removed"), "").expect("the directory is ours");
    }

    /// Lets slow registrations end, now and from now on.
    pub fn resume(&self) {
        fs::write(self.signals.path().join("resume"), "").expect("the directory is ours");
    }
}

/// Holds a directory of libraries for each of [`PROVIDERS`], QEMU's wrapper, and
/// a sysfs that lists the device.
pub(crate) fn directory() -> &'static Path {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let directory = target_dir().join("awkward-provider");
        if !in_lab() {
            build(&directory);
        }
        directory
    });
    &DIRECTORY
}

fn build(directory: &Path) {
    let run = |command: &mut Command| {
        let output = command.current_dir(workspace()).output().expect("the tool starts");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    run(Command::new(env!("CARGO"))
        .args(["build", "--release", "--locked", "--package", "awkward-provider", "--target-dir"])
        .arg(target_dir()));
    fs::create_dir_all(directory.join("class/infiniband").join(Awkward::DEVICE))
        .expect("the target directory is writable");
    // Another test program may have the old library loaded, so the new one replaces it in one step.
    let linked = directory.join(format!("linked-{}", std::process::id()));
    run(Command::new("cc")
        .args(["-shared", "-Wl,--gc-sections,--version-script=tests/awkward-provider/versions.map"])
        .arg("-Wl,--whole-archive")
        .arg(target_dir().join("release/libawkward_provider.a"))
        .args(["-Wl,--no-whole-archive", "-o"])
        .arg(&linked));
    for provider in PROVIDERS {
        let (home, file) = (directory.join(provider), format!("lib{provider}.so"));
        let staged = linked.with_extension(provider);
        fs::create_dir_all(&home)
            .and_then(|()| fs::hard_link(&linked, &staged))
            .and_then(|()| fs::rename(&staged, home.join(&file)))
            .expect("the directory is writable");
        // The loader sees that both names are one file, so both libraries share one device.
        for name in ["libibverbs.so.1", "librdmacm.so.1"] {
            if let Err(error) = symlink(&file, home.join(name)) {
                assert_eq!(error.kind(), std::io::ErrorKind::AlreadyExists);
            }
        }
    }
    let wrapper = directory.join("bin/qemu-system-x86_64");
    if fs::read_to_string(&wrapper).ok().as_deref() != Some(QEMU_WRAPPER) {
        let staged = linked.with_extension("sh");
        fs::create_dir_all(directory.join("bin"))
            .and_then(|()| fs::write(&staged, QEMU_WRAPPER))
            .and_then(|()| fs::set_permissions(&staged, fs::Permissions::from_mode(0o755)))
            .and_then(|()| fs::rename(&staged, wrapper))
            .expect("the directory is writable");
    }
    fs::remove_file(linked).expect("the directory is writable");
}
