//! Builds the images of the benchmarks, of the conformance suite and of Hermit OS's loader, and lists
//! them for `image.rs` to embed. It also builds the C library, for `program` to embed, and lists the
//! files of `univerbs new`.

mod image_build;
mod package_files;

use std::path::{Path, PathBuf};
use std::{env, fs};

/// Each is a package with one binary of the same name.
const IMAGES: &[&str] =
    &["bench-lat", "bench-bw", "conformance-guest", "hermit-app-linux", "hermit-os-loader"];
/// Everything in the workspace that those packages are built from.
const SOURCES: &[&str] = &[
    "Cargo.toml",
    "Cargo.lock",
    "bench-bw",
    "bench-lat",
    "hermit-app",
    "hermit-os/loader",
    "kernel-verbs",
    "perftest/Cargo.toml",
    "perftest/src",
    "qemu/launcher/template",
    "tests/conformance",
];

fn main() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for source in SOURCES {
        println!("cargo::rerun-if-changed=../../{source}");
    }

    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. All profiles share one build of the images.
    let target_dir = out_dir.ancestors().nth(4).expect("OUT_DIR lies in the target directory");
    let mut table = String::new();
    let selection: Vec<_> = IMAGES.iter().flat_map(|name| ["-p", name]).collect();
    image_build::build_images(&workspace, target_dir, &selection);
    image_build::build_library(&workspace, target_dir);
    let built = image_build::image_dir(target_dir);
    for name in IMAGES {
        // A copy, because a later build may replace the original while rustc reads it.
        fs::copy(built.join(name), out_dir.join(name)).expect("OUT_DIR is writable");
        table += &format!("({name:?}, include_bytes!({name:?})),");
    }
    let library = built.join("libuniverbs_verbs.so");
    fs::copy(library, out_dir.join("library.so")).expect("OUT_DIR is writable");
    let package = package_files::table(&workspace);
    fs::write(out_dir.join("package.rs"), package).expect("OUT_DIR is writable");
    fs::write(out_dir.join("images.rs"), format!("&[{table}]")).expect("OUT_DIR is writable");
}
