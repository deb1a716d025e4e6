//! What users wrote against the release keeps working. `plot` opens what they saved with it.

use harness::*;

use crate::{BENCHMARKS, column, granting};

const EXAMPLES_AND_SUITE: &str = "-p hermit-app-examples -p test-guests \
    --bin ping-pong --bin async-echo --bin key-value --bin conformance-guest";

fn assert_examples_and_suite_pass(images: &str) {
    for guest in GUEST_KINDS {
        let run = |name, arguments| {
            let flags = granting("soft0");
            univerbs!("run {images}/{name} {flags} --guest {guest} -- {arguments}").success().stdout
        };
        assert_eq!(run("ping-pong", ""), "the ball was hit 100 times\n");
        assert_eq!(run("async-echo", "one two"), "ONE\nTWO\n");
        assert_eq!(run("key-value", "7 41"), "7: 49\n41: not found\n");
        let summary =
            format!("{} tests passed\n", run("conformance-guest", "--list").lines().count());
        assert!(run("conformance-guest", "").ends_with(&summary));
    }
}

#[test]
fn its_images_run_on_todays_proxy() {
    let benchmarks = "-p bench-lat -p bench-bw --bin bench-lat --bin bench-bw";
    let images = Release::unchanged().images(&format!("{EXAMPLES_AND_SUITE} {benchmarks}"));
    assert_examples_and_suite_pass(&images);
    for benchmark in BENCHMARKS {
        let image = format!("{images}/bench-{}", benchmark.split(' ').next().unwrap());
        let finished = univerbs!("{benchmark} -d soft0 -n 50 --verify --json --image {image}");
        assert_eq!(column(&finished.success().json(), "iterations"), [50.0], "{benchmark}");
    }
    // These images do not look at the kind of test, so only the host can notice.
    univerbs!("lat write -d soft0 --image {images}/bench-bw")
        .fails(1, "the image is for `univerbs bw`");
}

#[test]
fn its_programs_compile_against_todays_crates_and_still_work() {
    let release = Release::on_todays_crates();
    let images = "-p hermit-app-examples -p test-guests -p bench-lat -p bench-bw";
    release.cargo(&format!("check --features image {images}"));
    release.cargo("check --features image -p hermit-os-guests");
    assert_examples_and_suite_pass(&release.images(EXAMPLES_AND_SUITE));
}
