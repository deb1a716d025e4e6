//! Building and finding what the tests run.

#[path = "../../../qemu/launcher/image_build.rs"]
pub(crate) mod image_build;

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

/// The packages whose binaries [`image`] finds.
const IMAGE_PACKAGES: &[&str] = &["conformance-guest", "hermit-app-examples", "test-guests"];

/// Whether this runs in the lab, which has no cargo: everything is built before it boots.
pub fn in_lab() -> bool {
    env::var_os("UNIVERBS_TESTS_IN_LAB").is_some()
}

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("tests/e2e lies in the checkout")
}

/// Found from this program's own path, because cargo's configuration can move it.
pub(crate) fn target_dir() -> PathBuf {
    let program = env::current_exe().expect("/proc is mounted");
    let profile = program.ancestors().skip(1).find(|directory| !directory.ends_with("deps"));
    profile.and_then(Path::parent).expect("tests lie in the target directory").into()
}

/// The release build of `univerbs`.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        if !in_lab() {
            let output = Command::new(env!("CARGO"))
                .args(["build", "--release", "--locked", "--package", "univerbs", "--target-dir"])
                .arg(target_dir())
                .current_dir(workspace())
                .output()
                .expect("cargo starts");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        target_dir().join("release/univerbs")
    });
    &BINARY
}

/// The path of the image that is the binary `name` of an image package.
pub fn image(name: &str) -> String {
    static BUILT: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

    let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let path = built.entry(name.into()).or_insert_with(|| {
        if !in_lab() {
            build_images(&["--bin", name]);
        }
        let path = image_build::image_dir(&target_dir()).join(name);
        path.to_str().expect("the target directory's name is UTF-8").into()
    });
    path.clone()
}

/// The path of the example `name` of kernel-verbs/linux. It is built as the C library is, whose
/// dependencies it shares.
pub fn example_with_std(name: &str) -> String {
    image_build::build(
        workspace(),
        &target_dir(),
        &["-p", "kernel-verbs-linux", "--example", name],
        "",
    );
    image_build::image_dir(&target_dir()).join("examples").join(name).display().to_string()
}

/// The path of the program `name` of hermit-os/guests.
pub fn hermit_os_image(name: &str) -> String {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        if !in_lab() {
            let mut build = Command::new(workspace().join("hermit-os/build"));
            let output = build.env("CARGO_TARGET_DIR", target_dir()).output().expect("bash starts");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        target_dir().join("hermit-os/x86_64-unknown-hermit/release")
    });
    DIRECTORY.join(name).display().to_string()
}

/// Builds the binary and every image of hermit-app, and returns the directory of the images.
pub fn build_everything() -> PathBuf {
    binary();
    crate::awkward::directory();
    crate::c_program("verbs");
    crate::plain_c_program("system_calls", &[]);
    crate::plain_c_program("tcp_rounds", &[]);
    build_images(&["--bins"]);
    image_build::image_dir(&target_dir())
}

fn build_images(binaries: &[&str]) {
    let packages = IMAGE_PACKAGES.iter().flat_map(|package| ["--package", package]);
    let selection: Vec<_> = packages.chain(binaries.iter().copied()).collect();
    image_build::build_images(workspace(), &target_dir(), &selection);
}
