//! Links a package's binaries as `hermit-app` images. Call it from `main` in `build.rs`:
//!
//! ```no_run
//! hermit_app_build::link_images();
//! ```
#![allow(clippy::print_stdout, reason = "build scripts speak to cargo that way")]

use std::path::PathBuf;
use std::{env, fs};

/// Makes every binary of the package being built an image.
///
/// # Panics
/// Outside a build script.
pub fn link_images() {
    let directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR for build.rs"));
    let script = directory.join("image.ld");
    fs::write(&script, include_str!("image.ld")).expect("OUT_DIR is writable");

    let script = script.to_string_lossy();
    for argument in ["-nostartfiles", "-nostdlib", "-static", "-no-pie", "-T", &script] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
