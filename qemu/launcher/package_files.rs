//! The list of files that `univerbs new` writes: `template/`, and the crates that a guest needs.

use std::fs;
use std::path::Path;

/// Each file's name in `template/`, and its path in the package.
const TEMPLATE: [(&str, &str); 6] = [
    ("manifest.toml", "Cargo.toml"),
    ("config.toml", ".cargo/config.toml"),
    ("gitignore", ".gitignore"),
    ("build.rs", "build.rs"),
    ("lib.rs", "src/lib.rs"),
    ("main.rs", "src/main.rs"),
];
const CRATES: [&str; 7] = [
    "hermit-app",
    "hermit-app/abi",
    "hermit-app/build",
    "hermit-app/ivshmem",
    "kernel-verbs",
    "kernel-verbs/abi",
    "kernel-verbs/linux",
];

/// The list, as a Rust expression.
pub fn table(workspace: &Path) -> String {
    let read = |path: &str| fs::read_to_string(workspace.join(path)).expect("it is a text file");
    let template =
        TEMPLATE.map(|(name, path)| (path.into(), read(&format!("qemu/launcher/template/{name}"))));
    let mut copied = vec!["LICENSE-APACHE".into(), "LICENSE-MIT".into()];
    for directory in CRATES {
        copied.push(format!("{directory}/Cargo.toml"));
        add_files(workspace, &format!("{directory}/src"), &mut copied);
    }
    copied.sort();
    let copied = copied.iter().map(|path| (format!("univerbs/{path}"), read(path)));

    // The crates inherit from their workspace. Its members and profiles stay behind.
    let manifest = read("Cargo.toml");
    let shared = manifest.split("\n[").filter(|table| table.starts_with("workspace."));
    let shared: String = shared.flat_map(|table| ["\n[", table]).collect();
    let shared: String = shared.split_inclusive('\n').filter(|it| !it.starts_with('#')).collect();
    let manifest = format!("[workspace]\nresolver = \"3\"\nmembers = {CRATES:?}\n{shared}");

    let files =
        template.into_iter().chain(copied).chain([("univerbs/Cargo.toml".into(), manifest)]);
    format!("&{:?}", files.collect::<Vec<(String, String)>>())
}

fn add_files(workspace: &Path, directory: &str, paths: &mut Vec<String>) {
    for entry in fs::read_dir(workspace.join(directory)).expect("it is a directory").flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = format!("{directory}/{name}");
        if entry.path().is_dir() {
            add_files(workspace, &path, paths);
        } else if !name.starts_with('.') {
            paths.push(path);
        }
    }
}
