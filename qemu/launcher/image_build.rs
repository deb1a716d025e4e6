//! The cargo commands that build images and the C library. The end-to-end tests use them too, and so
//! share their output.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Naming the target keeps the flags below away from build scripts and procedural macros.
const TARGET: &str = "x86_64-unknown-linux-gnu";
/// The outer cargo holds the lock of its own directory.
const SUBDIRECTORY: &str = "images";

/// Where the builds leave their results.
pub fn image_dir(target_dir: &Path) -> PathBuf {
    target_dir.join(SUBDIRECTORY).join(TARGET).join("image")
}

/// Builds the binaries that `selection`, a list of cargo's `--package` and `--bin` flags, names.
pub fn build_images(workspace: &Path, target_dir: &Path, selection: &[&str]) {
    // Position-independent code and jump tables branch indirectly, which TCG makes dear.
    let flags = "-Crelocation-model=static\x1f-Cjump-tables=no";
    build(workspace, target_dir, &[&["--features", "image"], selection].concat(), flags);
}

/// Builds libibverbs and librdmacm, as `libuniverbs_verbs.so` and `libuniverbs_verbs.a`.
pub fn build_library(workspace: &Path, target_dir: &Path) {
    build(workspace, target_dir, &["-p", "kernel-verbs-c-linux"], "");
}

/// `rustc_flags` replace the user's, because such as `target-cpu=native` must not reach a guest.
pub fn build(workspace: &Path, target_dir: &Path, arguments: &[&str], rustc_flags: &str) {
    let directory = target_dir.join(SUBDIRECTORY);
    let output = Command::new(env!("CARGO"))
        .current_dir(workspace)
        .args(["build", "--locked", "--profile", "image", "--target", TARGET])
        .args(arguments)
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env("CARGO_ENCODED_RUSTFLAGS", rustc_flags)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .output()
        .expect("cargo starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
