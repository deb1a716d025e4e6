//! The released commit, taken from the checkout's history.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::products::{image_build, target_dir, workspace};

/// It has guest ABI 1 and results format 1.
const COMMIT: &str = "9a9d162";
/// The public crates: their names, and their directories in every release.
const PUBLIC_CRATES: [(&str, &str); 5] = [
    ("kernel-verbs", "kernel-verbs"),
    ("hermit-app", "hermit-app"),
    ("hermit-app-build", "hermit-app/build"),
    ("ipoib", "ipoib"),
    ("kernel-verbs-hermit", "hermit-os/platform"),
];
/// What stands for users' programs: all of the release that is written against those crates.
const PROGRAMS: &str = r#"["hermit-app/examples", "hermit-os/guests", "tests/guests", "tests/conformance",
    "bench-lat", "bench-bw", "perftest"]"#;

/// The source of the release, in a directory under `target`.
pub struct Release(PathBuf);

impl Release {
    /// The release as it was.
    pub fn unchanged() -> Self {
        Self::unpack("released")
    }

    /// The release's programs, in a workspace that depends on today's public crates.
    pub fn on_todays_crates() -> Self {
        let release = Self::unpack("released-programs");
        let manifest = release.0.join("Cargo.toml");
        let text = fs::read_to_string(&manifest).expect("the release has a manifest");
        let rest = text.split_once("[workspace.package]").expect("it is a workspace").1;
        let mut text = format!(
            "[workspace]\nresolver = \"3\"\nmembers = {PROGRAMS}\n[workspace.package]{rest}"
        );
        for (name, directory) in PUBLIC_CRATES {
            let line = |path: &Path| format!("{name} = {{ path = {path:?} }}");
            assert!(text.contains(&line(directory.as_ref())), "the release has no {name}");
            text = text.replace(&line(directory.as_ref()), &line(&workspace().join(directory)));
        }
        // Images cannot unwind, and these need not be fast.
        let text = text
            .replace("[profile.dev]", "[profile.dev]\npanic = \"abort\"")
            .replace("lto = \"fat\"", "opt-level = 1");
        fs::write(manifest, text).expect("the directory is ours");
        fs::copy(workspace().join("Cargo.lock"), release.0.join("Cargo.lock")).expect("it exists");
        release.cargo("update --workspace");
        release
    }

    fn unpack(name: &str) -> Self {
        let directory = target_dir().join(name);
        fs::create_dir_all(&directory).expect("the target directory is writable");
        let mut shell = Command::new("bash");
        shell.args(["-o", "pipefail", "-c", r#"git archive "$1" | tar -x -C "$2""#, "-", COMMIT]);
        succeed(shell.arg(&directory).current_dir(workspace()));
        Self(directory)
    }

    /// Runs `cargo LINE` there, and asserts success.
    pub fn cargo(&self, line: &str) {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(&self.0).env("CARGO_TARGET_DIR", self.0.join("target"));
        succeed(cargo.args(line.split(' ')));
    }

    /// Builds the images that cargo's `--package` and `--bin` flags in `selection` name, and
    /// returns their directory.
    pub fn images(&self, selection: &str) -> String {
        let (target, selection) = (self.0.join("target"), selection.split(' ').collect::<Vec<_>>());
        image_build::build_images(&self.0, &target, &selection);
        image_build::image_dir(&target).display().to_string()
    }
}

/// A build has no time limit.
fn succeed(command: &mut Command) {
    let output = command.output().expect("the tool starts");
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
