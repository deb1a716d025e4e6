//! Seeded sessions of nearly right hypercalls and slots, against a proxy with overflow checks.
//! `UNIVERBS_FUZZ_SESSIONS` makes the run longer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use harness::*;
use kernel_verbs_abi::Handle;
use kernel_verbs_abi::addressing::*;
use kernel_verbs_abi::command::*;
use kernel_verbs_abi::shared::Lines;
use kernel_verbs_abi::submission::{Head, RECEIVE, SHARED_RECEIVE};
use kernel_verbs_abi::verbs::*;
use univerbs_host_hca::HostHca;
use zerocopy::FromBytes;

const STEPS: usize = 300;
const EDGE_VALUES: [u32; 12] =
    [0, 1, 2, 7, 31, 255, 4095, 4096, 1 << 20, 1 << 31, u32::MAX - 1, u32::MAX];
const TRANSPORTS: [QpType; 3] = [QpType::RC, QpType::UC, QpType::UD];

#[derive(Debug, Default)]
struct Tally {
    answered: u64,
    refused: u64,
    slots: u64,
    successes: u64,
    detached: u64,
    /// The kinds of connection event that were taken.
    cm_events: BTreeSet<CmEventKind>,
}

struct Session<'a> {
    rng: Rng,
    context: RawContext,
    guest: RawGuest,
    /// All that was ever created, by kind. Some have been destroyed since.
    objects: Vec<(ObjectKind, Handle)>,
    qps: Vec<(RawQp, QpType)>,
    keys: Vec<u32>,
    tally: &'a mut Tally,
}

