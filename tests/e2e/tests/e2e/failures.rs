//! What goes wrong around a run: each gives its cause and status 1 or 2.

use std::fs;

use harness::*;

#[test]
fn an_unknown_device() {
    univerbs!("lat write -d mlx9_9").fails(2, "no device \"mlx9_9\"");
}

#[test]
fn a_file_that_is_no_image() {
    univerbs!("run /etc/passwd").fails(2, "not an image built on hermit-app");
    univerbs!("run /dev/zero").fails(2, "not a regular file");
    univerbs!("run /nonexistent").fails(2, "No such file");
    let cut = tempfile::NamedTempFile::new().unwrap();
    fs::write(&cut, &fs::read(image("hello")).unwrap()[..8192]).unwrap();
    univerbs!("run {}", cut.path().display()).fails(2, "cannot run");
}

#[test]
fn too_little_guest_memory() {
    univerbs!("run @hello --memory 4M").fails(2, "too little memory");
    univerbs!("bw write -d soft0 -s 2M -q 64 --memory 64M").fails(2, "too little guest memory");
    univerbs!("run @verbs-probe -d soft0 --memory 32M -- register 67108864")
        .fails(1, "raise --memory");
}

#[test]
#[ignore = "needs rxe"]
fn an_rxe_port_that_is_down() {
    univerbs!("lat write -d rxe1").fails(1, "port 1 of rxe1 is down");
    univerbs!("run @ping-pong -d rxe1 --guest process").fails(1, "port 1 of rxe1 is down");
    assert!(univerbs!("doctor").success().stdout.contains("warning  device: rxe1 port 1 is down"));
    assert!(univerbs!("devices").success().stdout.contains("rxe0 (default)"));
}

#[test]
#[ignore = "needs rxe"]
fn too_little_locked_memory_for_rxe() {
    let user = OrdinaryUser::default();
    let (program, probe) = (user.install(binary()), user.install(image("verbs-probe")));
    let limited = |line: &str| {
        run(user.command("prlimit").arg("--memlock=1048576").arg(&program).args(line.split(' ')))
    };
    limited("bw write -d rxe0 -s 2M").fails(1, "too little locked memory");
    let refused = limited(&format!("run {} --guest process -- register 2097152", probe.display()));
    refused.fails(1, "reg_mr failed with ENOMEM").fails(1, "ulimit -l");
}

#[test]
fn each_creating_verb_fails_in_turn_and_nothing_leaks() {
    let spy = Spy::default();
    for (method, verb) in [
        ("alloc_pd", "alloc_pd"),
        ("register", "reg_mr"),
        ("alloc_window", "alloc_mw"),
        ("create_cq", "create_cq"),
        ("create_qp", "create_qp"),
        ("modify_qp", "modify_qp"),
        ("create_srq", "create_srq"),
        ("create_ah", "create_ah"),
        ("attach_multicast", "attach_mcast"),
    ] {
        spy.record().failing = method;
        univerbs!("run @verbs-probe --guest process --proxy {} -- one-of-each", spy.socket)
            .fails(1, &format!("{verb} failed with ENOMEM: the device was told to fail"));
        spy.assert_nothing_leaked();
    }
    spy.record().failing = "open";
    let refusal = RawGuest::greeted(&spy.socket).open().err();
    assert!(matches!(refusal, Some(Failure::Refused(..))), "{refusal:?}");
    spy.assert_nothing_leaked();
}
