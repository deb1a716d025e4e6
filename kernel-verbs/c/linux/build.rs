//! Gives the shared library the name and the symbol versions that programs ask for.
#![allow(clippy::print_stdout, reason = "build scripts speak to cargo that way")]

use std::path::PathBuf;
use std::{env, fs};

/// Each library's prefix, and the highest minor version that is defined. ld.so refuses a program
/// that asks for a version which is absent. The symbols themselves have none, and so match any.
const VERSIONS: [(&str, u32); 4] = [("IBVERBS", 14), ("RDMACM", 3), ("MLX5", 25), ("EFA", 3)];

fn main() {
    let numbered = VERSIONS.iter().flat_map(|&(prefix, highest)| {
        (0..=highest).map(move |minor| format!("{prefix}_1.{minor} {{}};\n"))
    });
    // rdma-core's own tools ask for this one.
    let script: String = numbered.chain(["IBVERBS_PRIVATE_34 {};\n".into()]).collect();
    let path = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("versions");
    fs::write(&path, script).expect("OUT_DIR is writable");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--version-script={}", path.display());
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libibverbs.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
