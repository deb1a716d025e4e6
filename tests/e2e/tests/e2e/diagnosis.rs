//! Finding a fault in the use of verbs: the error, `--trace`, the log and `--status`.

use harness::*;
use rustix::process::Signal;

#[test]
fn a_wrong_key_range_and_access_each_have_their_own_line() {
    let service = Service::start("-d soft0");
    for (mistake, cause) in [
        ("key", "names no memory of the QP's protection domain"),
        ("range", "is outside the range of rkey"),
        ("access", "lacks the access REMOTE_WRITE, and has"),
    ] {
        let line = format!("@debug-probe --proxy {} --guest process", service.socket);
        let plain = univerbs!("run {line} -- {mistake}");
        let (address, _) = plain.stdout.split_once(' ').unwrap();
        let request =
            format!("(WRITE of 24 bytes at {address}) ended with \"remote access error\"");
        assert!(!plain.fails(1, "request 2748 on QP").fails(1, &request).stderr.contains(cause));
        eventually("the log has the cause", || service.process.stderr().contains(cause));

        let traced = univerbs!("run {line} --trace -- {mistake}").fails(1, cause);
        let rkey = traced.stdout.split_whitespace().nth(1).unwrap().to_owned();
        let said = traced.stderr.lines().find(|line| line.contains(cause)).unwrap();
        assert!(said.starts_with("trace: soft0: QP") && said.contains(&rkey), "{traced}");
        traced.fails(1, "wr_id=0xabc, status=IBV_WC_REM_ACCESS_ERR, opcode=IBV_WC_RDMA_WRITE");
    }
}

#[test]
#[ignore = "needs rxe"]
fn a_failed_request_is_named_on_rxe() {
    let failed = univerbs!("run @debug-probe -d rxe0 --guest process --trace -- key");
    let request = format!("(WRITE of 24 bytes at {})", failed.stdout.split(' ').next().unwrap());
    failed.fails(1, &request).fails(1, "wr_id=0xabc, status=IBV_WC_REM_ACCESS_ERR");
}

#[test]
fn the_trace_has_each_verb_request_and_completion_in_order() {
    for guest in GUEST_KINDS {
        let traced =
            univerbs!("run @debug-probe -d soft0 --guest {guest} --trace -- none").success();
        let (address, rkey) = traced.stdout.trim().split_once(' ').unwrap();
        let mut rest = &*traced.stderr;
        for words in [
            "trace: ibv_open_device() = 0",
            "ibv_create_cq(cqe=16) = cq",
            "qp_type=IBV_QPT_RC",
            "qp_state=IBV_QPS_RTS",
            "length=64, access=IBV_ACCESS_LOCAL_WRITE|IBV_ACCESS_REMOTE_WRITE) = mr",
            "wr_id=0xabc, opcode=IBV_WR_RDMA_WRITE, send_flags=IBV_SEND_SIGNALED",
            &format!("remote_addr={address}, rkey={rkey})"),
            "wr_id=0xabc, status=IBV_WC_SUCCESS, opcode=IBV_WC_RDMA_WRITE",
            "ibv_destroy_qp(qp_num=",
        ] {
            rest = rest.split_once(words).unwrap_or_else(|| panic!("no {words} in {traced}")).1;
        }
    }
}

#[test]
fn a_long_trace_loses_no_line() {
    let line = "bw send -d soft0 --guest process -n 20000 -s 2 -l 16 -Q 16 --use-srq --trace";
    let trace = univerbs!("{line}").success().stderr;
    let count = |words| trace.matches(words).count();
    assert!(count("ibv_post_send(") >= 20000 && count("ibv_post_srq_recv(") >= 20000);
    assert_eq!((count("IBV_WC_RECV,"), count("wr_id=?")), (count("opcode=IBV_WR_SEND,"), 0));
}

#[test]
fn the_trace_of_a_linux_unikernel_has_its_system_calls_too() {
    let trace = univerbs!("run -d soft0 --trace ibv_devinfo").success().stderr;
    assert!(trace.contains("openat(") && trace.contains("ibv_query_port(port_num=1)"), "{trace}");
}

#[test]
fn the_status_shows_a_send_that_waits_for_a_receive() {
    let service = Service::start("-d soft0");
    let mut guest =
        start!("run @debug-probe --proxy {} --guest process -- no-receive", service.socket);
    guest.wait_for("ready");
    let qp = || service.status()["guests"][0]["qps"][0].clone();
    eventually("the SEND has been tried", || qp()["rnr_waits"].as_u64() > Some(0));
    let number = qp()["number"].as_u64().unwrap();
    let text = univerbs!("proxy --socket {} --status", service.socket).success().stdout;
    for words in [
        format!("QP {number:#x}: RC in RTS, to QP {number:#x} at LID"),
        "1 sends and 0 receives outstanding; 0 retries".into(),
        format!("a SEND of 24 bytes waits for a receive at QP {number:#x}"),
    ] {
        assert!(text.contains(&words), "{text}");
    }
    guest.signal(Signal::INT);
    guest.finish();
}

#[test]
fn the_status_lists_a_thousand_qps_also_through_a_worker() {
    for service in
        [Service::start("-d soft0"), Service::on(&Awkward::new(""), "--max-mappings 4096")]
    {
        let mut guest =
            start!("run @debug-probe --proxy {} --guest process -- many-qps", service.socket);
        guest.wait_for("ready");
        assert_eq!(service.status()["guests"][0]["qps"].as_array().unwrap().len(), 1000);
    }
}
