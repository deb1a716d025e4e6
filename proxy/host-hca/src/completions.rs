//! Polling. A queue in use is watched; an idle one is armed and left alone.

use univerbs_device::{
    CqEntry, CqId, Device, Overrun, QpActivity, QpAttr, QpAttrMask, QpId, QpState, WcOpcode,
    WcStatus, WorkCompletion,
};

use crate::HostHca;
use crate::objects::POLL_BATCH;
use crate::outstanding::Settled;

const QUEUES_PER_TURN: usize = 16;
/// About a millisecond of turns.
const EMPTY_LOOKS_BEFORE_ARMING: u32 = 1 << 15;

impl HostHca {
    #[inline(always)]
    pub(crate) fn watch(&mut self, id: CqId) {
        let cq = &mut self.cqs[id.index()];
        cq.empty_looks = 0;
        if !std::mem::replace(&mut cq.watched, true) {
            self.watched.push_back(id);
        }
    }

    pub(crate) fn poll(&mut self, id: CqId, into: &mut [CqEntry]) -> Result<usize, Overrun> {
        self.watch(id);
        let cq = &mut self.cqs[id.index()];
        let mut count = 0;
        if let Some((place, first)) =
            into.first_mut().and_then(|place| Some((place, cq.first.take()?)))
        {
            (*place, count) = (first, 1);
        }
        // Most polls find one completion, and clearing a whole batch of entries would delay it.
        let batch = if count == 1 { 2 } else { POLL_BATCH };
        let mut end = into.len().min(batch);
        while count < end {
            count += cq.poll(&mut into[count..end]);
            if count == end {
                end = into.len().min(count + POLL_BATCH);
            } else {
                break;
            }
        }
        if cq.overrun {
            return Err(Overrun);
        } else if self.outstanding.is_some() {
            count = self.settle(id, &mut into[..count]);
        }
        into[..count].iter_mut().for_each(|entry| self.retire(id, entry));
        Ok(count)
    }

    /// Retires the request of `entry`, which came from `cq`, and describes it if it has failed.
    #[inline(always)]
    fn retire(&mut self, cq: CqId, entry: &mut CqEntry) {
        let WorkCompletion { id, status, opcode, qp_number, vendor_error, .. } = entry.unpack();
        let Some(qp) = self.qps_by_number.get(&qp_number) else { return };
        let Some(qp) = self.qps.get_mut(qp.index()) else { return };
        let has_failed = status != WcStatus::SUCCESS;
        // A failure's opcode means nothing, so either queue may be meant.
        let may_be_send = if has_failed { cq == qp.send_cq } else { opcode < WcOpcode::RECEIVE };
        let mut request = may_be_send.then(|| qp.sends.retire_up_to(id)).flatten();
        if request.is_none() && cq == qp.recv_cq {
            let shared = qp.srq.and_then(|srq| self.srqs.get_mut(srq.index()));
            request = shared.map_or(&mut qp.receives, |srq| &mut srq.receives).retire(id);
        }
        if has_failed && let Some(request) = request {
            qp.errors += u64::from(status != WcStatus::FLUSHED);
            *entry = CqEntry::new(&WorkCompletion {
                vendor_error,
                ..request.failure(qp_number, status)
            });
        }
    }

    pub(crate) fn activity(&self, id: QpId) -> QpActivity {
        let qp = &self.qps[id.index()];
        let receives = qp.srq.map_or(&qp.receives, |srq| &self.srqs[srq.index()].receives);
        let (sends, receives) = (qp.sends.len(), receives.len());
        QpActivity { sends, receives, errors: qp.errors, ..QpActivity::default() }
    }

    /// Retires the requests of `completions`, and returns how many of those are left at the start.
    #[inline(never)]
    fn settle(&mut self, id: CqId, completions: &mut [CqEntry]) -> usize {
        let mut kept = 0;
        for index in 0..completions.len() {
            let mut wc = completions[index].unpack();
            match self.outstanding.as_mut().map(|outstanding| outstanding.settle(&mut wc)) {
                Some(Settled::Stale) => continue,
                Some(Settled::Corrected) => self.fail_qp(wc.qp_number),
                _ => {}
            }
            completions[kept] = CqEntry::new(&wc);
            kept += 1;
        }
        if kept < completions.len() {
            // The proxy takes a short poll to mean that the queue is empty.
            self.progress.ready_cqs.push(self.cqs[id.index()].cookie);
        }
        kept
    }

    #[cold]
    fn fail_qp(&mut self, number: u32) {
        if let Some(&qp) = self.qps_by_number.get(&number) {
            let attr = QpAttr { state: QpState::ERROR, ..Default::default() };
            // Whether or not the QP stops, its request has its error.
            let _ = self.modify_qp(qp, &attr, QpAttrMask::STATE);
        }
    }

    pub(crate) fn look_at_watched(&mut self) {
        let count = self.watched.len().min(QUEUES_PER_TURN);
        // A quiet queue must not wait longer for its arming because many others are watched.
        let weight = (self.watched.len() / QUEUES_PER_TURN) as u32 + 1;
        for _ in 0..count {
            let Some(id) = self.watched.pop_front() else { break };
            let cq = &mut self.cqs[id.index()];
            cq.empty_looks += weight;
            let is_idle = cq.empty_looks > EMPTY_LOOKS_BEFORE_ARMING;
            let is_ready = if is_idle { cq.arm_and_look() } else { cq.look() };
            if is_ready {
                self.progress.ready_cqs.push(cq.cookie);
            }
            if cq.watched {
                self.watched.push_back(id);
            }
        }
    }

    pub(crate) fn arm_watched(&mut self) {
        while let Some(id) = self.watched.pop_front() {
            let cq = &mut self.cqs[id.index()];
            if cq.arm_and_look() {
                self.progress.ready_cqs.push(cq.cookie);
            }
        }
    }
}
