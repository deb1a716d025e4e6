//! The programs of tests/c, built as any program on libibverbs is.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use crate::products::{image_build, target_dir};
use crate::{in_lab, run, workspace};

/// The path of the program whose source is `tests/c/NAME.c`, linked with the distribution's libraries.
pub fn c_program(name: &str) -> String {
    let compiler = if name.starts_with("mpi") { "mpicc" } else { "cc" };
    compile(compiler, name, name, &["-libverbs", "-lrdmacm"])
}

/// As [`c_program`], with our static library inside.
pub fn c_program_on_static_library(name: &str) -> String {
    image_build::build_library(workspace(), &target_dir());
    let library = image_build::image_dir(&target_dir()).join("libuniverbs_verbs.a");
    compile("cc", name, &format!("{name}-static"), &[&library.display().to_string()])
}

/// As [`c_program`], without the RDMA libraries and with these flags for the linker. The source may
/// also be all files of the directory `tests/c/NAME`.
pub fn plain_c_program(name: &str, flags: &[&str]) -> String {
    compile("cc", name, &format!("{name}{}", flags.concat()).replace('/', "-"), flags)
}

fn sources(name: &str) -> Vec<PathBuf> {
    let path = workspace().join("tests/c").join(name);
    let Ok(directory) = fs::read_dir(&path) else { return vec![path.with_extension("c")] };
    let files = directory.map(|entry| entry.expect("the checkout is readable").path());
    files.filter(|file| file.extension() == Some("c".as_ref())).collect()
}

fn compile(compiler: &str, source: &str, name: &str, libraries: &[&str]) -> String {
    static BUILT: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

    let directory = target_dir().join("c-programs");
    let program = directory.join(name).display().to_string();
    let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if !in_lab() && !built.contains(name) {
        fs::create_dir_all(directory).expect("the target directory is writable");
        let mut command = Command::new(compiler);
        command.args(["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-o", &program]);
        run(command.args(sources(source)).args(libraries)).success();
        built.insert(name.into());
    }
    program
}
