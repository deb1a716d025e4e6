//! A guest that breaks every rule, beside one whose traffic is verified.

use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use harness::*;
use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::*;
use kernel_verbs_abi::shared::Lines;
use kernel_verbs_abi::submission::{Head, RESERVED_ID_BIT};
use kernel_verbs_abi::verbs::*;
use rustix::process::Signal;

use crate::{column, on_both_devices};

/// A guest with a context, and a QP that is its own peer.
pub struct Rogue {
    pub context: RawContext,
    pub qp: RawQp,
    pub guest: RawGuest,
}

impl Rogue {
    pub fn new(socket: &str) -> Self {
        let mut guest = RawGuest::greeted(socket);
        let context = guest.open().unwrap();
        Self { qp: guest.looped_qp(&context, QpType::RC, Handle::NONE).unwrap(), context, guest }
    }

    fn post(&self, head: Head, sge: Sge) -> Result<WcStatus, Failure> {
        self.context.stage(head, sge);
        self.guest.complete(&self.context).map(|wc| wc.status)
    }

    pub fn write(&self) -> Head {
        self.context.write(self.qp)
    }

    fn destroy(&mut self, kind: ObjectKind, object: Handle) -> Result<(), Failure> {
        self.guest.call(self.context.handle, &Destroy { kind, object }, &[])
    }
}

#[track_caller]
fn assert_detached<T: std::fmt::Debug>(outcome: Result<T, Failure>, cause: &str) {
    assert!(
        matches!(&outcome, Err(Failure::Detached(reason)) if reason.contains(cause)),
        "{outcome:?}"
    );
}

#[track_caller]
fn assert_refused(outcome: Result<(), Failure>, expected: Errno) {
    assert!(matches!(outcome, Err(Failure::Refused(errno, _)) if errno == expected), "{outcome:?}");
}

fn break_the_rings(socket: &str) {
    let rogue = Rogue::new(socket);
    rogue.context.ring_memory.slots.line(0)[0].store(77, SeqCst);
    assert_detached(rogue.guest.complete(&rogue.context), "malformed slot");

    let rogue = Rogue::new(socket);
    assert_detached(
        rogue.post(Head { count: 9000, ..rogue.write() }, Sge::default()),
        "malformed slot",
    );

    // The proxy looks at the consumer's index when a lap of the ring is full.
    let rogue = Rogue::new(socket);
    rogue.context.completion_memory.control.line(0)[0].store(1 << 40, SeqCst);
    let outcome = (0..1100).try_for_each(|count| {
        rogue.context.stage(rogue.write(), rogue.context.sge(1));
        rogue.context.ring.publish();
        rogue.guest.ring_doorbell();
        // Taking the completion would store a good index.
        rogue.guest.wait(|| rogue.context.completions.peek(count)).map(drop)
    });
    assert_detached(outcome, "BadIndex");

    let mut rogue = Rogue::new(socket);
    assert_detached(
        rogue.guest.exchange(Verb::DRAIN, Handle::NONE, &[], u64::MAX),
        "a hypercall of",
    );
    assert_detached(
        RawGuest::attach(socket, "").call(Handle::NONE, &AllocPd {}, &[]),
        "before the handshake",
    );
}

fn misuse_handles(socket: &str) {
    let mut rogue = Rogue::new(socket);
    let (pd, stale, write) = (rogue.context.pd, rogue.qp.handle, rogue.write());
    assert_refused(rogue.destroy(ObjectKind::PD, pd), Errno::EBUSY);
    assert_refused(rogue.destroy(ObjectKind::CQ, stale), Errno::ENOENT);
    // To a guest that has opened nothing, another's handles mean nothing.
    let foreign = Destroy { kind: ObjectKind::QP, object: stale };
    assert_refused(
        RawGuest::greeted(socket).call(rogue.context.handle, &foreign, &[]),
        Errno::ENOENT,
    );
    rogue.destroy(ObjectKind::QP, stale).unwrap();
    rogue.guest.looped_qp(&rogue.context, QpType::RC, Handle::NONE).unwrap();
    assert_refused(rogue.destroy(ObjectKind::QP, stale), Errno::ENOENT);
    assert_detached(rogue.post(write, rogue.context.sge(1)), "names no queue");

    let rogue = Rogue::new(socket);
    assert_detached(
        rogue.post(Head { id: RESERVED_ID_BIT, ..rogue.write() }, rogue.context.sge(1)),
        "reserved bit",
    );
}

