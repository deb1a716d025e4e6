//! Jobs of several guests: by `--guests`, and by a cluster's launcher.

use std::collections::BTreeSet;

use harness::*;
use rustix::process::Signal;

fn sorted_lines(finished: &Finished) -> Vec<String> {
    let mut lines: Vec<_> = finished.stdout.lines().map(String::from).collect();
    lines.sort();
    lines
}

fn check_allreduce(flags: &str) {
    let job = univerbs!("run --guests 4 {flags} @allreduce").success();
    let expected = (0..4).map(|rank| format!("[{rank}] 1024 sums are right, from 10 to 10240"));
    assert_eq!(sorted_lines(&job), expected.collect::<Vec<_>>());
}

#[test]
fn four_ranks_reduce_on_soft0() {
    GUEST_KINDS.iter().for_each(|guest| check_allreduce(&format!("-d soft0 --guest {guest}")));
}

#[test]
#[ignore = "needs rxe"]
fn four_ranks_reduce_and_two_connect_on_rxe() {
    check_allreduce("-d rxe0 --guest process");
    let job = univerbs!("run --guests 2 -d rxe0 --guest process @debug-probe -- connect").success();
    assert_eq!(sorted_lines(&job), ["[0] connected", "[1] connected"]);
}

#[test]
fn ranks_meet_and_their_lines_stay_whole() {
    for size in [1, 3, 40] {
        let job = univerbs!("run --guests {size} -d soft0 --guest process @debug-probe -- meet");
        let line = |rank| format!("[{rank}] rank {rank} of {size}: met met met");
        let lines = sorted_lines(&job.success());
        assert_eq!(lines, Vec::from_iter((0..size).map(line).collect::<BTreeSet<_>>()));
    }
    let alone = univerbs!("run --guest process @debug-probe -- meet").success();
    assert_eq!(alone.stdout, "rank 0 of 1: met met met\n");
}

#[test]
fn ranks_connect_by_name_with_no_grant_also_through_a_service() {
    let service = Service::start("-d soft0");
    let job = univerbs!("run --guests 2 --proxy {} @debug-probe -- connect", service.socket);
    assert_eq!(sorted_lines(&job.success()), ["[0] connected", "[1] connected"]);
}

#[test]
fn linux_programs_know_their_ranks_meet_and_reach_each_other() {
    for guest in GUEST_KINDS {
        let job =
            univerbs!("run --guests 3 -d soft0 --guest {guest} {}", c_program("job")).success();
        let expected = (0..3).map(|rank| format!("[{rank}] {rank} of 3 has called the next"));
        assert_eq!(sorted_lines(&job), expected.collect::<Vec<_>>());
    }
}

#[test]
fn the_first_failure_ends_the_job() {
    for guest in GUEST_KINDS {
        univerbs!("run --guests 4 --guest {guest} @debug-probe -- rank-2-fails")
            .fails(7, "Rank 2 has ended the job with status 7");
    }
    univerbs!("run --guests 3 --guest process @debug-probe -- rank-1-leaves")
        .fails(1, "a rank has ended");
    // What a rank leaves behind keeps its output open until the job has ended.
    let script = "test $UNIVERBS_RANK = 1 && exit 9; while kill -0 $0; do sleep 0.1; done & wait";
    let mut job = std::process::Command::new("sh");
    job.args(["-c", r#"exec "$0" run --guests 2 --guest process sh -- -c "$1" $$"#]);
    run(job.arg(binary()).arg(script)).fails(9, "Rank 1");
}

#[test]
fn a_job_fails_if_its_output_is_lost() {
    let mut job = std::process::Command::new("sh");
    job.args(["-c", r#"exec "$0" run --guests 2 --guest process "$1" >/dev/full"#]);
    run(job.arg(binary()).arg(image("hello"))).fails(1, "No space left");
}

#[test]
fn nohup_protects_a_job() {
    let mut job = std::process::Command::new("nohup");
    job.arg(binary()).args("run --guests 2 --guest process sh -- -c".split(' '));
    run(job.arg("kill -HUP $$ $PPID")).success();
}

#[test]
fn ctrl_c_ends_every_rank_in_order() {
    let mut job = start!("run --guests 3 @runtime-probe -- wait-for-stop");
    (0..3).for_each(|rank| job.wait_for(&format!("[{rank}] ready")));
    job.signal(Signal::INT);
    let job = job.finish().fails(130, "");
    assert_eq!(job.stdout.matches("stopped in order").count(), 3, "{job}");
}

#[test]
fn ranks_of_srun_meet_at_a_rendezvous() {
    let (service, port) = (Service::start("-d soft0"), free_port());
    let start_rank = |rank: u32| {
        let flags = format!("--proxy {} --rendezvous 127.0.0.1:{port}", service.socket);
        let mut command = command(&format!("run {flags} --guest process @allreduce"));
        spawn(command.env("SLURM_PROCID", rank.to_string()).env("SLURM_STEP_NUM_TASKS", "3"))
    };
    for rank in [2, 1, 0].map(start_rank) {
        assert_eq!(rank.finish().success().stdout, "1024 sums are right, from 6 to 6144\n");
    }
    univerbs!("run --rendezvous 127.0.0.1:{port} @hello").fails(2, "needs a rank");
}

#[test]
fn a_rank_that_meets_nobody_does_not_wait_for_the_others() {
    for rank in ["0", "1"] {
        run(command("run --guest process @hello").env("PMI_RANK", rank).env("PMI_SIZE", "2"))
            .success();
    }
}

#[test]
fn the_help_lists_every_exit_status() {
    for line in ["--help", "run --help"] {
        let help = univerbs!("{line}").success().stdout;
        for status in ["0 ", "1 ", "2 ", "130 ", "128 + N ", "other "] {
            assert!(help.contains(&format!("\n  {status}")), "{help}");
        }
    }
}
