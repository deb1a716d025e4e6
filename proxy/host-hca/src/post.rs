//! Posting, straight through the provider's operations table.

use std::ptr;

use univerbs_device::{
    Data, Errno, Opcode, PostRefusal, QpId, SendList, SendRequest, Sge, SrqId, Target,
};

use crate::ffi::verbs::{ibv_recv_wr, ibv_send_wr};
use crate::{HostHca, live};

/// Reused, so that a post allocates nothing.
#[derive(Default)]
pub struct Scratch {
    requests: Vec<ibv_send_wr>,
    sges: Vec<Sge>,
}

impl Scratch {
    /// Returns how many entries it added. Some HCAs take a length of zero for 2 GiB.
    #[inline(always)]
    fn add_sges(&mut self, sges: &[Sge]) -> i32 {
        let before = self.sges.len();
        self.sges.extend(sges.iter().filter(|sge| sge.length > 0));
        (self.sges.len() - before) as i32
    }

    #[inline(always)]
    fn receive(&mut self, id: u64, sges: &[Sge]) -> ibv_recv_wr {
        self.sges.clear();
        let num_sge = self.add_sges(sges);
        ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: self.sges.as_ptr(), num_sge }
    }
}

fn outcome(code: Option<i32>) -> Result<(), Errno> {
    match code {
        Some(0) => Ok(()),
        Some(code) => Err(Errno(code.unsigned_abs())),
        None => Err(Errno::EOPNOTSUPP),
    }
}

impl HostHca {
    #[inline(always)]
    fn translate(&self, request: &SendRequest) -> ibv_send_wr {
        let has_immediate =
            matches!(request.opcode, Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE);
        let mut wr = ibv_send_wr {
            wr_id: request.id,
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
                let ah = live(&self.ahs, ah.0).expose_provenance() as u64;
                wr.wr = [ah, u64::from(qpn) | u64::from(qkey) << 32, 0, 0];
            }
            Target::Window(bind) => {
                wr.mw = live(&self.mws, bind.window.0).verbs;
                wr.mr = self.mrs.get(bind.region.0).expect("the region exists").0;
                (wr.mw_rkey, wr.mw_address, wr.mw_length) = (bind.rkey, bind.address, bind.length);
                // The access travelled in place of an immediate, and rxe refuses a bind that has one.
                (wr.mw_access, wr.imm_data) = (bind.access.bits(), 0);
            }
        }
        wr
    }

    pub(crate) fn send(&mut self, qp: QpId, list: &SendList) -> Result<(), PostRefusal> {
        self.scratch.requests.clear();
        self.scratch.sges.clear();
        let mut refusal = Ok(());
        for (index, (request, data)) in list.iter().enumerate() {
            if let Target::Window(bind) = request.target {
                let window = self.mws.get_mut(bind.window.0).expect("the window exists");
                let verbs = live(&self.qps, qp.0).verbs;
                // SAFETY: the QP is alive.
                window.bound_through = Some(unsafe { ((*verbs).context, (*verbs).qp_num) });
                if window.verbs.is_null() {
                    refusal = Err(PostRefusal { index, errno: Errno::EINVAL });
                    break;
                }
            }
            let num_sge = match data {
                Data::Registered(sges) => self.scratch.add_sges(sges),
                // The provider reads an inline address as a pointer of this process.
                Data::Inline(bytes) => {
                    let address = bytes.as_ptr().expose_provenance() as u64;
                    self.scratch.add_sges(&[Sge { address, length: bytes.len() as u32, lkey: 0 }])
                }
            };
            let request = ibv_send_wr { num_sge, ..self.translate(request) };
            self.scratch.requests.push(request);
        }

        if self.scratch.requests.is_empty() {
            return refusal;
        }
        // Both vectors have stopped growing, so pointers into them hold.
        let (first, count) = (self.scratch.requests.as_mut_ptr(), self.scratch.requests.len());
        let mut sges = self.scratch.sges.as_ptr();
        for index in 0..count {
            // SAFETY: the index is inside the vector.
            let request = unsafe { &mut *first.add(index) };
            request.next =
                if index + 1 < count { first.wrapping_add(index + 1) } else { ptr::null_mut() };
            request.sg_list = sges;
            sges = sges.wrapping_add(request.num_sge as usize);
        }

        let (qp, mut bad) = (live(&self.qps, qp.0), ptr::null_mut());
        self.watch(qp.send_cq);
        // SAFETY: the QP and all that the list names are alive. The only addresses that the provider
        // follows are inline ones, which point into `list`; the device checks the others by key.
        let code =
            unsafe { (*(*qp.verbs).context).post_send.map(|post| post(qp.verbs, first, &mut bad)) };
        if let (Some(0), Some(&ibv_send_wr { mw, mw_rkey, .. })) =
            (code, self.scratch.requests.last())
            && !mw.is_null()
        {
            // SAFETY: the window is alive. Its next bind names it by this field, which verbs leave to us.
            unsafe { (*mw).rkey = (*mw).rkey & !0xff | mw_rkey & 0xff };
        }
        match outcome(code) {
            // With no culprit it was the doorbell that failed, and the whole list is queued.
            Err(errno) if !bad.is_null() => Err(PostRefusal {
                index: (bad.addr() - first.addr()) / size_of::<ibv_send_wr>(),
                errno,
            }),
            _ => refusal,
        }
    }

    pub(crate) fn receive(&mut self, qp: QpId, id: u64, sges: &[Sge]) -> Result<(), Errno> {
        let (qp, mut request) = (live(&self.qps, qp.0), self.scratch.receive(id, sges));
        self.watch(qp.recv_cq);
        // SAFETY: the QP is alive, and the request points to its entries.
        outcome(unsafe {
            (*(*qp.verbs).context)
                .post_recv
                .map(|post| post(qp.verbs, &mut request, &mut ptr::null_mut()))
        })
    }

    pub(crate) fn shared_receive(
        &mut self,
        srq: SrqId,
        id: u64,
        sges: &[Sge],
    ) -> Result<(), Errno> {
        let (srq, mut request) = (live(&self.srqs, srq.0), self.scratch.receive(id, sges));
        // SAFETY: the queue is alive, and the request points to its entries.
        outcome(unsafe {
            (*(*srq).context)
                .post_srq_recv
                .map(|post| post(srq, &mut request, &mut ptr::null_mut()))
        })
    }
}
