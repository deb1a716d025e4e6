//! Send queues at work: order, fair shares, retries and flushing.

use std::time::{Duration, Instant};

use univerbs_device::{
    Data, Errno, EventKind, PostRefusal, Posted, QpId, QpState, QpType, ReceiveList,
    RequestSummary, SendFlags, SendList, SendRequest, WcStatus,
};

use crate::SoftHca;
use crate::attempt::{Attempt, IMMEDIATE_BYTES, REQUEST_COST, Work, send_completion};
use crate::port::MAX_MESSAGE_BYTES;
use crate::queues::{Qp, QueuedSend, Wait};

/// What one guest copies before the next has its turn: a few microseconds.
const BYTES_PER_TURN: usize = 128 << 10;
/// Longer copies are faster, and with one context open they keep nobody else waiting.
const BYTES_PER_LONE_TURN: usize = 1 << 20;
const TIMERS_PER_TURN: usize = 16;
const RETRY_FOR_EVER: u8 = 7;
/// A new receive wakes the sender at once, so an endless retry only has to notice a dead peer.
const ENDLESS_RETRY_PERIOD: Duration = Duration::from_millis(50);

/// The delay that an RNR timer code stands for. From code 2 on it doubles every second code.
fn rnr_delay(code: u8) -> Duration {
    Duration::from_micros(match if code == 0 { 32 } else { code } {
        1 => 10,
        code => [20, 30][usize::from(code % 2)] << (code / 2 - 1),
    })
}

impl SoftHca {
    /// The proxy names only live objects.
    #[inline(always)]
    pub(crate) fn qp(&mut self, id: QpId) -> &mut Qp {
        self.qps.get_mut(id.index()).expect("the QP exists")
    }

    #[inline(always)]
    pub(crate) fn post_list(&mut self, id: QpId, list: &SendList) -> Posted {
        let ended = self.run_directly(id, list);
        for (index, (request, data)) in (ended..).zip(&list[ended..]) {
            let work = Work::whole(request, *data);
            self.post(id, &work).map_err(|errno| PostRefusal { index, errno })?;
        }
        Ok(())
    }

    #[inline(never)]
    fn post(&mut self, id: QpId, work: &Work<'_>) -> Result<(), Errno> {
        let qp = self.qp(id);
        if qp.sends.len() >= qp.init.capacity.max_send_wr as usize {
            return Err(Errno::ENOMEM);
        }
        if qp.can_send_at_once()
            && work.length <= IMMEDIATE_BYTES
            && let Attempt::Finished(status) = self.attempt(id, work, &mut 0)
        {
            self.finish(id, work.request, work.data, status);
        } else {
            self.enqueue(id, work.request, work.data);
        }
        Ok(())
    }

    #[inline(never)]
    fn enqueue(&mut self, id: QpId, request: &SendRequest, data: Data<'_>) {
        let qp = self.qp(id);
        qp.sends.push_back(QueuedSend::new(*request, data));
        if qp.attr.state >= QpState::SQE { self.flush_sends(id) } else { self.schedule(id) }
    }

    /// An attempt that does not finish, and copies nothing, has no effect. With no `budget` a
    /// multicast is not begun.
    fn attempt(&mut self, id: QpId, work: &Work<'_>, budget: &mut usize) -> Attempt {
        if self.qp(id).init.transport == QpType::UD {
            self.send_datagram(id, work, budget)
        } else {
            self.send_connected(id, work)
        }
    }

    #[inline(always)]
    fn finish(&mut self, id: QpId, request: &SendRequest, data: Data<'_>, status: WcStatus) {
        if status != WcStatus::SUCCESS {
            self.diagnose_send(id, request, data, status);
            self.complete_failure(id, RequestSummary::of_send(request, data), status);
            self.fail_sends(id);
        } else if request.flags.contains(SendFlags::SIGNALLED) {
            let qp = self.qp(id);
            let wc = send_completion(request, qp.number, data.length() as usize);
            let cq = qp.init.send_cq;
            self.completions.push(cq, wc);
        }
    }

    #[cold]
    fn complete_failure(&mut self, id: QpId, send: RequestSummary, status: WcStatus) {
        let qp = self.qp(id);
        let (cq, wc) = (qp.init.send_cq, qp.failure(send, status));
        self.completions.push(cq, wc);
    }

