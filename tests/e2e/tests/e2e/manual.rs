//! The manual's commands, run outside the checkout as a reader would run them.

use std::fs;
use std::process::Command;

use harness::*;

/// A page's code blocks: the last words before each, its language, and its text.
fn code_blocks(page: &str) -> Vec<[String; 3]> {
    let page = fs::read_to_string(workspace().join(page)).unwrap();
    let parts: Vec<_> = page.split("```").collect();
    let block = |&[before, block]: &[&str; 2]| {
        let (language, text) = block.split_once('\n').unwrap();
        [before.split_whitespace().last().unwrap_or_default(), language, text].map(String::from)
    };
    parts.as_chunks().0.iter().map(block).collect()
}

/// Follows `blocks` with `shell` beside a link to the checkout, and checks the output.
fn follow(mut shell: Command, blocks: impl IntoIterator<Item = [String; 3]>) {
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(workspace(), directory.path().join("univerbs")).unwrap();
    let (mut script, mut expected) = (format!("cd {:?}\n", directory.path()), String::new());
    for [label, language, text] in blocks {
        match &*language {
            "sh" => script += &text,
            "text" => expected += &text,
            _ if label.ends_with("`:") => {
                script += &format!("cat >{} <<'END'\n{text}END\n", label.trim_matches(['`', ':']));
            }
            // It is there only to be read.
            _ => {}
        }
    }
    // A reader has cargo's defaults, and needs the debug information that CI switches off.
    shell.env_remove("CARGO_TARGET_DIR").env_remove("CARGO_PROFILE_DEV_DEBUG");
    shell.args(["-ec", &script]);
    shell.env("PATH", path_with(binary().parent().unwrap()));
    let finished = run(&mut shell).success();
    assert!(!expected.is_empty() && finished.stdout == expected, "{expected}\n{finished}");
}

#[test]
fn a_rust_program_on_linux_runs_and_is_tested_by_cargo() {
    let blocks = code_blocks("docs/linux-programs.md").into_iter();
    follow(Command::new("sh"), blocks.skip_while(|[_, _, text]| !text.contains("mkdir")));
}

#[test]
fn a_new_package_is_booted_tested_and_debugged() {
    let pages = ["docs/writing-a-guest.md", "docs/testing-a-guest.md", "docs/debugging.md"];
    follow(Command::new("sh"), pages.into_iter().flat_map(code_blocks));
}

#[test]
fn the_readme_shows_the_program_of_a_new_package() {
    let template = fs::read_to_string(workspace().join("qemu/launcher/template/lib.rs")).unwrap();
    let [_, _, excerpt] =
        code_blocks("README.md").into_iter().find(|block| block[1] == "rust").unwrap();
    assert!(template.contains(&excerpt));
}

#[test]
fn new_refuses_bad_names_and_overwrites_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let new = |name: &str| run(command("new").arg(name).current_dir(&directory));
    for name in ["1st", "a\"b", "..", "a b", "build", "kernel-verbs"] {
        new(name).fails(2, "name");
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    new("deep/down").success();
    new("deep/down").fails(2, "is not empty");
}

#[test]
fn the_page_on_jobs_runs_them() {
    let (image, network) = (image("allreduce"), PrivateNetwork::default());
    let mut shell = network.enter(&Command::new("sh"));
    shell.env("IMAGES", std::path::Path::new(&image).parent().unwrap());
    shell
        .envs(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")));
    follow(shell, code_blocks("docs/jobs.md"));
}
