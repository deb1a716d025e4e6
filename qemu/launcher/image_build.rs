//! The cargo command that builds images. The end-to-end tests use it too, and so share its output.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Naming the target keeps the flags below away from build scripts and procedural macros.
const TARGET: &str = "x86_64-unknown-linux-gnu";
/// The outer cargo holds the lock of its own directory.
const SUBDIRECTORY: &str = "images";

/// Where `build_images` leaves its results.
pub fn image_dir(target_dir: &Path) -> PathBuf {
    target_dir.join(SUBDIRECTORY).join(TARGET).join("image")
}

/// Builds the binaries that `selection`, a list of cargo's `--package` and `--bin` flags, names.
pub fn build_images(workspace: &Path, target_dir: &Path, selection: &[&str]) {
    let directory = target_dir.join(SUBDIRECTORY);
    let output = Command::new(env!("CARGO"))
        .current_dir(workspace)
        .args(["build", "--locked", "--profile", "image", "--target", TARGET])
        .args(["--features", "image"])
        .args(selection)
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        // Position-independent code and jump tables branch indirectly, which TCG makes dear.
        // Host flags such as `target-cpu=native` must not reach the guest.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Crelocation-model=static\x1f-Cjump-tables=no")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .output()
        .expect("cargo starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
