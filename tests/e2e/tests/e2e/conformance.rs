//! The conformance suite on each device and kind of guest, and what must not compile.

use std::collections::BTreeSet;
use std::process::Command;

use harness::*;
use serde_json::Value;

use crate::{granting, on_both_devices};

pub fn assert_all_passed(finished: Finished) {
    let listed = univerbs!("run @conformance-guest -d soft0 --guest process -- --list").success();
    let summary = format!("{} tests passed\n", listed.stdout.lines().count());
    assert!(finished.status.success() && finished.stdout.ends_with(&summary), "{finished}");
}

on_both_devices! {
    fn in_a_process(device) {
        assert_all_passed(univerbs!("run @conformance-guest {} --guest process", granting(device)));
    }

    fn in_a_vm(device) {
        assert_all_passed(univerbs!("run @conformance-guest {}", granting(device)));
    }
}

fn passes_on_the_awkward_provider(habits: &str) {
    let line = format!("run @conformance-guest {} --guest process", granting(Awkward::DEVICE));
    // The user's environment asks for the copy in `ibv_poll_cq`.
    assert_all_passed(run(Awkward::new(habits).command(&line).env("MLX5_SCATTER_TO_CQE", "1")));
}

#[test]
fn on_a_provider_like_mlx5() {
    passes_on_the_awkward_provider(&format!("{},strict", Awkward::MLX5));
}

#[test]
fn on_an_unknown_provider_that_always_copies_and_has_little_inline_room() {
    passes_on_the_awkward_provider("scatter-always,little-inline,round-up,strict");
}

#[test]
fn on_a_port_that_demands_a_grh_and_looks_neighbours_up() {
    passes_on_the_awkward_provider("as-mlx5,grh,neighbour,strict");
}

#[test]
fn on_the_hypercall_path() {
    assert_all_passed(univerbs!(
        "run @conformance-guest {} --guest process --data-path hypercall",
        granting("soft0")
    ));
}

#[test]
#[ignore = "needs rxe"]
fn soft0_and_rxe_agree_on_random_verb_sequences() {
    let [soft, rxe] = ["soft0", "rxe0"].map(|device| {
        univerbs!("run @conformance-guest -d {device} --guest process -- differential 0 100")
            .success()
            .stdout
    });
    for (number, (soft, rxe)) in soft.lines().zip(rxe.lines()).enumerate() {
        assert_eq!(soft, rxe, "line {number}");
    }
    assert_eq!(soft.len(), rxe.len());
    for status in [
        "SUCCESS",
        "REMOTE_ACCESS_ERROR",
        "LOCAL_PROTECTION_ERROR",
        "LOCAL_LENGTH_ERROR",
        "FLUSHED",
    ] {
        assert!(soft.contains(status), "no sequence met {status}");
    }
}

#[test]
fn misuse_does_not_compile() {
    let source =
        std::fs::read_to_string(workspace().join("tests/conformance/src/misuse.rs")).unwrap();
    let marked = (1..)
        .zip(source.lines())
        .filter_map(|(line, text)| Some((line, format!("E{}", text.split_once("// E")?.1))));
    let mut check = Command::new(env!("CARGO"));
    check
        .current_dir(workspace())
        .args("check --locked -p conformance --features mistakes --message-format json".split(' '));
    let error = |line: &str| {
        let message = &serde_json::from_str::<Value>(line).ok()?["message"];
        let place = message["spans"].as_array()?.iter().find(|span| span["is_primary"] == true)?;
        Some((place["line_start"].as_u64()?, message["code"]["code"].as_str()?.to_owned()))
    };
    let found: BTreeSet<_> =
        run(&mut check).fails(101, "could not compile").stdout.lines().filter_map(error).collect();
    assert_eq!(found, marked.collect());
}