impl Session<'_> {
    fn pick(&mut self, kind: ObjectKind) -> Handle {
        let of_kind: Vec<_> = self.objects.iter().filter(|object| object.0 == kind).collect();
        self.rng.choice(of_kind).map_or(Handle::NONE, |object| object.1)
    }

    fn edge_value(&mut self) -> u32 {
        match self.rng.u8(..4) {
            0 => self.rng.u32(..),
            1 => self.rng.choice(&self.objects).map_or(0, |object| object.1.bits),
            _ => self.rng.choice(EDGE_VALUES).unwrap(),
        }
    }

    /// Sends `command`, one time in three with damage. A reply begins with the handle of `creates`.
    fn call<C: Command>(
        &mut self,
        command: C,
        runs: &[PageRun],
        creates: Option<ObjectKind>,
    ) -> Result<(), Failure> {
        self.send(C::VERB, RawGuest::body(&command, runs), creates)
    }

    fn call_with_name<C: Command>(
        &mut self,
        command: C,
        creates: Option<ObjectKind>,
    ) -> Result<(), Failure> {
        self.send(C::VERB, [RawGuest::body(&command, &[]), RawGuest::HOST.into()].concat(), creates)
    }

    fn send(
        &mut self,
        mut verb: Verb,
        mut body: Vec<u8>,
        creates: Option<ObjectKind>,
    ) -> Result<(), Failure> {
        match self.rng.u8(..18) {
            0 => body.truncate(self.rng.usize(..=body.len())),
            1 => verb = Verb(self.rng.u32(..48)),
            2 => body.iter_mut().for_each(|byte| *byte = self.rng.u8(..)),
            3..6 if body.len() >= 4 => {
                let at = self.rng.usize(..body.len() / 4) * 4;
                body[at..at + 4].copy_from_slice(&self.edge_value().to_le_bytes());
            }
            _ => {}
        }
        match self.guest.exchange(verb, self.context.handle, &body, body.len() as u64) {
            Ok(reply) => {
                self.tally.answered += 1;
                // Both kinds of event record start with the same three fields.
                if let (Verb::CM_NEXT_EVENT | Verb::CM_GET_EVENT, Ok((event, _))) =
                    (verb, CmEvent::read_from_prefix(&reply))
                {
                    self.objects.extend(
                        (event.request != Handle::NONE)
                            .then_some((ObjectKind::CM_ID, event.request)),
                    );
                    self.tally.cm_events.insert(event.kind);
                }
                self.objects
                    .extend(creates.zip(Handle::read_from_prefix(&reply).ok().map(|read| read.0)));
                self.keys.extend(Keys::read_from_bytes(&reply).ok().map(|keys| keys.rkey));
            }
            Err(Failure::Refused(..)) => self.tally.refused += 1,
            Err(detached) => return Err(detached),
        }
        Ok(())
    }

    fn hypercall(&mut self) -> Result<(), Failure> {
        use ObjectKind as Kind;
        let [pd, cq, qp, srq] =
            [Kind::PD, Kind::CQ, Kind::QP, Kind::SRQ].map(|kind| self.pick(kind));
        let (small, address) = (self.rng.u32(1..40), self.context.address);
        let (ring, page) = (RingLocation { offset: 0, slots: 32 }, [self.guest.pages(4096)]);
        let membership =
            Membership { qp, gid: Gid([0xff; 16]), lid: 0xc000 + small as u16 % 2, reserved: 0 };
        match self.rng.u8(..16) {
            0 => self.call(AllocPd {}, &[], Some(Kind::PD)),
            1 => {
                let register = RegisterMemory {
                    address: self.context.region.address,
                    length: 8192,
                    pd,
                    access: Access::all(),
                };
                self.call(
                    register,
                    &[PageRun { address: RawGuest::HIGH, pages: 1 }, page[0]],
                    Some(Kind::MR),
                )
            }
            2 => match self.rng.u8(..4) {
                0 => {
                    let [first, second] = [Kind::MR; 2].map(|kind| self.pick(kind));
                    self.call(SwapKeys { first, second }, &[], None)
                }
                1 => self.call(AllocType1Window { pd }, &[], Some(Kind::MW)),
                _ => self.call(AllocWindow { pd }, &[], Some(Kind::MW)),
            },
            3 => self.call(CreateCq { depth: small, ring }, &page, Some(Kind::CQ)),
            4 => self.call(ResizeCq { cq, depth: small, ring }, &page, None),
            5 => {
                let capacity = QpCapacity {
                    max_send_wr: small,
                    max_recv_wr: small,
                    max_send_sge: 2,
                    max_recv_sge: 2,
                    max_inline_data: 8,
                };
                let transport = self.rng.choice(TRANSPORTS).unwrap();
                self.call(
                    CreateQp {
                        pd,
                        send_cq: cq,
                        recv_cq: cq,
                        srq,
                        capacity,
                        transport,
                        reserved: [0; 3],
                    },
                    &[],
                    Some(Kind::QP),
                )
            }
            6 => {
                let attr = QpAttr {
                    state: QpState(self.rng.u8(..8)),
                    address,
                    port: 1,
                    notify_sq_drained: 1,
                    ..Default::default()
                };
                let more =
                    QpAttrMask::from_bits_truncate(self.rng.choice([0, 0, 4, 0x38, 0x70]).unwrap());
                self.call(ModifyQp { qp, mask: QpAttrMask::STATE | more, attr }, &[], None)
            }
            7 => self.call(CreateSrq { pd, max_wr: 64 * small, max_sge: 4 }, &[], Some(Kind::SRQ)),
            8 => self.call(SetSrqLimit { srq, limit: small }, &[], None),
            9 => self.call(CreateAh { pd, address }, &[], Some(Kind::AH)),
            10 => self.call(AttachMulticast { membership }, &[], None),
            11 => self.call(DetachMulticast { membership }, &[], None),
            12 => self.call(Open { ring }, &page, Some(Kind::CONTEXT)),
            13 => self.call(NextEvent {}, &[], None),
            14 => {
                let (kind, object) = *self.rng.choice(&self.objects).unwrap();
                self.call(Destroy { kind, object }, &[], None)
            }
            _ => self.add_qp(),
        }
    }

    fn connect(&mut self) -> Result<(), Failure> {
        let (id, qp, port) =
            (self.pick(ObjectKind::CM_ID), self.pick(ObjectKind::QP), self.rng.u16(1..3));
        let (step, state) =
            (Step(self.rng.choice([1, 1, 2, 2, 3, 4, 4, 5]).unwrap()), self.rng.u32(1..4));
        let address = SocketAddr::from(([127, 0, 0, 1], self.rng.u16(..3))).into();
        let group = SocketAddr::new(RawGuest::GROUP, 0).into();
        let (small, timeout_ms) = (self.rng.u32(..2), 1);
        match self.rng.u8(..40) {
            0 => self.call_with_name(
                CmListen { backlog: 2, port, reserved: 0 },
                Some(ObjectKind::CM_ID),
            ),
            1 => self.call_with_name(CmResolve { port }, Some(ObjectKind::CM_ID)),
            2 => self.call_with_name(ResolvePath { port: 1 }, None),
            3 => self.call(CmQpAttr { id, state }, &[], None),
            4 => self.call_with_name(CmGetAddrInfo { passive: small }, None),
            5 => {
                let port_space = self.rng.choice([PortSpace::TCP, PortSpace::UDP]).unwrap();
                self.call(CmCreateId { port_space }, &[], Some(ObjectKind::CM_ID))
            }
            6 => self.call(CmQueryId { id }, &[], None),
            7 => {
                let option = CmOption(self.rng.u32(..4));
                self.call(CmSetOption { id, option, value: small }, &[], None)
            }
            8..10 => self.call(CmBindAddr { id, address }, &[], None),
            10..12 => self.call(CmListenOn { id, backlog: small }, &[], None),
            12..14 => self.call(CmResolveAddr { id, timeout_ms, address }, &[], None),
            14..16 => self.call(CmResolveRoute { id, timeout_ms }, &[], None),
            16 => self.call(CmJoinMulticast { id, send_only: small, group }, &[], None),
            17 => self.call(CmLeaveMulticast { id, group }, &[], None),
            18..23 => self.call(CmNextEvent { id }, &[], None),
            23..28 => self.call(CmGetEvent { id }, &[], None),
            // Chance alone hardly ever finds this order of calls.
            28 => {
                let port_space = PortSpace::UDP;
                self.call(CmCreateId { port_space }, &[], Some(ObjectKind::CM_ID))?;
                let id = self.objects.last().map_or(id, |&(_, newest)| newest);
                self.call(CmResolveAddr { id, timeout_ms, address: group }, &[], None)?;
                self.call(CmJoinMulticast { id, send_only: small, group }, &[], None)?;
                (0..2).try_for_each(|_| self.call(CmGetEvent { id }, &[], None))
            }
            _ => self.call(CmStep { id, step, qp, param: ConnParam::default() }, &[], None),
        }
    }

    fn add_qp(&mut self) -> Result<(), Failure> {
        let transport = self.rng.choice(TRANSPORTS).unwrap();
        let srq = if self.rng.u8(..4) == 0 { self.pick(ObjectKind::SRQ) } else { Handle::NONE };
        match self.guest.looped_qp(&self.context, transport, srq) {
            Ok(qp) => {
                self.qps.push((qp, transport));
                self.objects.push((ObjectKind::QP, qp.handle));
            }
            Err(Failure::Refused(..)) => {}
            Err(detached) => return Err(detached),
        }
        Ok(())
    }

    fn request(&mut self) {
        let Some(&(qp, transport)) = self.qps.iter().rev().nth(self.rng.usize(..2)) else {
            return;
        };
        let opcodes: Vec<_> = (0..10)
            .map(Opcode)
            .filter(|opcode| opcode.runs_on(transport))
            .chain([RECEIVE; 3])
            .collect();
        let mut head = Head {
            opcode: self.rng.choice(opcodes).unwrap(),
            count: self.rng.u32(..4),
            ..self.context.write(qp)
        };
        let [ah, srq, window, region] =
            [ObjectKind::AH, ObjectKind::SRQ, ObjectKind::MW, ObjectKind::MR]
                .map(|kind| self.pick(kind));
        head.immediate = *self.rng.choice(&self.keys).unwrap();
        if head.opcode == RECEIVE && srq != Handle::NONE && self.rng.bool() {
            (head.opcode, head.queue) = (SHARED_RECEIVE, srq);
        } else if transport == QpType::UD {
            (head.target, head.key) = (u64::from(ah.bits) | u64::from(qp.number) << 32, 0);
        } else if head.opcode.is_atomic() {
            head.count = 1;
        } else if head.opcode == Opcode::BIND_WINDOW && window == Handle::NONE {
            return;
        }
        let mut words = vec![u64::from(window.bits) | u64::from(region.bits) << 32, 64];
        words.truncate(head.operand_words());
        for _ in 0..head.count {
            let length = if head.opcode.is_atomic() {
                8
            } else {
                self.rng.choice([0, 1, 50, 5000, 200_000]).unwrap()
            };
            words.extend([
                self.context.region.address,
                length | u64::from(self.context.keys.lkey) << 32,
            ]);
        }
        match self.rng.u8(..60) {
            0 => head.key = *self.rng.choice(&self.keys).unwrap(),
            1 => head.target ^= u64::from(self.edge_value()) << (32 * self.rng.u8(..2)),
            2..5 if !words.is_empty() => {
                let at = self.rng.usize(..words.len());
                words[at] ^= u64::from(self.edge_value()) << (32 * self.rng.u8(..2));
            }
            5 => head.flags = SendFlags::from_bits_retain(self.rng.u8(..)),
            _ => {}
        }
        self.context.ring.stage(&head, |payload| words.iter().for_each(|&word| payload.word(word)));
        self.context.ring.publish();
        self.tally.slots += 1;
    }

    fn run(&mut self) -> Result<(), Failure> {
        for _ in 0..STEPS {
            match self.rng.u16(..600) {
                0 => {
                    let memory = [self.context.ring_memory, self.context.completion_memory]
                        [self.rng.usize(..2)];
                    let index = self.rng.u64(..STEPS as u64);
                    let lines = [memory.slots.line(index), memory.control.line(index)];
                    lines[self.rng.usize(..2)][self.rng.usize(..2)]
                        .store(self.rng.u64(..), Relaxed);
                }
                1..250 => self.request(),
                250..400 => self.connect()?,
                _ => self.hypercall()?,
            }
            while let Some(entry) = self.context.completions.take() {
                self.tally.successes += u64::from(entry.unpack().status == WcStatus::SUCCESS);
            }
        }
        self.guest.call(Handle::NONE, &Drain {}, &[])
    }
}

