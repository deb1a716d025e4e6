//! Links the loader as a bare image.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/src/loader.ld");
    for argument in ["-nostartfiles", "-nostdlib", "-static", "-no-pie", "-T", script] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=src/loader.ld");
}
