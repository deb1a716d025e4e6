//! Finding QEMU, and checking that it was built with what guests need.

use std::env;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const PROGRAM: &str = "qemu-system-x86_64";
/// Red Hat and its rebuilds keep QEMU here, and leave most machines and devices out of it.
const RED_HAT_PROGRAM: &str = "/usr/libexec/qemu-kvm";
pub const HOW_TO_INSTALL: &str =
    "install QEMU with all its devices (on Debian: apt install qemu-system-x86)";

/// The QEMU that runs guests.
pub fn find() -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut places = env::split_paths(&path)
        .map(|directory| directory.join(PROGRAM))
        .chain([RED_HAT_PROGRAM.into()]);
    places.find(|place| place.is_file()).with_context(|| format!("{PROGRAM} is not on PATH"))
}

/// Returns QEMU's version, or says why it cannot run guests. This starts QEMU three times, so a
/// run asks only after QEMU has failed.
pub fn check_installation() -> Result<String> {
    let version = version()?;
    check_features(&find()?).map(|()| version)
}

/// The first line of `--version`.
pub fn version() -> Result<String> {
    let program = find()?;
    let failure = || format!("cannot run {}", program.display());
    let version = ask(&program, &["--version"]).with_context(failure)?;
    Ok(version.lines().next().unwrap_or_default().into())
}

/// Fails if QEMU's own lists show that it lacks the machine or the hypercall device.
pub fn check_features(program: &Path) -> Result<()> {
    let lacks = |&(kind, name): &(&str, &str)| {
        ask(program, &[kind, "help"]).is_ok_and(|list| !list.contains(name))
    };
    let needed = [("-machine", "microvm"), ("-device", "ivshmem-doorbell")];
    let missing: Vec<_> = needed.into_iter().filter(lacks).map(|(_, name)| name).collect();
    ensure!(
        missing.is_empty(),
        "{} is built without {}, as Red Hat's QEMU is",
        program.display(),
        missing.join(" and ")
    );
    Ok(())
}

fn ask(program: &Path, arguments: &[&str]) -> io::Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output()?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{}: {}", output.status, message.trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
