//! Posting, straight through the provider's operations table.
//!
//! An entry with a bad key or range is not refused here, because its error must complete in order,
//! and the peer must see what it would see. The provider gets a stand-in with the same fault, whose
//! address and key are ours.

use std::ptr;

use univerbs_device::*;

use crate::HostHca;
use crate::ffi::verbs::{ibv_recv_wr, ibv_send_wr};
use crate::outstanding::{Destination, Queue};

type Checked<T = ()> = std::result::Result<T, Errno>;

/// A provider copies only what has come inside a completion, which is less than one packet.
const SINK_BYTES: usize = 64 << 10;

/// Reused, so that a post allocates nothing.
#[derive(Default)]
pub struct Scratch {
    requests: Vec<ibv_send_wr>,
    receives: Vec<ibv_recv_wr>,
    sges: Vec<Sge>,
    /// Where stand-ins point. Nothing reads what lands there.
    sink: Option<Mapping>,
}

/// Chains `requests`, and points each to its part of `sges`. `set` stores both pointers in a request,
/// and returns its number of entries. The pointers hold until either vector changes.
#[inline(always)]
fn link<R>(
    requests: &mut Vec<R>,
    sges: &mut Vec<Sge>,
    set: impl Fn(&mut R, *mut R, *const Sge) -> i32,
) -> *mut R {
    // Some providers read a request's first entry even if it has none, so one more follows the last.
    sges.push(Sge::default());
    let (first, count, mut entries) = (requests.as_mut_ptr(), requests.len(), sges.as_ptr());
    for index in 0..count {
        let next = if index + 1 < count { first.wrapping_add(index + 1) } else { ptr::null_mut() };
        // SAFETY: the index is inside the vector.
        let request = unsafe { &mut *first.add(index) };
        entries = entries.wrapping_add(set(request, next, entries) as usize);
    }
    first
}

fn outcome(code: Option<i32>) -> Checked {
    match code {
        Some(0) => Ok(()),
        Some(code) => Err(Errno(code.unsigned_abs())),
        None => Err(Errno::EOPNOTSUPP),
    }
}

