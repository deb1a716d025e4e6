//! Holds the code to `docs/abi.md`. Released images rely on every value here, so none may change.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use kernel_verbs_abi::addressing::*;
use kernel_verbs_abi::command::*;
use kernel_verbs_abi::mailbox::{
    Call, DataPath, Greeting, MAILBOX_BYTES, MAILBOX_LINES, Mailbox, ready_bit, ready_bit_of_stream,
};
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::sleep::{Activity, Sleeper};
use kernel_verbs_abi::submission::{self, Head};
use kernel_verbs_abi::verbs::*;
use kernel_verbs_abi::{Handle, RingMemory, completion};

const SPECIFICATION: &str = include_str!("../../../docs/abi.md");

fn assert_specified(rows: impl IntoIterator<Item = String>) {
    let missing: Vec<_> = rows.into_iter().filter(|row| !SPECIFICATION.contains(row)).collect();
    assert!(missing.is_empty(), "docs/abi.md lacks:\n{}", missing.join("\n"));
}

macro_rules! records {
    ($($name:ident: $($field:ident)*;)*) => {[$({
        let $name { $($field),* } = $name::default();
        let fields = [$(format!("{} {}:{}", std::mem::offset_of!($name, $field), stringify!($field), size_of_val(&$field))),*];
        format!("| `{}` | {} | {} |", stringify!($name), size_of::<$name>(), fields.join(", "))
    }),*]};
}

#[test]
fn every_record_has_its_specified_layout() {
    assert_specified(records! {
        PageRun: address pages;
        RingLocation: offset slots;
        Hello: version probe_address probe_value;
        Open: ring;
        OpenRing: ring;
        WatchCq: cq;
        Destroy: kind object;
        QueryPort: port;
        QueryGid: port index;
        QueryPkey: port index;
        RegisterMemory: address length pd access;
        Keys: handle lkey rkey;
        AllocWindow: pd;
        AllocType1Window: pd;
        SwapKeys: first second;
        CreateCq: depth ring;
        ResizeCq: cq depth ring;
        CreateQp: pd send_cq recv_cq srq capacity transport reserved;
        CreatedQp: handle number;
        ModifyQp: qp mask attr;
        QueryQp: qp;
        CreateSrq: pd max_wr max_sge;
        SetSrqLimit: srq limit;
        QuerySrq: srq;
        CreateAh: pd address;
        Membership: qp gid lid reserved;
        AttachMulticast: membership;
        DetachMulticast: membership;
        Event: kind subject object;
        JobAttr: rank size stream;
        OpenStream: stream;
        ReadStream: stream length;
        WriteStream: stream;
        CloseStream: stream;
        CmResolve: port;
        CmListen: backlog port reserved;
        CmQpAttr: id state;
        QpChange: mask attr;
        ConnParam: responder_resources initiator_depth retry_count rnr_retry;
        CmStep: id step qp param;
        CmNextEvent: id;
        CmEvent: kind status request peer_ip peer_port reserved;
        SocketAddress: ip port version;
        CmGetAddrInfo: passive;
        CmCreateId: port_space;
        CmBindAddr: id address;
        CmResolveAddr: id timeout_ms address;
        CmResolveRoute: id timeout_ms;
        CmListenOn: id backlog;
        CmQueryId: id;
        CmIdAttr: port_space local peer sgid dgid pkey port reserved;
        CmSetOption: id option value;
        CmJoinMulticast: id send_only group;
        CmLeaveMulticast: id group;
        CmGetEvent: id;
        CmEventRecord: kind status request peer qp_number qkey address param has_srq reserved;
        ResolvePath: port;
        PathRecord: address mtu reserved;
        GidEntry: gid kind;
        AddressAttr: dgid flow_label dlid is_global sgid_index hop_limit traffic_class sl
            src_path_bits static_rate port reserved;
        DeviceAttr: name firmware node_guid max_mr_size vendor_id vendor_part_id features max_qp
            max_qp_wr max_sge max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom
            max_qp_init_rd_atom max_mw max_mcast_grp max_mcast_qp_attach max_ah max_srq max_srq_wr
            max_srq_sge port_count reserved;
        PortAttr: max_message_size gid_table_len pkey_table_len lid sm_lid state max_mtu active_mtu
            link_layer lmc subnet_timeout active_width active_speed physical_state has_paths;
        QpCapacity: max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data;
        QpAttr: address access qkey rq_psn sq_psn dest_qpn pkey_index state current_state path_mtu
            port timeout retry_count rnr_retry min_rnr_timer max_rd_atomic max_dest_rd_atomic
            notify_sq_drained sq_draining reserved;
        SrqAttr: max_wr max_sge limit;
    });
}

#[test]
fn every_hypercall_has_its_specified_number() {
    let verbs = (1..).map(Verb).take_while(|verb| verb.phrase() != "unknown");
    assert_specified(verbs.map(|verb| format!("| {} | `{verb:?}` |", verb.0)));
}

/// The words that `write` leaves in `bytes` of zeroed memory, each with its offset.
fn written(bytes: usize, write: impl FnOnce(NonNull<u8>)) -> Vec<(usize, u64)> {
    let mut words = vec![0_u64; bytes / 8];
    write(NonNull::from(&mut words[..]).cast());
    (0..).step_by(8).zip(words).filter(|&(_, word)| word != 0).collect()
}

