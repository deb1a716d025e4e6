//! host-hca against the habits of real providers.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use harness::*;
use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::*;
use kernel_verbs_abi::mailbox::Call;
use kernel_verbs_abi::submission::{Head, RECEIVE, SHARED_RECEIVE};
use kernel_verbs_abi::verbs::*;
/// One provider whose copy in `ibv_poll_cq` has a switch, and one whose copy has none.
const COPYING: [&str; 2] = ["as-mlx5,scatter,strict", "scatter-always,strict"];
const MESSAGE: [u8; 8] = *b"a letter";

/// A raw guest of a service on the awkward provider.
struct Setup {
    context: RawContext,
    guest: RawGuest,
    service: Service,
    provider: Awkward,
}

impl Setup {
    fn new(habits: &str) -> Self {
        let provider = Awkward::new(habits);
        let service = Service::on(&provider, "-d awkward0");
        let mut guest = RawGuest::greeted(&service.socket);
        let context = guest.open().unwrap();
        guest.ram.write_all_at(&MESSAGE, context.region.address).unwrap();
        Self { context, guest, service, provider }
    }

    fn call<C: Command>(&mut self, command: C) -> Result<C::Reply, Failure> {
        self.guest.call(self.context.handle, &command, &[])
    }

    fn qp(&mut self, srq: Handle) -> RawQp {
        self.guest.looped_qp(&self.context, QpType::RC, srq).unwrap()
    }

    fn registration(&mut self, length: u64, access: Access) -> (RegisterMemory, PageRun) {
        let run = self.guest.pages(length);
        (RegisterMemory { address: run.address, length, pd: self.context.pd, access }, run)
    }

    /// A new region, and an entry for its first 8 bytes.
    fn register(&mut self, length: u64, access: Access) -> (Handle, Sge) {
        let (command, run) = self.registration(length, access);
        let keys = self.guest.call(self.context.handle, &command, &[run]).unwrap();
        (keys.handle, Sge { address: run.address, length: 8, lkey: keys.lkey })
    }

    fn deregister(&mut self, object: Handle) -> Result<(), Failure> {
        self.call(Destroy { kind: ObjectKind::MR, object })
    }

    fn post_receive(&self, opcode: Opcode, queue: Handle, sge: Sge) {
        self.context.stage(Head { opcode, queue, count: 1, id: 1, ..Head::default() }, sge);
        self.context.ring.publish();
    }

    /// Sends [`MESSAGE`], and returns the status of its receive.
    fn send(&self, qp: RawQp) -> WcStatus {
        let head = Head { opcode: Opcode::SEND, ..self.context.write(qp) };
        self.context.stage(head, self.context.sge(8));
        let both = [(); 2].map(|()| self.guest.complete(&self.context).unwrap());
        both.iter().find(|wc| wc.id == 1).expect("the receive completes").status
    }

    /// Starts a registration that stalls, and returns the hypercall's number.
    fn stall(&mut self) -> u64 {
        let (command, run) = self.registration(Awkward::SLOW_BYTES, Access::LOCAL_WRITE);
        let (body, sequence) = (RawGuest::body(&command, &[run]), 1 << 40);
        self.guest.mailbox.write_body(0, &body);
        let (context, length) = (self.context.handle, body.len() as u64);
        self.guest.mailbox.post_call(Call {
            sequence,
            verb: Verb::REGISTER_MEMORY,
            context,
            length,
        });
        self.guest.ring_doorbell();
        self.service.process.wait_for("awkward0 stalls");
        sequence
    }
}

#[test]
fn a_small_message_reaches_the_guest() {
    for habits in COPYING {
        for access in [Access::LOCAL_WRITE, Access::all()] {
            let mut setup = Setup::new(habits);
            let (qp, (_, sge)) = (setup.qp(Handle::NONE), setup.register(4096, access));
            setup.post_receive(RECEIVE, qp.handle, sge);
            assert_eq!(setup.send(qp), WcStatus::SUCCESS, "{habits}");
            assert_eq!(setup.guest.read(sge.address), MESSAGE, "{habits}");
        }
    }
}