impl HostHca {
    /// Checks `sges`, and appends what the provider gets for them. Returns how many that are.
    #[inline(always)]
    fn add_sges(&mut self, pd: PdId, sges: &[Sge], access: Access) -> Checked<i32> {
        let before = self.scratch.sges.len();
        // Some HCAs take a length of zero for 2 GiB.
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            let checked = match self.regions.find(pd, sge.lkey, access) {
                Some(region) if region.contains(sge.address, sge.length.into()) => {
                    region.translate(sge)
                }
                _ => self.stand_in(pd, sge, access)?,
            };
            self.scratch.sges.push(checked);
        }
        Ok((self.scratch.sges.len() - before) as i32)
    }

    /// Devices may tell a bad range from a bad key, so a good key stays.
    #[cold]
    fn stand_in(&mut self, pd: PdId, sge: &Sge, access: Access) -> Checked<Sge> {
        let sink = match &self.scratch.sink {
            Some(sink) => sink,
            None => {
                self.scratch.sink.insert(Mapping::zeroed(SINK_BYTES).map_err(|_| Errno::ENOMEM)?)
            }
        };
        let address = sink.as_ptr().expose_provenance() as u64;
        let lkey = match self.regions.find(pd, sge.lkey, access) {
            // A guest may have registered under the sink's address.
            Some(region) if !region.contains(address, 1) => region.provider_lkey,
            _ => {
                let (context, page) =
                    (self.pds[pd.index()].context, sink.slice(0, 1).ok_or(Errno::EFAULT)?);
                self.decoy_key(context, page).map_err(|error| error.errno)?
            }
        };
        Ok(Sge { address, length: sge.length, lkey })
    }

    /// The identifier that the provider gets for a request that writes to `targets`.
    #[inline(always)]
    fn track(&mut self, queue: Queue, pd: PdId, id: u64, targets: &[Sge]) -> Checked<u64> {
        if self.outstanding.is_none() { Ok(id) } else { self.track_targets(queue, pd, id, targets) }
    }

    #[inline(never)]
    fn track_targets(&mut self, queue: Queue, pd: PdId, id: u64, targets: &[Sge]) -> Checked<u64> {
        let destinations = targets.iter().filter(|sge| sge.length > 0).map(|sge| {
            let region = self.regions.find(pd, sge.lkey, Access::LOCAL_WRITE);
            let region = region.filter(|region| region.contains(sge.address, sge.length.into()));
            Destination { length: sge.length, view: region.and_then(|region| region.view.clone()) }
        });
        let destinations = destinations.collect();
        self.outstanding
            .as_mut()
            .map_or(Ok(id), |outstanding| outstanding.add(queue, id, destinations))
    }

    #[cold]
    fn withdraw(&mut self, queue: Queue, count: usize) {
        if let Some(outstanding) = &mut self.outstanding {
            outstanding.withdraw(queue, count);
        }
    }

    #[cold]
    fn set_bind(&mut self, qp: QpId, bind: &Bind, wr: &mut ibv_send_wr) -> Checked {
        let (window, region) =
            (&mut self.mws[bind.window.index()], &self.regions.table[bind.region.index()]);
        (wr.mw, wr.mr) = (window.verbs.as_ptr(), region.verbs.as_ptr());
        if wr.mw.is_null() || wr.mr.is_null() {
            return Err(Errno::EINVAL);
        }
        window.bound_through = Some(self.qps[qp.index()].number);
        (wr.mw_address, wr.mw_length) = match region.contains(bind.address, bind.length) {
            true => (bind.address, bind.length),
            // The device refuses this too, and none of its sums can wrap around to a good range.
            false => (region.iova, region.memory.len() as u64 + 1),
        };
        // The access travelled in place of an immediate, and rxe refuses a bind that has one.
        (wr.mw_rkey, wr.mw_access, wr.imm_data) = (bind.rkey, bind.access.bits(), 0);
        Ok(())
    }

    #[inline(always)]
    fn add_inline(&mut self, qp: QpId, bytes: &[u8], wr: &mut ibv_send_wr) -> Checked {
        let sge = match &mut self.qps[qp.index()].bounce {
            Some(bounce) if bytes.len() > bounce.provider_bytes => {
                wr.send_flags &= !u32::from(SendFlags::INLINE.bits());
                bounce.stage(bytes).ok_or(Errno::EINVAL)?
            }
            // The provider reads an inline address as a pointer of this process.
            _ => Sge {
                address: bytes.as_ptr().expose_provenance() as u64,
                length: bytes.len() as u32,
                lkey: 0,
            },
        };
        if !bytes.is_empty() {
            self.scratch.sges.push(sge);
            wr.num_sge = 1;
        }
        Ok(())
    }

    /// Appends what the provider gets for `request`, without its links.
    #[inline(always)]
    fn add_request(
        &mut self,
        qp: QpId,
        pd: PdId,
        request: &SendRequest,
        data: Data<'_>,
    ) -> Checked {
        let has_immediate =
            matches!(request.opcode, Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE);
        let mut wr = ibv_send_wr {
            opcode: request.opcode.0.into(),
            send_flags: request.flags.bits().into(),
            imm_data: if has_immediate { request.immediate.to_be() } else { request.immediate },
            ..Default::default()
        };
        match request.target {
            Target::None => {}
            Target::Memory { address, rkey } => wr.wr = [address, rkey.into(), 0, 0],
            Target::Atomic { address, rkey, compare_add, swap } => {
                wr.wr = [address, compare_add, swap, rkey.into()]
            }
            Target::Datagram { ah, qpn, qkey } => {
                let ah = self.ahs[ah.index()].as_ptr().expose_provenance() as u64;
                wr.wr = [ah, u64::from(qpn) | u64::from(qkey) << 32, 0, 0];
            }
            Target::Window(ref bind) => self.set_bind(qp, bind, &mut wr)?,
        }
        let mut targets: &[Sge] = &[];
        match data {
            Data::Inline(bytes) => self.add_inline(qp, bytes, &mut wr)?,
            Data::Registered(sges) => {
                let mut access = Access::empty();
                if request.opcode == Opcode::READ || request.opcode.is_atomic() {
                    (access, targets) = (Access::LOCAL_WRITE, sges);
                }
                wr.num_sge = self.add_sges(pd, sges, access)?;
            }
        }
        wr.wr_id = self.track(Queue::Send(qp), pd, request.id, targets)?;
        self.scratch.requests.push(wr);
        Ok(())
    }

    pub(crate) fn send(&mut self, id: QpId, list: &SendList) -> Posted {
        let own = &self.qps[id.index()];
        let (qp, pd, cq) = (own.verbs.as_ptr(), own.pd, own.send_cq);
        self.scratch.requests.clear();
        self.scratch.sges.clear();
        let mut refusal = Ok(());
        for (index, (request, data)) in list.iter().enumerate() {
            if let Err(errno) = self.add_request(id, pd, request, *data) {
                refusal = Err(PostRefusal { index, errno });
                break;
            }
        }
        if self.scratch.requests.is_empty() {
            return refusal;
        }

        let Scratch { requests, sges, .. } = &mut self.scratch;
        let count = requests.len();
        let first = link(requests, sges, |request, next, sg_list| {
            (request.next, request.sg_list) = (next, sg_list);
            request.num_sge
        });
        let mut bad = ptr::null_mut();
        self.watch(cq);
        // SAFETY: the QP and all that the list names are in their tables. An inline address points
        // into `list`. If the provider follows any other, it points into a view, a bounce ring or
        // the sink.
        let code = unsafe { (*(*qp).context).post_send.map(|post| post(qp, first, &mut bad)) };
        if let (Some(0), Some(&ibv_send_wr { mw, mw_rkey, .. })) =
            (code, self.scratch.requests.last())
            && !mw.is_null()
        {
            // SAFETY: the window is in its table. Its next bind names it by this field, which
            // libibverbs leaves to the application.
            unsafe { (*mw).rkey = (*mw).rkey & !0xff | mw_rkey & 0xff };
        }
        match outcome(code) {
            // With no culprit it was the doorbell that failed, and the whole list is queued.
            Err(errno) if !bad.is_null() => {
                let index = (bad.addr() - first.addr()) / size_of::<ibv_send_wr>();
                self.withdraw(Queue::Send(id), count - index);
                Err(PostRefusal { index, errno })
            }
            _ => refusal,
        }
    }

    /// Appends what the provider gets for a receive, without its links.
    #[inline(always)]
    fn add_receive(&mut self, queue: Queue, pd: PdId, id: u64, sges: &[Sge]) -> Checked {
        let num_sge = self.add_sges(pd, sges, Access::LOCAL_WRITE)?;
        let wr_id = self.track(queue, pd, id, sges)?;
        let (next, sg_list) = (ptr::null_mut(), ptr::null());
        self.scratch.receives.push(ibv_recv_wr { wr_id, next, sg_list, num_sge });
        Ok(())
    }

    /// Checks receives, and gives `post` the first of their list and the place for a refused one.
    #[inline(always)]
    fn post_receives(
        &mut self,
        (queue, pd): (Queue, PdId),
        list: &ReceiveList,
        post: impl FnOnce(*mut ibv_recv_wr, &mut *mut ibv_recv_wr) -> Option<i32>,
    ) -> Posted {
        self.scratch.receives.clear();
        self.scratch.sges.clear();
        let checked = list.iter().enumerate().try_for_each(|(index, &(id, sges))| {
            self.add_receive(queue, pd, id, sges).map_err(|errno| PostRefusal { index, errno })
        });
        if self.scratch.receives.is_empty() {
            return checked;
        }

        let Scratch { receives, sges, .. } = &mut self.scratch;
        let count = receives.len();
        let first = link(receives, sges, |receive, next, sg_list| {
            (receive.next, receive.sg_list) = (next, sg_list);
            receive.num_sge
        });
        let mut bad = first;
        let Err(errno) = outcome(post(first, &mut bad)) else { return checked };
        let index = bad.addr().saturating_sub(first.addr()) / size_of::<ibv_recv_wr>();
        self.withdraw(queue, count - index);
        Err(PostRefusal { index, errno })
    }

    pub(crate) fn receive(&mut self, id: QpId, list: &ReceiveList) -> Posted {
        let own = &self.qps[id.index()];
        let (qp, pd, cq) = (own.verbs.as_ptr(), own.pd, own.recv_cq);
        self.watch(cq);
        // SAFETY: the QP is in its table, and the requests point to checked entries.
        self.post_receives((Queue::Receive(id), pd), list, |first, bad| unsafe {
            (*(*qp).context).post_recv.map(|post| post(qp, first, bad))
        })
    }

    pub(crate) fn shared_receive(&mut self, id: SrqId, list: &ReceiveList) -> Posted {
        let own = &self.srqs[id.index()];
        let (srq, pd) = (own.verbs.as_ptr(), own.pd);
        // SAFETY: the queue is in its table, and the requests point to checked entries.
        self.post_receives((Queue::Shared(id), pd), list, |first, bad| unsafe {
            (*(*srq).context).post_srq_recv.map(|post| post(srq, first, bad))
        })
    }
}
