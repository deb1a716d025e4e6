//! What a guest gets of the proxy's time, and of what all guests share.

use std::fs;
use std::process::Command;

use harness::*;
use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::*;
use kernel_verbs_abi::mailbox::BODY_BYTES;
use kernel_verbs_abi::submission::{Head, RECEIVE};
use kernel_verbs_abi::verbs::*;
use rustix::process::Signal;

use crate::misbehaviour::Rogue;

/// Stages `count` datagrams to the QP `to` at `address`, which carry `mark` as their immediate.
fn stage_datagrams(
    (guest, context): (&mut RawGuest, &RawContext),
    (address, to): (AddressAttr, RawQp),
    mark: u32,
    count: usize,
) {
    let qp = guest.looped_qp(context, QpType::UD, Handle::NONE).unwrap();
    let ah = guest.call(context.handle, &CreateAh { pd: context.pd, address }, &[]).unwrap();
    let head = Head {
        opcode: Opcode::SEND_WITH_IMMEDIATE,
        count: 1,
        queue: qp.handle,
        target: u64::from(ah.bits) | u64::from(to.number) << 32,
        immediate: mark,
        ..Head::default()
    };
    (0..count).for_each(|_| context.stage(head, context.sge(1)));
}

#[test]
fn more_contexts_buy_a_guest_no_more_turns() {
    const QUIET: u32 = 1;
    let service = Service::start("-d soft0");
    let [mut greedy, mut quiet] = [(); 2].map(|()| RawGuest::greeted(&service.socket));
    let (contexts, own) = ([(); 3].map(|()| greedy.open().unwrap()), quiet.open().unwrap());
    let witness = quiet.looped_qp(&own, QpType::UD, Handle::NONE).unwrap();
    let receive = Head { opcode: RECEIVE, count: 1, queue: witness.handle, ..Head::default() };
    (0..64).for_each(|_| own.stage(receive, own.sge(64)));
    own.ring.publish();
    for context in &contexts {
        stage_datagrams((&mut greedy, context), (own.address, witness), 0, 40);
    }
    stage_datagrams((&mut quiet, &own), (own.address, witness), QUIET, 1);

    // The proxy finds all four rings filled at once.
    service.process.signal(Signal::STOP);
    let state = || fs::read_to_string(format!("/proc/{}/status", service.process.id()));
    eventually("it is stopped", || state().unwrap().contains("T (stopped)"));
    contexts.iter().chain([&own]).for_each(|context| _ = context.ring.publish());
    service.process.signal(Signal::CONT);

    let ahead = (0..64).position(|_| quiet.complete(&own).unwrap().immediate == QUIET);
    assert!(ahead.is_some_and(|requests| requests <= 32), "{ahead:?}");
}

#[test]
fn a_drain_with_a_body_is_refused() {
    let service = Service::start("-d soft0");
    let mut guest = RawGuest::greeted(&service.socket);
    let outcome = guest.exchange(Verb::DRAIN, Handle::NONE, &[], BODY_BYTES as u64);
    assert!(matches!(outcome, Err(Failure::Refused(Errno::EINVAL, _))), "{outcome:?}");
}

#[test]
fn a_guest_that_has_used_up_its_multicast_groups_leaves_another_its_own() {
    let service = Service::start("-d soft0 --max-groups 20");
    let mut guests = Vec::new();
    for first in [0, 100_u128] {
        let mut guest = RawGuest::greeted(&service.socket);
        let context = guest.open().unwrap();
        let qps = [(); 2].map(|()| guest.looped_qp(&context, QpType::UD, Handle::NONE).unwrap());
        let mut join = |number: u128| {
            let gid = Gid((0xff << 120 | (first + number)).to_be_bytes());
            let qp = qps[number as usize % 2].handle;
            let membership = Membership { qp, gid, lid: 0xc000, reserved: 0 };
            guest.call(context.handle, &AttachMulticast { membership }, &[])
        };
        (0..20).try_for_each(&mut join).unwrap();
        let refusal = join(20);
        assert!(
            matches!(&refusal, Err(Failure::Refused(Errno::EDQUOT, hint)) if hint.contains("--max-groups")),
            "{refusal:?}"
        );
        guests.push(guest);
    }
}

/// It needs the lab for its control groups too.
#[test]
#[ignore = "needs rxe"]
fn pages_that_the_service_touches_first_are_charged_to_it_until_their_guest_leaves() {
    const BYTES: u64 = 8 << 20;
    let root = tempfile::tempdir().unwrap().keep();
    run(Command::new("mount").args(["-t", "cgroup2", "none"]).arg(&root)).success();
    fs::write(root.join("cgroup.subtree_control"), "+memory").unwrap();
    for device in ["soft0", "rxe0"] {
        let (service, group) = (Service::start(&format!("-d {device}")), root.join(device));
        fs::create_dir(&group).unwrap();
        fs::write(group.join("cgroup.procs"), service.process.id().to_string()).unwrap();
        let charged = || fs::read_to_string(group.join("memory.current")).unwrap().trim().parse();

        let rogue = Rogue::new(&service.socket);
        rogue.context.stage(rogue.write(), rogue.context.sge(BYTES as u32));
        assert_eq!(rogue.guest.complete(&rogue.context).unwrap().status, WcStatus::SUCCESS);
        let bytes: u64 = charged().unwrap();
        assert!((2 * BYTES..3 * BYTES).contains(&bytes), "{device}: {bytes}");
        drop(rogue);
        eventually("the charge ends", || charged().unwrap() < BYTES);
    }
}