#[test]
fn no_session_makes_the_proxy_panic_hang_or_leak() {
    let tally = fuzz(&Spy::default(), 1);
    for kind in
        [CmEventKind::CONNECT_REQUEST, CmEventKind::UNREACHABLE, CmEventKind::MULTICAST_JOIN]
    {
        assert!(tally.cm_events.contains(&kind), "no session got as far as {kind:?}");
    }
}

/// The provider aborts at a value that should have been checked, and crashes at a guest's address.
#[test]
fn no_session_harms_a_provider() {
    if std::env::var_os("AWKWARD_HABITS").is_some() {
        let tally = fuzz(&Spy::on(Box::new(HostHca::open(Awkward::DEVICE).unwrap())), 8);
        return assert!(tally.cm_events.contains(&CmEventKind::ROUTE_RESOLVED));
    }
    // The loader reads its search path only at a program's start, so the test starts itself again.
    for habits in ["as-mlx5,scatter,round-up,strict", "scatter-always,little-inline,grh,strict"] {
        let mut test = std::process::Command::new(std::env::current_exe().unwrap());
        test.args(["--exact", "fuzz::no_session_harms_a_provider", "--nocapture"]);
        test.envs(Awkward::new(habits).environment()).env("MLX5_SCATTER_TO_CQE", "0");
        let finished = run(&mut test).success();
        assert!(finished.stdout.contains(" sessions: "), "{finished}");
    }
}

