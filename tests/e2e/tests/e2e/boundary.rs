//! The handshake, and the ranges of physical memory that a guest may name.

#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::time::Duration;

use harness::*;
use kernel_verbs_abi::command::{Hello, PageRun, RegisterMemory};
use kernel_verbs_abi::mailbox::{DataPath, Greeting};
use kernel_verbs_abi::shared::{Lines, SharedLines};
use kernel_verbs_abi::submission::{Head, RECEIVE};
use kernel_verbs_abi::verbs::*;
use kernel_verbs_abi::{Handle, VERSION};
use univerbs_proxy::Segment;
use univerbs_proxy::client::{Connection, GuestSpec};

/// A kernel whose heap is not the RAM that the proxy maps.
struct Stranger(RawGuest);

// SAFETY: only the test's thread uses it.
unsafe impl Sync for Stranger {}

// SAFETY: the guest is leaked. The address is wrong, but the handshake only reads there.
unsafe impl kernel_verbs::Platform for Stranger {
    fn mailbox(&self) -> NonNull<u8> {
        self.0.mailbox_start
    }

    fn ring_doorbell(&self) {
        self.0.ring_doorbell();
    }

    fn sleep(&self, _: Duration) {
        std::thread::yield_now();
    }

    fn physical_address(&self, _: usize) -> Option<u64> {
        Some(0)
    }
}

#[test]
fn a_failed_handshake_says_why() {
    let spy = Spy::default();
    let stranger: &Stranger =
        Box::leak(Box::new(Stranger(RawGuest::attach(&spy.socket, "stranger"))));
    let refusal = || kernel_verbs::attach(stranger).unwrap_err().to_string();
    assert!(refusal().contains("do not see the same memory"));
    stranger.0.mailbox.greet(Greeting {
        oldest_version: VERSION + 1,
        newest_version: VERSION + 2,
        data_path: DataPath::RING,
    });
    assert!(refusal().contains(&format!("the image has ABI version {VERSION}")));
    // SAFETY: it is the first line of the mailbox.
    unsafe { SharedLines::<1>::new(stranger.0.mailbox_start, 1) }.line(0)[0]
        .store(0, std::sync::atomic::Ordering::SeqCst);
    assert!(refusal().contains("no proxy has greeted"));

    let from_the_future = Hello { version: 99, ..Hello::default() };
    let reply = RawGuest::attach(&spy.socket, "").call(Handle::NONE, &from_the_future, &[]);
    assert!(matches!(reply, Err(Failure::Refused(Errno::EPROTO, _))), "{reply:?}");
    univerbs!("lat write --proxy /nonexistent").fails(1, "no proxy answers");
}

#[test]
fn only_ranges_inside_the_guests_ram_are_registered() {
    const HALF: u64 = RawGuest::HALF;
    const HIGH: u64 = RawGuest::HIGH;
    let spy = Spy::default();
    let mut guest = RawGuest::greeted(&spy.socket);
    let context = guest.open().unwrap();
    let mut register = |address, length, runs: &[(u64, u64)]| {
        let runs: Vec<_> =
            runs.iter().map(|&(address, pages)| PageRun { address, pages }).collect();
        match guest.call(
            context.handle,
            &RegisterMemory { address, length, pd: context.pd, access: Access::all() },
            &runs,
        ) {
            Ok(_) => None,
            Err(Failure::Refused(errno, _)) => Some(errno),
            Err(detached) => panic!("{detached:?}"),
        }
    };
    assert_eq!(register(0, 8192, &[(HIGH + HALF - 8192, 2)]), None);
    assert_eq!(register(4095, 2, &[(HALF - 4096, 1), (HIGH, 1)]), None);
    for outside in [
        (HALF - 4096, 2),
        (HALF, 2),
        (HIGH - 4096, 2),
        (HIGH + HALF - 4096, 2),
        (!4095, 2),
        (4096, u64::MAX),
        (4096, 1 << 52),
    ] {
        assert_eq!(register(0, 8192, &[outside]), Some(Errno::EFAULT), "{outside:x?}");
    }
    let aliases = [(0, HALF / 4096); 3];
    for (address, length, runs) in [
        (!4095, 8192, &[(0, 2)][..]),
        (0, u64::MAX, &[(0, 1)]),
        (0, 0, &[]),
        (0, 4097, &[(0, 1)]),
        (0, 1, &[(0, 2)]),
        (0, 1, &[(1, 1)]),
        (0, 3 * HALF, &aliases),
    ] {
        assert_eq!(
            register(address, length, runs),
            Some(Errno::EINVAL),
            "{length} bytes at {address:#x}"
        );
    }
}

#[test]
fn unsealed_or_short_memory_is_not_attached() {
    let service = Service::start("-d soft0");
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(1 << 20).unwrap();
    for (ram, cause) in [(unsealed, "sealed"), (sealed_ram(4096), "within the RAM's 4096 bytes")] {
        let spec = GuestSpec::new(
            "",
            ram.as_fd(),
            vec![Segment { address: 0, offset: 0, length: 1 << 20 }],
            DataPath::RING,
        );
        let refusal =
            Connection::open(service.socket.as_ref()).unwrap().attach(spec).err().unwrap();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}

/// An error that overtook the first request would free its buffer in flight.
#[test]
fn a_request_that_the_device_refuses_keeps_its_place() {
    let spy = Spy::default();
    spy.record().refusing = Some(2);
    let mut guest = RawGuest::greeted(&spy.socket);
    let context = guest.open().unwrap();
    let qp = guest.looped_qp(&context, QpType::RC, Handle::NONE).unwrap();
    for (id, length) in [(0, 8), (1, 1 << 20), (2, 8), (3, 8)] {
        context.stage(Head { id, ..context.write(qp) }, context.sge(length));
    }
    let statuses = [
        WcStatus::SUCCESS,
        WcStatus::FLUSHED,
        WcStatus::LOCAL_QP_OPERATION_ERROR,
        WcStatus::FLUSHED,
    ];
    for expected in (0..).zip(statuses) {
        assert_eq!(guest.complete(&context).map(|wc| (wc.id, wc.status)), Ok(expected));
    }
}

#[test]
fn a_receive_that_the_device_refuses_keeps_its_place_in_its_list() {
    let spy = Spy::default();
    spy.record().refusing = Some(1);
    let mut guest = RawGuest::greeted(&spy.socket);
    let context = guest.open().unwrap();
    let queue = guest.looped_qp(&context, QpType::RC, Handle::NONE).unwrap().handle;
    for id in 0..3 {
        let head = Head { opcode: RECEIVE, count: 1, queue, id, ..Head::default() };
        context.stage(head, context.sge(8));
    }
    let statuses = [WcStatus::FLUSHED, WcStatus::LOCAL_QP_OPERATION_ERROR, WcStatus::FLUSHED];
    for expected in (0..).zip(statuses) {
        assert_eq!(guest.complete(&context).map(|wc| (wc.id, wc.status)), Ok(expected));
    }
}
