//! The rules of a post, in the safe API and in the raw layer.
#![allow(unsafe_code)]

use alloc::vec::Vec;

use kernel_verbs::raw::{BadRequest, Data, RecvWr, SendWr, Target};
use kernel_verbs::*;

use crate::rig::*;

/// A raw QP that is its own peer, on 4 KiB of memory.
struct Raw {
    qp: raw::QueuePair,
    cq: raw::CompletionQueue,
    mr: raw::MemoryRegion,
    memory: *mut u8,
}

impl Raw {
    fn new(
        rig: &Rig,
        transport: QpType,
        access: Access,
        srq: Option<&raw::SharedReceiveQueue>,
    ) -> Result<Self> {
        let (cq, memory) = (
            raw::CompletionQueue::create(&rig.context, 64)?,
            alloc::vec![0; 4096].leak().as_mut_ptr(),
        );
        let mut init = raw::QpInit::new(transport, &cq, CAPACITY);
        (init.srq, init.sq_sig_all) = (srq, true);
        // SAFETY: the memory is leaked, and reached only through the pointer.
        let mr = unsafe { raw::MemoryRegion::register(&rig.pd, memory, 4096, access) }?;
        Ok(Self { qp: raw::QueuePair::create(&rig.pd, &init)?, cq, mr, memory })
    }

    fn connect(self, rig: &Rig) -> Result<Self> {
        use QpAttrMask as Mask;
        let attr = QpAttr {
            address: rig.port.own_address(),
            access: Access::REMOTE,
            dest_qpn: self.qp.number(),
            path_mtu: Mtu::B1024,
            port: rig.port.number,
            timeout: 18,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 12,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            ..QpAttr::default()
        };
        let path = Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        for (state, mask) in [
            (QpState::INIT, Mask::PORT | Mask::PKEY_INDEX | Mask::ACCESS),
            (QpState::RTR, path | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER),
            (
                QpState::RTS,
                Mask::SQ_PSN
                    | Mask::TIMEOUT
                    | Mask::RETRY_COUNT
                    | Mask::RNR_RETRY
                    | Mask::MAX_RD_ATOMIC,
            ),
        ] {
            self.qp.modify(&QpAttr { state, ..attr }, mask | Mask::STATE)?;
        }
        Ok(self)
    }

