//! Life outside the checkout: the release archive.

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