/// Runs one in `divisor` of the sessions.
#[allow(clippy::print_stdout, reason = "the test harness captures it")]
fn fuzz(spy: &Spy, divisor: u64) -> Tally {
    let sessions =
        std::env::var("UNIVERBS_FUZZ_SESSIONS").map_or(1000, |count| count.parse().unwrap());
    let (sessions, mut tally) = (sessions / divisor, Tally::default());
    for seed in 0..sessions {
        let mut guest = RawGuest::greeted(&spy.socket);
        let context = guest.open().unwrap();
        let ah = guest
            .call(context.handle, &CreateAh { pd: context.pd, address: context.address }, &[])
            .unwrap();
        let objects = vec![
            (ObjectKind::PD, context.pd),
            (ObjectKind::CQ, context.cq),
            (ObjectKind::MR, context.keys.handle),
            (ObjectKind::AH, ah),
        ];
        let keys = vec![context.keys.rkey];
        let mut session = Session {
            rng: Rng::with_seed(seed),
            context,
            guest,
            objects,
            qps: Vec::new(),
            keys,
            tally: &mut tally,
        };
        if session.add_qp().and_then(|()| session.run()).is_err() {
            session.tally.detached += 1;
        }
        drop(session);
        spy.assert_nothing_leaked();
        *spy.record() = Record::default();
    }
    println!("{sessions} sessions: {tally:?}");
    assert!(
        [tally.answered, tally.refused, tally.successes].iter().all(|&count| count > sessions)
            && tally.detached > 0
    );
    tally
}