    fn post(&self, list: &[SendWr<'_>]) -> Result<(), BadRequest> {
        // SAFETY: requests name only the leaked memory of `Raw`, or regions. No reference to either exists.
        unsafe { self.qp.post_send(list) }
    }

    fn at(&self, offset: usize) -> Remote {
        Remote { address: self.mr.sge(offset, 0).address, rkey: self.mr.rkey() }
    }

    fn next(&self, rig: &Rig) -> (u64, WcStatus) {
        let mut wc = [WorkCompletion::default()];
        rig.context
            .wait_until(Wake::COMPLETION, TIMEOUT, || {
                (self.cq.poll(&mut wc) == Ok(1)).then_some(())
            })
            .unwrap();
        (wc[0].id, wc[0].status)
    }

    fn byte(&self, offset: usize) -> u8 {
        assert!(offset < 4096);
        // SAFETY: `memory` is a leaked block of 4,096 bytes, and the offset has just been checked.
        unsafe { self.memory.add(offset).read_volatile() }
    }
}

fn request<'a>(id: u64, opcode: Opcode, data: Data<'a>, target: Target<'a>) -> SendWr<'a> {
    let mut request = SendWr::new(opcode, data);
    (request.id, request.target) = (id, target);
    request
}

fn marks(buffers: Buffers) -> Vec<u8> {
    buffers.into_iter().map(|buffer| buffer[0]).collect()
}

const EVERYTHING: Access = Access::all();

tests! {
    fn a_list_stops_at_its_first_bad_request(rig) {
        let ((a, _b), region) = (rig.pair::<RC>()?, rig.pd.region(32, Access::REMOTE_ATOMIC)?);
        let add = |(mark, offset): (u8, usize)| Request::fetch_add(rig.filled(&[mark; 8]).unwrap(), region.remote(offset), 1).id(mark.into());
        let refusal = a.post_all([(1, 0), (2, 8), (3, 17), (4, 24)].map(add)).unwrap_err();
        assert_eq!((refusal.index, refusal.error, marks(refusal.buffers)), (2, PostError::BadAtomic, [3, 4].into()));
        (1..=2).for_each(|id| _ = returns(&rig.a, id, WcOpcode::FETCH_ADD));
        stays_empty(&rig.a);
        assert_eq!([0, 8, 16, 24].map(|offset| region.load_u64(offset)), [1, 1, 0, 0]);
    }

    fn a_raw_list_stops_at_its_first_bad_request(rig) {
        let raw = Raw::new(rig, QpType::RC, EVERYTHING, None)?;
        let write = |id, bytes| request(id, Opcode::WRITE, Data::Inline(bytes), Target::Memory(raw.at(id as usize)));
        let (first, last) = (write(1, &[1]), write(3, &[3]));
        assert_eq!(raw.post(&[first, last]), Err(BadRequest { index: 0, error: PostError::WrongState(QpState::RESET) }));
        // SAFETY: it names no memory.
        assert_eq!(unsafe { raw.qp.post_recv(&[RecvWr { id: 0, sges: &[] }]) }.unwrap_err().error, PostError::WrongState(QpState::RESET));

        let (raw, five) = (raw.connect(rig)?, [Sge::default(); 5]);
        let nowhere = Target::Memory(Remote::default());
        for (bad, error) in [
            (request(2, Opcode::WRITE, Data::Inline(&[0; 257]), nowhere), PostError::InlineTooLong { length: 257, max: 256 }),
            (request(2, Opcode::WRITE, Data::Registered(&five), nowhere), PostError::TooManyEntries { count: 5, max: 4 }),
            (request(2, Opcode::READ, Data::Inline(&[0]), nowhere), PostError::NotInlinable(Opcode::READ)),
            (request(2, Opcode::SEND, Data::Inline(&[0]), nowhere), PostError::WrongTarget(Opcode::SEND)),
            (request(2, Opcode(29), Data::Inline(&[0]), nowhere), PostError::Unsupported(Opcode(29), QpType::RC)),
        ] {
            assert_eq!(raw.post(&[first, bad, last]), Err(BadRequest { index: 1, error }));
            assert_eq!(raw.next(rig), (1, WcStatus::SUCCESS));
        }
        assert_eq!([1, 3].map(|offset| raw.byte(offset)), [1, 0]);
        let unreliable = Raw::new(rig, QpType::UC, EVERYTHING, None)?;
        let read = request(0, Opcode::READ, Data::Registered(&[]), nowhere);
        assert_eq!(unreliable.post(&[read]).unwrap_err().error, PostError::Unsupported(Opcode::READ, QpType::UC));
    }

    fn the_raw_layer_sends_through_a_shared_queue_and_a_window(rig) {
        let (srq, window) = (raw::SharedReceiveQueue::create(&rig.pd, 4, 2)?, raw::MemoryWindow::alloc(&rig.pd)?);
        let raw = Raw::new(rig, QpType::RC, EVERYTHING, Some(&srq))?.connect(rig)?;
        // SAFETY: requests name only the leaked memory of `Raw`, or regions. No reference to either exists.
        unsafe { srq.post_recv(&[RecvWr { id: 9, sges: &[raw.mr.sge(10, 1), raw.mr.sge(20, 1)] }]) }?;
        let start = Remote { rkey: window.next_rkey(), ..raw.at(100) };
        let bind = Target::Window { window: &window, region: &raw.mr, start, length: 8, access: Access::REMOTE_WRITE };
        raw.post(&[
            request(1, Opcode::BIND_WINDOW, Data::Registered(&[]), bind),
            request(2, Opcode::WRITE, Data::Inline(&[7, 8]), Target::Memory(start)),
        ])?;
        assert_eq!([raw.next(rig), raw.next(rig)], [(1, WcStatus::SUCCESS), (2, WcStatus::SUCCESS)]);
        raw.post(&[request(3, Opcode::SEND, Data::Registered(&[raw.mr.sge(100, 2)]), Target::None)])?;
        let mut ids = [raw.next(rig), raw.next(rig)];
        ids.sort();
        assert_eq!((ids, raw.byte(10), raw.byte(20)), ([(3, WcStatus::SUCCESS), (9, WcStatus::SUCCESS)], 7, 8));
        assert!(raw.mr.deregister().is_err(), "a window is bound to it");
        drop(window);
        raw.mr.deregister()?;
    }

    fn a_wrong_local_key_range_or_access(rig) {
        type Spoil = fn(Sge) -> Sge;
        let faults: [(Opcode, Spoil, WcStatus); 4] = [
            (Opcode::WRITE, |sge| Sge { lkey: sge.lkey ^ 1, ..sge }, rig.bad_local_key()),
            (Opcode::WRITE, |sge| Sge { lkey: 0, ..sge }, rig.bad_local_key()),
            (Opcode::WRITE, |sge| Sge { address: sge.address + 4090, ..sge }, WcStatus::LOCAL_PROTECTION_ERROR),
            (Opcode::READ, |sge| sge, WcStatus::LOCAL_PROTECTION_ERROR),
        ];
        for (opcode, spoil, status) in faults {
            let (raw, region) = (Raw::new(rig, QpType::RC, Access::empty(), None)?.connect(rig)?, rig.pd.region(8, Access::REMOTE)?);
            region.write(0, &[5; 8]);
            raw.post(&[request(1, opcode, Data::Registered(&[spoil(raw.mr.sge(0, 8))]), Target::Memory(region.remote(0)))])?;
            assert_eq!((raw.next(rig), raw.byte(0), region.load_u8(0)), ((1, status), 0, 5));
        }
        refused(Raw::new(rig, QpType::RC, Access::REMOTE_WRITE, None), Errno::EINVAL);
        refused(rig.pd.region(0, Access::empty()), Errno::EINVAL);
    }

    fn a_full_queue_refuses_and_recovers(rig) {
        let (a, b) = rig.pair::<RC>()?;
        (0..16).try_for_each(|id| b.post_receive(id, ()))?;
        let refusal = b.post_receive(16, rig.filled(&[9])?).unwrap_err();
        assert_eq!((refusal.error, marks(refusal.buffers)), (PostError::QueueFull(16), [9].into()));
        // None asks for a completion, so the last must give one unasked.
        (0..16).try_for_each(|id| a.post(Request::send(()).id(id).signalled(false)))?;
        assert_eq!((a.send_credits(), a.post(Request::send(())).unwrap_err().error), (0, PostError::QueueFull(16)));
        succeeds(&rig.a, 15, WcOpcode::SEND);
        assert_eq!(a.send_credits(), 16);
    }

    fn a_signalled_completion_returns_the_buffers_before_it(rig) {
        let ((a, _b), region) = (rig.pair::<RC>()?, rig.pd.region(1, Access::REMOTE_WRITE)?);
        for mark in 1..=3 {
            a.post(Request::write(rig.filled(&[mark])?, region.remote(0)).id(mark.into()).signalled(mark == 3))?;
        }
        assert_eq!((marks(succeeds(&rig.a, 3, WcOpcode::WRITE).take_buffers()), region.load_u8(0)), ([1, 2, 3].into(), 3));
    }

    fn sq_sig_all_signals_every_send(rig) {
        let mut signalling = config(&rig.a);
        signalling.sq_sig_all = true;
        let (a, _b) = rig.pair_of::<RC>([signalling, config(&rig.b)], |_| {})?;
        a.post_all((0..3).map(|id| Request::write((), Remote::default()).id(id).signalled(false)))?;
        (0..3).for_each(|id| _ = succeeds(&rig.a, id, WcOpcode::WRITE));
    }

    fn a_batch_longer_than_the_ring_goes_through(rig) {
        let (cq, region) = (rig.context.create_cq(1024)?, rig.pd.region(256, Access::REMOTE_WRITE)?);
        let mut deep = config(&cq);
        deep.capacity.max_send_wr = 500;
        let ((a, _b), bytes) = (rig.pair_of::<RC>([deep, config(&rig.b)], |_| {})?, pattern(3, 756));
        a.post_all((0..500).map(|index| Request::write(Inline(&bytes[index..][..256]), region.remote(0)).signalled(index == 499)))?;
        succeeds(&cq, 0, WcOpcode::WRITE);
        assert_eq!(contents(&region), bytes[499..755]);
    }

    fn a_batch_goes_out_although_a_verb_within_it_is_refused(rig) {
        let ((a, _b), long_name) = (rig.pair::<RC>()?, "a".repeat(1 << 20));
        time::sleep_until(MOMENT);
        let mut batch = a.batch();
        batch.post(Request::write((), Remote::default()))?;
        assert!(refused(rig.context.resolve(&long_name, 1, TIMEOUT), Errno::EINVAL).contains("do not fit"));
        drop(batch);
        succeeds(&rig.a, 0, WcOpcode::WRITE);
    }

    fn objects_of_another_context_are_refused(rig) {
        let (other, qp) = (Rig::new(rig.runtime)?, rig.datagram_qp(&rig.a)?);
        let ah = other.pd.create_ah(&rig.port.own_address())?;
        assert_eq!(qp.post(Request::send(()).to(&ah, qp.number(), QKEY)).unwrap_err().error, PostError::OtherContext);
        refused(rig.pd.create_qp::<RC>(&config(&other.a)), Errno::EINVAL);
    }

    fn posting_and_polling_allocate_nothing(rig) {
        let ((a, b), region) = (rig.pair::<RC>()?, rig.pd.region(64, Access::REMOTE)?);
        let (ud, ah) = (rig.datagram_qp(&rig.a)?, rig.pd.create_ah(&rig.port.own_address())?);
        let start = (rig.runtime.allocations)();
        let (shared, mut pool) = (SharedBuffer::from(rig.pd.buffer(8)?), rig.pd.buffers(4, 8)?);
        let before = (rig.runtime.allocations)();
        for _ in 0..50 {
            b.post_receive(0, [pool.pop().unwrap(), pool.pop().unwrap()])?;
            a.post(Request::send((&shared, region.slice(..8))).signalled(false))?;
            a.post(Request::write(Inline(b"inline"), region.remote(8)).signalled(false))?;
            a.post(Request::fetch_add(pool.pop().unwrap(), region.remote(16), 1))?;
            ud.post(Request::send(pool.pop().unwrap()).to(&ah, ud.number(), QKEY))?;
            assert!(a.post(Request::send(Inline(&[0; 300]))).is_err());
            for cq in [&rig.a, &rig.a, &rig.b] {
                pool.append(cq.wait(TIMEOUT)?.check()?.take_buffers());
            }
            assert!(rig.a.poll()?.is_none());
        }
        assert!(before > start, "the allocator counts");
        assert_eq!((rig.runtime.allocations)(), before);
    }
}