fn misuse_keys_and_addresses(socket: &str) {
    const SECRET: [u8; 8] = *b"a secret";
    let other = Rogue::new(socket);
    let (start, Keys { lkey, rkey, .. }) = (other.context.region.address, other.context.keys);
    other.guest.ram.write_all_at(&SECRET, start).unwrap();
    let end = start + RawGuest::REGION_BYTES;
    // Both guests have their regions at one address, so only the key tells them apart.
    type Attempt<'a> = &'a dyn Fn(&mut Head, &mut Sge);
    let attempts: [Attempt<'_>; 8] = [
        &|head, _| (head.target, head.key) = (start, rkey),
        &|head, _| (head.opcode, head.target, head.key) = (Opcode::READ, start, rkey),
        &|_, sge| sge.lkey = lkey,
        &|head, _| head.target = end - 4,
        &|head, _| head.target = u64::MAX - 3,
        &|_, sge| sge.address = end - 4,
        &|_, sge| sge.address = u64::MAX - 3,
        &|_, sge| sge.length = u32::MAX,
    ];
    for (index, attempt) in attempts.iter().enumerate() {
        let rogue = Rogue::new(socket);
        let (mut head, mut sge) = (rogue.write(), rogue.context.sge(8));
        attempt(&mut head, &mut sge);
        assert!(
            rogue.post(head, sge).is_ok_and(|status| status != WcStatus::SUCCESS),
            "attempt {index}"
        );
        assert_eq!(
            [start, rogue.write().target].map(|address| rogue.guest.read(address)),
            [[0; 8]; 2]
        );
        assert_eq!(other.guest.read(start), SECRET);
    }
}

/// libibverbs would follow the address of an inline entry. Here the entry itself is the data.
fn name_a_host_address_inline(socket: &str, proxy: u32) {
    let maps = std::fs::read_to_string(format!("/proc/{proxy}/maps")).unwrap();
    let address = u64::from_str_radix(maps.split('-').next().unwrap(), 16).unwrap();
    let rogue = Rogue::new(socket);
    let head = Head { flags: SendFlags::SIGNALLED | SendFlags::INLINE, count: 16, ..rogue.write() };
    assert_eq!(rogue.post(head, Sge { address, length: 16, lkey: 0 }), Ok(WcStatus::SUCCESS));
    assert_eq!(rogue.guest.read(head.target), address.to_le_bytes());
    assert_detached(rogue.post(Head { count: 1000, ..head }, Sge::default()), "does not suit");
}

fn rewrite_published_slots(socket: &str) {
    let mut dice = fastrand::Rng::with_seed(6);
    for _ in 0..10 {
        let rogue = Rogue::new(socket);
        (0..256).for_each(|_| rogue.context.stage(rogue.write(), rogue.context.sge(64)));
        rogue.context.ring.publish();
        rogue.guest.ring_doorbell();
        for _ in 0..2000 {
            rogue.context.ring_memory.slots.line(dice.u64(..256))[dice.usize(..8)]
                .fetch_xor(1 << dice.u8(..64), Relaxed);
        }
        // Whatever the proxy has read, it either detaches the guest for it or goes on serving.
        let Rogue { mut guest, context, .. } = rogue;
        match guest.call(context.handle, &QueryPort { port: 1 }, &[]) {
            Ok(port) => assert_eq!(port.lid, context.address.dlid),
            outcome => assert_detached(outcome, "broke the protocol"),
        }
    }
}

fn free_memory_in_flight(socket: &str) {
    let mut rogue = Rogue::new(socket);
    (0..200).for_each(|_| rogue.context.stage(rogue.write(), rogue.context.sge(4 << 20)));
    rogue.context.ring.publish();
    let punch = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
    rustix::fs::fallocate(&rogue.guest.ram, punch, rogue.context.region.address, 1 << 20).unwrap();
    rogue.destroy(ObjectKind::MR, rogue.context.keys.handle).unwrap();
    let failed = |_| rogue.guest.complete(&rogue.context).unwrap().status != WcStatus::SUCCESS;
    assert!((0..200).any(failed));
}

on_both_devices! {
    fn a_misbehaving_guest_hurts_only_itself(device) {
        let service = Service::start(&format!("-d {device}"));
        let before = service.holdings();
        let mut witness = start!("lat send -s 3000 -n 100000000 -u 20 --latency_gap 1000 --verify --json --guest process --proxy {}", service.socket);
        let sends = || service.status()["guests"][0]["traffic"]["sends"].as_u64();
        eventually("the witness sends", || sends() > Some(0));
        break_the_rings(&service.socket);
        misuse_handles(&service.socket);
        misuse_keys_and_addresses(&service.socket);
        name_a_host_address_inline(&service.socket, service.process.id());
        rewrite_published_slots(&service.socket);
        free_memory_in_flight(&service.socket);
        let meanwhile = sends();
        eventually("the witness still sends", || sends() > meanwhile);
        witness.signal(Signal::INT);
        witness.wait_for("results");
        let report = witness.finish().fails(130, "").json();
        assert!(report["error"].is_null() && column(&report, "iterations")[0] > 0.0, "{report}");
        assert_eq!(service.holdings(), before);
    }
}
