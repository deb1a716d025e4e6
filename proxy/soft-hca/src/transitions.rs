//! The QP state machine: which moves exist, and which attributes each needs and allows.

use univerbs_device::{
    Error, EventKind, QpAttr, QpAttrMask as Mask, QpId, QpState as State, QpType, Result,
};

use crate::SoftHca;
use crate::port::{self, MAX_RD_ATOMIC, PKEYS, PSN_MASK, check_range};

/// The required and the optional attributes of a move, if it exists.
fn attributes_of(transport: QpType, from: State, to: State) -> Option<(Mask, Mask)> {
    let none = Mask::empty();
    let connected = |mask| if transport == QpType::UD { none } else { mask };
    let reliable = |mask| if transport == QpType::RC { mask } else { none };
    let rights = if transport == QpType::UD { Mask::QKEY } else { Mask::ACCESS };
    let placement = Mask::PKEY_INDEX | Mask::PORT | rights;
    let retries = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::MAX_RD_ATOMIC;
    let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let tuning = Mask::CURRENT_STATE | rights | reliable(Mask::MIN_RNR_TIMER);
    Some(match (from, to) {
        (_, State::RESET) => (none, none),
        (State::RESET, State::INIT) => (placement, none),
        (State::RESET, _) => return None,
        (_, State::ERROR) => (none, none),
        (State::INIT, State::INIT) => (none, placement),
        (State::INIT, State::RTR) => {
            let path = Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
            (connected(path) | reliable(responder), Mask::PKEY_INDEX | rights)
        }
        (State::RTR, State::RTS) => (Mask::SQ_PSN | reliable(retries), tuning),
        (State::RTS | State::SQD | State::SQE, State::RTS) => (none, tuning),
        (State::RTS, State::SQD) => (none, Mask::NOTIFY_SQ_DRAINED),
        (State::SQD, State::SQD) => (
            none,
            Mask::PKEY_INDEX
                | rights
                | connected(Mask::ADDRESS)
                | reliable(Mask::PORT | retries | responder),
        ),
        _ => return None,
    })
}

fn check_move(transport: QpType, from: State, to: State, mask: Mask) -> Result<()> {
    let refuse = |fault: String| {
        Err(Error::invalid(format!("moving a {transport} QP from {from:?} to {to:?} {fault}")))
    };
    let Some((required, optional)) = attributes_of(transport, from, to) else {
        return refuse("is not possible".into());
    };
    let (missing, surplus) = (required - mask, mask - required - optional - Mask::STATE);
    match () {
        () if !missing.is_empty() => refuse(format!("needs {missing:?}")),
        () if !surplus.is_empty() => refuse(format!("cannot set {surplus:?}")),
        () => Ok(()),
    }
}

/// `current` with the fields of `new` that `mask` names.
fn merged(mut current: QpAttr, new: &QpAttr, mask: Mask) -> Result<QpAttr> {
    macro_rules! take {
        ($($flag:ident => $field:ident $(up to $most:expr)?;)*) => {$(
            if mask.contains(Mask::$flag) {
                $(check_range(stringify!($field), new.$field.into(), $most)?;)?
                current.$field = new.$field;
            }
        )*};
    }
    take! {
        STATE => state;
        NOTIFY_SQ_DRAINED => notify_sq_drained;
        ACCESS => access;
        PKEY_INDEX => pkey_index up to PKEYS.len() as u32 - 1;
        PORT => port;
        QKEY => qkey;
        ADDRESS => address;
        PATH_MTU => path_mtu;
        TIMEOUT => timeout up to 31;
        RETRY_COUNT => retry_count up to 7;
        RNR_RETRY => rnr_retry up to 7;
        RQ_PSN => rq_psn;
        MAX_RD_ATOMIC => max_rd_atomic up to MAX_RD_ATOMIC.into();
        MIN_RNR_TIMER => min_rnr_timer up to 31;
        SQ_PSN => sq_psn;
        MAX_DEST_RD_ATOMIC => max_dest_rd_atomic up to MAX_RD_ATOMIC.into();
        DEST_QPN => dest_qpn up to PSN_MASK;
    }
    if mask.contains(Mask::PORT) {
        port::check_port(new.port)?;
    }
    if mask.contains(Mask::ADDRESS) {
        port::check_address(&new.address)?;
    }
    if mask.contains(Mask::PATH_MTU) && new.path_mtu.bytes() == 0 {
        return Err(Error::invalid(format!(
            "path_mtu is code {}, and the codes are 1 to 5",
            new.path_mtu.0
        )));
    }
    Ok(QpAttr { rq_psn: current.rq_psn & PSN_MASK, sq_psn: current.sq_psn & PSN_MASK, ..current })
}

impl SoftHca {
    pub(crate) fn modify(&mut self, id: QpId, new: &QpAttr, mask: Mask) -> Result<()> {
        self.forget_routes(id);
        let qp = self.qp(id);
        let from = qp.attr.state;
        let to = if mask.contains(Mask::STATE) { new.state } else { from };
        check_move(qp.init.transport, from, to, mask)?;
        if mask.contains(Mask::CURRENT_STATE) && new.current_state != from {
            return Err(Error::invalid(format!(
                "the QP is in {from:?}, not in {:?}",
                new.current_state
            )));
        }
        let attr = merged(qp.attr, new, mask)?;
        match to {
            State::RESET => self.reset(id),
            State::ERROR => self.fail(id),
            _ => {
                (qp.attr, qp.peer_guest) = (attr, port::guest_at(&attr.address));
                if to == State::SQD && from == State::RTS {
                    qp.attr.sq_draining = 1;
                }
                self.note_drained(id);
                self.schedule(id);
            }
        }
        Ok(())
    }

    /// Ends the draining of a send queue, unless a message is half sent.
    pub(crate) fn note_drained(&mut self, id: QpId) {
        let qp = self.qp(id);
        if qp.attr.sq_draining != 0 && qp.head.copied == 0 {
            qp.attr.sq_draining = 0;
            if std::mem::take(&mut qp.attr.notify_sq_drained) != 0 {
                let event = qp.event(EventKind::SQ_DRAINED);
                self.completions.progress.events.push(event);
            }
        }
    }

    pub(crate) fn reset(&mut self, id: QpId) {
        self.forget_routes(id);
        self.restart_head(id);
        let qp = self.qp(id);
        (qp.attr, qp.peer_guest, qp.established) = (QpAttr::default(), None, false);
        qp.sends.clear();
        qp.receives.posted.clear();
        // A shared queue outlives the QP, and so gets its receive back.
        if let (Some(receive), Some(srq)) = (qp.claimed.take(), qp.init.srq)
            && let Some(srq) = self.srqs.get_mut(srq.index())
        {
            srq.receives.posted.push_front(receive);
        }
    }
}
