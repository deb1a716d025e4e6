//! Life outside the checkout: the release archive, and a guest in a crate of its own.

use std::fs;
use std::process::Command;

use harness::*;

#[test]
fn the_release_archive_works_for_an_ordinary_user() {
    binary();
    let archive = run(&mut Command::new(workspace().join("qemu/release/build"))).success().stdout;
    let user = OrdinaryUser::default();
    let archive = user.install(archive.trim_end());
    run(user.command("tar").args(["--strip-components=1", "-xf"]).arg(archive)).success();

    let table = run(user
        .command(user.home().join("bin/univerbs"))
        .args("lat write -a -d soft0".split(' ')))
    .success();
    assert!(table.stdout.contains("\n 2097152 1000 "), "{table}");
    for (file, words) in [
        ("share/man/man1/univerbs.1", ".TH univerbs"),
        ("share/man/man1/univerbs-lat.1", "verify"),
        ("share/bash-completion/completions/univerbs", "--route-data"),
        ("share/zsh/site-functions/_univerbs", "#compdef"),
        ("share/fish/vendor_completions.d/univerbs.fish", "complete -c univerbs"),
        ("lib/systemd/system/univerbs-proxy.service", "ExecStart=univerbs proxy"),
    ] {
        assert!(fs::read_to_string(user.home().join(file)).unwrap().contains(words), "{file}");
    }
}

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

/// Follows `blocks` beside a link to the checkout, checks the output, and returns the script.
fn follow(blocks: impl IntoIterator<Item = [String; 3]>) -> String {
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(workspace(), directory.path().join("univerbs")).unwrap();
    let (mut script, mut expected) = (String::new(), String::new());
    for [label, language, text] in blocks {
        match &*language {
            "sh" => script += &text,
            "text" => expected += &text,
            _ => script += &format!("cat >{} <<'END'\n{text}END\n", label.trim_matches(['`', ':'])),
        }
    }
    let mut shell = Command::new("sh");
    shell.args(["-ec", &script]).current_dir(&directory).env_remove("CARGO_TARGET_DIR");
    shell.env("PATH", path_with(binary().parent().unwrap()));
    assert_eq!(run(&mut shell).success().stdout, expected);
    script
}

#[test]
fn a_rust_program_on_linux_runs_and_is_tested_by_cargo() {
    let blocks = code_blocks("docs/linux-programs.md").into_iter();
    follow(blocks.skip_while(|[_, _, text]| !text.contains("mkdir")));
}

#[test]
fn the_guide_leads_to_a_guest_that_writes() {
    let script = follow(code_blocks("docs/writing-a-guest.md"));
    let [_, _, excerpt] =
        code_blocks("README.md").into_iter().find(|block| block[1] == "rust").unwrap();
    assert!(
        excerpt.lines().all(|line| script.contains(line)),
        "the README's program is not the guide's"
    );
}
