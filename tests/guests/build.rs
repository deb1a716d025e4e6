//! Links this package's binaries as images, and a C object into one of them.
#![allow(clippy::print_stdout, reason = "build scripts speak to cargo that way")]

use std::env;
use std::process::Command;

const C_SOURCE: &str = "src/bin/c-probe/object.c";

fn main() {
    hermit_app_build::link_images();

    let object = env::var("OUT_DIR").expect("cargo sets OUT_DIR") + "/object.o";
    let mut compiler = Command::new("cc");
    compiler.args(["-O2", "-Wall", "-Wextra", "-Werror", "-fno-stack-protector"]);
    let status = compiler.args(["-c", C_SOURCE, "-o", &object]).status().expect("cc starts");
    assert!(status.success(), "cannot compile {C_SOURCE}");
    println!("cargo::rustc-link-arg-bin=c-probe={object}");
    println!("cargo::rerun-if-changed={C_SOURCE}");
}