#[test]
fn the_mailbox_has_each_word_in_its_place() {
    let found = written(MAILBOX_BYTES, |start| {
        // SAFETY: the memory has the mailbox's size, and outlives the view.
        let mailbox = Mailbox::new(unsafe { SharedLines::new(start, MAILBOX_LINES) });
        mailbox.greet(Greeting {
            oldest_version: 1,
            newest_version: 2,
            data_path: DataPath::HYPERCALL,
        });
        mailbox.declare_lost("!");
        let words = [
            mailbox.stop_requested(),
            mailbox.notices(),
            mailbox.closed_streams(),
            mailbox.spin_nanoseconds(),
            mailbox.backlog_requests(),
            mailbox.stopped_ticks(),
            mailbox.is_traced(),
        ];
        (3..)
            .zip(words)
            .for_each(|(value, word)| word.store(value, std::sync::atomic::Ordering::Relaxed));
        Sleeper::new().announce(mailbox.proxy_sleep(), Activity::CALL);
        Sleeper::new().announce(mailbox.guest_sleep(), Activity::NOTICE);
        mailbox.post_call(Call {
            sequence: 8,
            verb: Verb::OPEN,
            context: Handle { bits: 9 },
            length: 10,
        });
        mailbox.post_reply(11, Errno::EINVAL, b"?");
    });
    let greeting = [(0, u64::from_le_bytes(*b"univerbs")), (8, 1), (16, 2), (24, 1)];
    let status = [
        (128, 2),
        (136, 3),
        (144, 4),
        (152, 5),
        (160, 6),
        (168, 8),
        (176, 9),
        (256, 0x1_0001),
        (384, 0x1_0020),
    ];
    let call =
        [(512, 8), (520, 0x9_0000_0004), (528, 10), (536, 7), (640, 11), (648, 22), (656, 1)];
    assert_eq!(found, [&greeting[..], &status, &call, &[(1024, 0x21), (4096, 0x3f)]].concat());
}

#[test]
fn ready_bits_have_their_places_and_are_new_only_once() {
    let bits =
        [ready_bit(Handle { bits: 0x10_0001 }, Handle { bits: 0x20_0003 }), ready_bit_of_stream(1)];
    let found = written(MAILBOX_BYTES, |start| {
        // SAFETY: the memory has the mailbox's size, and outlives the view.
        let mailbox = Mailbox::new(unsafe { SharedLines::new(start, MAILBOX_LINES) });
        assert_eq!(bits.map(|bit| mailbox.mark_ready(bit)), [true; 2]);
        assert_eq!(bits.map(|bit| mailbox.mark_ready(bit)), [false; 2]);
    });
    assert_eq!(found, [(768, 1 << 16), (792, 1 << 63), (2176, 8), (4088, 1 << 62)]);
}

#[test]
fn a_request_has_each_field_in_its_place() {
    let found = written(512, |start| {
        // SAFETY: the memory holds the control lines and four more, and outlives the view.
        let producer =
            submission::Producer::new(unsafe { RingMemory::<SharedLines>::at(start, 4) });
        let (opcode, flags, queue) = (Opcode::READ, SendFlags::SIGNALLED, Handle { bits: 7 });
        let head =
            Head { opcode, flags, count: 3, queue, id: 8, target: 9, key: 10, immediate: 11 };
        let sge = Sge { address: 12, length: 13, lkey: 14 };
        producer.write(&head, |payload| (0..3).for_each(|_| payload.sge(sge)), true);
    });
    let entry = 0xe_0000_000d;
    let words = [0x7_000c_4401, 8, 9, 0xb_0000_000a, 12, entry, 12, entry, 1, 12, entry];
    assert_eq!(found, (256..).step_by(8).zip(words).collect::<Vec<_>>());
}

#[test]
fn a_completion_has_each_field_in_its_place() {
    let wc = WorkCompletion {
        id: 1,
        status: WcStatus::SUCCESS,
        opcode: WcOpcode::RECEIVE,
        flags: WcFlags::GRH,
        sl: 2,
        byte_len: 3,
        immediate: 4,
        vendor_error: 0,
        qp_number: 5,
        source_qp: 6,
        slid: 7,
        pkey_index: 8,
        dlid_path_bits: 9,
    };
    let found = written(320, |start| {
        // SAFETY: the memory holds the control lines and one more, and outlives the views.
        let memory = unsafe { RingMemory::<SharedLines>::at(start, 1) };
        let mut producer = completion::Producer::new(memory);
        producer.push(completion::Entry::new(&wc));
        producer.set_flags(completion::RingFlags::OVERRUN);
        assert_eq!(completion::Consumer::new(memory).take().map(|entry| entry.unpack()), Some(wc));
    });
    let slot = [
        (256, 0x3_0180_0001),
        (264, 1),
        (272, 0x0200_0005_0000_0004),
        (280, 0x0008_0007_0900_0006),
    ];
    assert_eq!(found, [&[(0, 1), (128, 2)][..], &slot].concat());
}