/// This shows that the tests here would notice a provider that follows a guest's address.
#[test]
fn a_provider_that_copies_under_a_trusted_name_kills_its_worker() {
    let mut setup = Setup::new("as-mlx5,scatter-always");
    let (qp, (_, sge)) = (setup.qp(Handle::NONE), setup.register(4096, Access::LOCAL_WRITE));
    setup.post_receive(RECEIVE, qp.handle, sge);
    setup
        .context
        .stage(Head { opcode: Opcode::SEND, ..setup.context.write(qp) }, setup.context.sge(8));
    setup.context.ring.publish();
    setup.guest.ring_doorbell();
    setup.service.process.wait_for("SIGSEGV");
}

#[test]
fn a_bad_entry_is_a_protection_error_and_changes_no_memory() {
    for habits in COPYING {
        let mut setup = Setup::new(habits);
        let (_, good) = setup.register(4096, Access::LOCAL_WRITE);
        let (_, read_only) = setup.register(4096, Access::empty());
        for sge in [
            read_only,
            Sge { lkey: good.lkey ^ 1, ..good },
            Sge { lkey: 0, ..good },
            Sge { address: good.address + 4092, ..good },
            Sge { address: good.address - 4, ..good },
            Sge { address: u64::MAX - 3, ..good },
            Sge { address: 8, ..good },
        ] {
            let pd = setup.context.pd;
            let srq = setup.call(CreateSrq { pd, max_wr: 4, max_sge: 1 }).unwrap();
            let [plain, sharing] = [Handle::NONE, srq].map(|srq| setup.qp(srq));
            for (opcode, queue, qp) in
                [(RECEIVE, plain.handle, plain), (SHARED_RECEIVE, srq, sharing)]
            {
                setup.post_receive(opcode, queue, sge);
                assert_eq!(setup.send(qp), WcStatus::LOCAL_PROTECTION_ERROR, "{habits}: {sge:x?}");
                assert_eq!(setup.call(QueryQp { qp: qp.handle }).unwrap().state, QpState::ERROR);
            }
            for opcode in [Opcode::READ, Opcode::FETCH_ADD] {
                let (qp, target) = (setup.qp(Handle::NONE), setup.context.region.address);
                let head = Head { opcode, target, ..setup.context.write(qp) };
                setup.context.ring.stage(&head, |payload| {
                    (0..head.operand_words()).for_each(|_| payload.word(0));
                    payload.sge(sge);
                });
                let status = setup.guest.complete(&setup.context).unwrap().status;
                assert_eq!(
                    status,
                    WcStatus::LOCAL_PROTECTION_ERROR,
                    "{habits}: {opcode}, {sge:x?}"
                );
            }
        }
        assert_eq!(setup.guest.read(good.address - 8), [0; 8 + 2 * 4096], "{habits}");
    }
}

#[test]
fn a_receive_whose_region_is_deregistered_changes_no_memory() {
    for habits in COPYING {
        let mut setup = Setup::new(habits);
        let (qp, (region, sge)) = (setup.qp(Handle::NONE), setup.register(4096, Access::all()));
        setup.post_receive(RECEIVE, qp.handle, sge);
        setup.deregister(region).unwrap();
        // This one would take over the addresses of the first, if they were free.
        let (_, other) = setup.register(4096, Access::all());
        assert_eq!(setup.send(qp), WcStatus::LOCAL_PROTECTION_ERROR, "{habits}");
        assert_eq!([sge, other].map(|sge| setup.guest.read(sge.address)), [[0; 8]; 2], "{habits}");
    }
}

#[test]
fn a_region_that_cannot_be_deregistered_stays_usable() {
    let mut setup = Setup::new("scatter-always,stuck");
    let qp = setup.qp(Handle::NONE);
    let (region, sge) = setup.register(Awkward::STUCK_BYTES, Access::all());
    assert!(matches!(setup.deregister(region), Err(Failure::Refused(Errno::EBUSY, _))));
    setup.post_receive(RECEIVE, qp.handle, sge);
    assert_eq!((setup.send(qp), setup.guest.read(sge.address)), (WcStatus::SUCCESS, MESSAGE));

    let object = setup.context.handle;
    setup.call(Destroy { kind: ObjectKind::CONTEXT, object }).unwrap();
    let status = setup.service.status();
    assert_eq!(status["device_objects"], 0, "{status}");
}