    /// After a failed send an RC QP stops altogether. The others go on receiving.
    #[cold]
    fn fail_sends(&mut self, id: QpId) {
        let qp = self.qp(id);
        if qp.init.transport == QpType::RC || qp.attr.state == QpState::ERROR {
            return self.fail(id);
        }
        qp.attr.state = QpState::SQE;
        self.flush_sends(id);
    }

    /// Moves a QP to the error state, and flushes it.
    #[cold]
    pub(crate) fn fail(&mut self, id: QpId) {
        self.forget_routes(id);
        let before = std::mem::replace(&mut self.qp(id).attr.state, QpState::ERROR);
        self.flush_sends(id);
        let qp = self.qps.get_mut(id.index()).expect("the QP exists");
        while let Some(receive) = qp.claimed.take().or_else(|| qp.receives.posted.pop_front()) {
            self.completions
                .push(qp.init.recv_cq, qp.failure(receive.summary(), WcStatus::FLUSHED));
        }
        if before != QpState::ERROR && qp.init.srq.is_some() {
            self.completions.progress.events.push(qp.event(EventKind::QP_LAST_WQE_REACHED));
        }
    }

    /// Completes receives that are posted to a QP in the error state.
    #[cold]
    pub(crate) fn flush_new_receives(&mut self, id: QpId, list: &ReceiveList) -> Posted {
        for (index, receive) in list.chunks(1).enumerate() {
            let posted = self.qp(id).receives.extend(receive);
            posted.map_err(|refusal| PostRefusal { index, ..refusal })?;
            self.fail(id);
        }
        Ok(())
    }

    /// Stops a responder. If it is its own peer, the failing send must complete before the flush.
    #[cold]
    pub(crate) fn fail_responder(&mut self, responder: QpId, requester: QpId) {
        if responder != requester {
            self.fail(responder);
        } else if self.qp(responder).init.transport != QpType::RC {
            let number = self.qp(responder).number;
            self.completions.qps_to_fail.push(number);
        }
    }

    fn flush_sends(&mut self, id: QpId) {
        self.restart_head(id);
        while let Some(send) = self.qp(id).sends.pop_front() {
            let summary = RequestSummary::of_send(&send.request, send.data());
            self.complete_failure(id, summary, WcStatus::FLUSHED);
        }
    }

    pub(crate) fn restart_head(&mut self, id: QpId) {
        self.end_wait(id);
        self.qp(id).head = Default::default();
    }

    fn end_wait(&mut self, id: QpId) -> Option<Wait> {
        let wait = self.qp(id).head.wait.take()?;
        self.scheduler.timers.remove(&(wait.until, id));
        Some(wait)
    }

    /// Lets the sender that waits for a receive of `responder` try again.
    #[inline(never)]
    pub(crate) fn wake_peer_of(&mut self, responder: QpId) {
        let qp = self.qp(responder);
        let (number, peer_number) = (qp.number, qp.attr.dest_qpn);
        qp.peer_awaits_receive = false;
        if let Some(&peer) = self.qps_by_number.get(&peer_number)
            && self.qp(peer).attr.dest_qpn == number
            && self.qp(peer).head.rnr_naks > 0
        {
            self.end_wait(peer);
            self.schedule(peer);
        }
    }

    /// Puts a QP in its guest's run queue, if it has something that it can do.
    pub(crate) fn schedule(&mut self, id: QpId) {
        let qp = self.qp(id);
        if qp.scheduled || !Self::can_run(qp) {
            return;
        }
        qp.scheduled = true;
        let guest = qp.guest;
        self.scheduler.join(guest, id);
    }

    fn can_run(qp: &Qp) -> bool {
        let sending =
            qp.attr.state == QpState::RTS || qp.attr.state == QpState::SQD && qp.head.copied > 0;
        sending && qp.head.wait.is_none() && !qp.sends.is_empty()
    }

    /// Gives each guest that has queued sends one turn. Returns whether anything was done.
    #[inline(never)]
    pub(crate) fn run_queued(&mut self) -> bool {
        let expired = !self.scheduler.timers.is_empty() && self.expire_timers();
        let turns = self.scheduler.busy_guests();
        for _ in 0..turns {
            let Some(id) = self.scheduler.take_next() else { break };
            self.run(id);
            self.qp(id).scheduled = false;
            self.schedule(id);
        }
        self.fail_doomed_qps();
        expired || turns > 0
    }

    fn fail_doomed_qps(&mut self) {
        while let Some(number) = self.completions.qps_to_fail.pop() {
            if let Some(&id) = self.qps_by_number.get(&number)
                && !matches!(self.qp(id).attr.state, QpState::RESET | QpState::ERROR)
            {
                let event = self.qp(id).event(EventKind::QP_FATAL);
                self.completions.progress.events.push(event);
                self.fail(id);
            }
        }
    }

    fn expire_timers(&mut self) -> bool {
        let now = Instant::now();
        for expired in 0..TIMERS_PER_TURN {
            let Some(&(_, id)) = self.scheduler.timers.first().filter(|timer| timer.0 <= now)
            else {
                return expired > 0;
            };
            match self.end_wait(id).and_then(|wait| wait.failure) {
                Some(status) => self.finish_head(id, status),
                None => self.schedule(id),
            }
        }
        true
    }

    fn finish_head(&mut self, id: QpId, status: WcStatus) {
        if let Some(send) = self.qp(id).sends.pop_front() {
            self.finish(id, &send.request, send.data(), status);
        }
    }

    fn run(&mut self, id: QpId) {
        let share = if self.contexts.len() > 1 { BYTES_PER_TURN } else { BYTES_PER_LONE_TURN };
        let mut budget = share;
        while budget > 0 && Self::can_run(self.qp(id)) {
            let Some(send) = self.qp(id).sends.pop_front() else { break };
            let (length, copied) = (send.data().length() as usize, self.qp(id).head.copied);
            // A whole share at least, so that a message is not cut up more than it must be.
            let chunk = copied..length.min(copied + share);
            let cost = chunk.len() + REQUEST_COST;
            let attempt = if length as u64 > MAX_MESSAGE_BYTES {
                Attempt::Finished(WcStatus::LOCAL_LENGTH_ERROR)
            } else {
                self.attempt(
                    id,
                    &Work { request: &send.request, data: send.data(), length, chunk },
                    &mut budget,
                )
            };
            budget = budget.saturating_sub(cost);
            if let Attempt::Finished(status) = attempt {
                self.restart_head(id);
                self.finish(id, &send.request, send.data(), status);
                self.note_drained(id);
            } else {
                self.qp(id).sends.push_front(send);
                self.hold_back(id, attempt);
            }
        }
    }

    fn hold_back(&mut self, id: QpId, attempt: Attempt) {
        let Qp { head, attr, setbacks, .. } = self.qp(id);
        setbacks.retries += u64::from(matches!(attempt, Attempt::Unanswered));
        setbacks.rnr_waits += u64::from(matches!(attempt, Attempt::NotReady(_)));
        let (delay, failure) = match attempt {
            Attempt::Finished(_) => return,
            Attempt::Unfinished(copied) => return head.copied = copied,
            Attempt::Early => {
                head.rnr_naks = 1;
                (Duration::ZERO, None)
            }
            Attempt::NotReady(_) if attr.rnr_retry == RETRY_FOR_EVER => {
                head.rnr_naks = 1;
                (ENDLESS_RETRY_PERIOD, None)
            }
            Attempt::NotReady(_) if head.rnr_naks >= attr.rnr_retry => {
                return self.finish_head(id, WcStatus::RNR_RETRY_EXCEEDED);
            }
            Attempt::NotReady(code) => {
                head.rnr_naks += 1;
                (rnr_delay(code), None)
            }
            Attempt::Unanswered if attr.timeout == 0 => (ENDLESS_RETRY_PERIOD, None),
            Attempt::Unanswered => {
                head.timeouts = head.timeouts.saturating_add(1);
                let exhausted = head.timeouts > attr.retry_count;
                (
                    Duration::from_nanos(4096 << attr.timeout),
                    exhausted.then_some(WcStatus::RETRY_EXCEEDED),
                )
            }
        };
        // The responder may be a new one by the next attempt, so the message starts again.
        let until = Instant::now() + delay;
        (head.copied, head.wait) = (0, Some(Wait { until, failure }));
        self.scheduler.timers.insert((until, id));
        self.note_drained(id);
    }
}