/// Under `strict`, a value that reached the provider would end the worker.
#[test]
fn an_attribute_out_of_range_is_refused_by_name() {
    use QpAttrMask as Mask;
    let mut setup = Setup::new("grh,strict");
    let good = setup.context.address;
    let (qp, pd, zero) = (setup.qp(Handle::NONE).handle, setup.context.pd, QpAttr::default());
    let assert_names = |outcome: Result<(), Failure>, name: &str| {
        let is_named =
            matches!(&outcome, Err(Failure::Refused(Errno::EINVAL, hint)) if hint.contains(name));
        assert!(is_named, "{name}: {outcome:?}");
    };
    for (name, mask, attr) in [
        ("state", Mask::STATE, QpAttr { state: QpState(7), ..zero }),
        ("current_state", Mask::CURRENT_STATE, QpAttr { current_state: QpState(200), ..zero }),
        ("port 0", Mask::PORT, zero),
        ("port 2", Mask::PORT, QpAttr { port: 2, ..zero }),
        ("pkey_index", Mask::PKEY_INDEX, QpAttr { pkey_index: 2, ..zero }),
        ("path_mtu", Mask::PATH_MTU, QpAttr { path_mtu: Mtu(6), ..zero }),
        ("timeout", Mask::TIMEOUT, QpAttr { timeout: 32, ..zero }),
        ("min_rnr_timer", Mask::MIN_RNR_TIMER, QpAttr { min_rnr_timer: 32, ..zero }),
        ("retry_count", Mask::RETRY_COUNT, QpAttr { retry_count: 8, ..zero }),
        ("rnr_retry", Mask::RNR_RETRY, QpAttr { rnr_retry: 8, ..zero }),
        ("dest_qpn", Mask::DEST_QPN, QpAttr { dest_qpn: 1 << 24, ..zero }),
        ("max_rd_atomic", Mask::MAX_RD_ATOMIC, QpAttr { max_rd_atomic: 129, ..zero }),
        (
            "max_dest_rd_atomic",
            Mask::MAX_DEST_RD_ATOMIC,
            QpAttr { max_dest_rd_atomic: 129, ..zero },
        ),
    ] {
        assert_names(setup.call(ModifyQp { qp, mask, attr }), name);
    }
    for (name, address) in [
        ("sl", AddressAttr { sl: 16, ..good }),
        ("static_rate", AddressAttr { static_rate: 32, ..good }),
        ("src_path_bits", AddressAttr { src_path_bits: 128, ..good }),
        ("sgid_index", AddressAttr { sgid_index: 1, ..good }),
        ("flow_label", AddressAttr { flow_label: 1 << 20, ..good }),
        ("requires a GRH", AddressAttr { is_global: 0, ..good }),
    ] {
        assert_names(setup.call(CreateAh { pd, address }).map(drop), name);
        let attr = QpAttr { address, ..zero };
        assert_names(setup.call(ModifyQp { qp, mask: Mask::ADDRESS, attr }), name);
    }
    assert_names(setup.call(QueryGid { port: 1, index: 1 }).map(drop), "GID index");
    assert_names(setup.call(QueryPkey { port: 1, index: u32::MAX }).map(drop), "P_Key index");
    let srq = setup.call(CreateSrq { pd, max_wr: 4, max_sge: 1 }).unwrap();
    assert_names(setup.call(SetSrqLimit { srq, limit: 5 }), "limit");
}

#[test]
fn posts_and_polls_go_on_during_a_slow_verb() {
    let mut setup = Setup::new("as-mlx5,slow");
    let (qp, (_, sge)) = (setup.qp(Handle::NONE), setup.register(4096, Access::LOCAL_WRITE));
    let call = setup.stall();
    for _ in 0..100 {
        setup.post_receive(RECEIVE, qp.handle, sge);
        assert_eq!(setup.send(qp), WcStatus::SUCCESS);
    }
    assert_eq!(setup.guest.mailbox.reply_to(call), None);
    let has_announced_sleep = || setup.guest.mailbox.proxy_sleep().load(Relaxed) != 0;
    eventually("the proxy sleeps", has_announced_sleep);
    setup.provider.resume();
    let reply = setup.guest.wait(|| setup.guest.mailbox.reply_to(call));
    assert_eq!(reply, Ok((Errno(0), size_of::<Keys>())));
}

#[test]
fn a_guest_is_detached_only_once_its_slow_verb_has_ended() {
    let mut setup = Setup::new("slow");
    setup.stall();
    setup.context.stage(Head::default(), Sge::default());
    setup.context.ring.publish();
    setup.guest.ring_doorbell();
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert!(!setup.guest.mailbox.is_lost());
    setup.provider.resume();
    let ending = setup.guest.wait(|| None::<()>);
    assert!(
        matches!(&ending, Err(Failure::Detached(why)) if why.contains("broke the protocol")),
        "{ending:?}"
    );
}

#[test]
fn idle_and_busy_guests_are_told_when_their_device_goes() {
    let setup = Setup::new("removal");
    let mut busy =
        spawn(&mut setup.provider.command("bw write --run_infinitely -D 1 --guest process"));
    busy.wait_for(" 65536 ");
    setup.provider.remove();
    busy.finish().fails(1, "gone");
    let ending = setup.guest.wait(|| None::<()>);
    assert!(matches!(&ending, Err(Failure::Detached(why)) if why.contains("gone")), "{ending:?}");
}

#[test]
fn benchmarks_work_with_a_demanded_grh_neighbour_look_ups_and_little_inline_room() {
    let provider = Awkward::new("grh,neighbour,little-inline,scatter-always");
    for line in
        ["lat send -s 64", "lat send -c UD", "lat write -s 200", "lat atomic", "bw read -s 16"]
    {
        let line = format!("{line} -d awkward0 -n 100 --verify --guests 2 --guest process");
        run(&mut provider.command(&line)).success();
    }
}

#[test]
fn an_unsuitable_device_is_refused_by_name_and_never_the_default() {
    for (habits, reason) in
        [("iwarp", "iWARP"), ("efa", "EFA"), ("as-vmw_pvrdma", "guest's address")]
    {
        let provider = Awkward::new(habits);
        let univerbs = |line| run(&mut provider.command(line));
        univerbs("lat send -d awkward0").fails(2, "awkward0 is refused").fails(2, reason);
        assert!(univerbs("lat send -n 5 --guest process").success().stdout.contains("soft0"));
        let [refused, soft] = [0, 1]
            .map(|index| univerbs("devices --json").success().json()["devices"][index].clone());
        assert!(refused["refused"].as_str().unwrap().contains(reason), "{refused}");
        assert_eq!([&refused["default"], &soft["default"]], [false, true]);
        for line in ["devices", "doctor"] {
            let printed = univerbs(line).stdout;
            assert!(printed.contains("refused: ") && printed.contains(reason), "{printed}");
        }
    }
}

#[test]
fn the_doctor_tests_a_device() {
    let report = run(&mut Awkward::new(Awkward::MLX5).command("doctor --test")).success().stdout;
    let listed = univerbs!("run @conformance-guest -d soft0 --guest process -- --list").success();
    let summary = format!("conformance: {0} of {0} tests passed", listed.stdout.lines().count());
    for words in [
        "provider mlx5",
        "vendor 0x2c9",
        &summary,
        "ok       bw write --verify",
        "All tests passed",
    ] {
        assert!(report.contains(words), "no {words:?} in {report}");
    }
}

#[test]
fn the_doctor_reports_each_crash_of_a_provider_and_goes_on() {
    // This provider follows the guest's address at the first small message of each test.
    let mut command =
        Awkward::new("as-mlx5,scatter-always").command("doctor --test --guest process");
    let report = run(&mut command).fails(1, "").stdout;
    let crashed = |what: &str| {
        let prefix = format!("FAULT    {what}");
        let lines =
            report.lines().filter(|line| line.starts_with(&prefix) && line.contains("SIGSEGV"));
        lines.collect::<BTreeSet<_>>().len()
    };
    assert_eq!([crashed("conformance"), crashed("lat send")], [10, 1], "{report}");
    assert!(report.contains("ok       bw write") && report.contains("bug report"), "{report}");
}

#[test]
#[ignore = "needs rxe"]
fn the_doctor_knows_rxe() {
    let report = univerbs!("doctor").stdout;
    assert!(report.contains("rxe0 has the provider rxe\n"), "{report}");
}
