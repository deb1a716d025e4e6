//! Requests on their way from a guest's ring to the device. Each is copied once, then checked.
//!
//! The guest's library refuses a bad post itself, so one that arrives here breaks the protocol.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::submission::{
    Form, Head, LABEL, MAX_PAYLOAD_WORDS, RECEIVE, RESERVED_ID_BIT, SHARED_RECEIVE,
};
use univerbs_device::{
    Access, Bind, Data, Device, Errno, Opcode, PostRefusal, QpAttr, QpAttrMask, QpId, QpState,
    QpType, ReceiveList, SendFlags, SendList, SendRequest, Sge, Target,
};
use zerocopy::{IntoBytes, transmute_ref};

use crate::context::{Body, Context, Object, Qp};
use crate::handles::Handles;
use crate::mapped::SubmissionRing;
use crate::status::Traffic;
use crate::trace::RingTrace;
use crate::violation::Violation;

/// A turn's share for one guest.
pub(crate) const REQUESTS_PER_TURN: usize = 32;

/// The proxy's copies of one turn's payloads. The device reads them where they are.
pub(crate) struct Staging(Box<[Payload; REQUESTS_PER_TURN]>);

type Words = [u64; MAX_PAYLOAD_WORDS];
type List<T> = heapless::Vec<T, REQUESTS_PER_TURN>;

struct Payload {
    words: Words,
    /// Without it, the first words of all payloads would compete for four sets of the cache.
    _gap: [u64; 8],
}

impl Default for Staging {
    fn default() -> Self {
        Self(Box::new([const { Payload { words: [0; _], _gap: [0; _] } }; _]))
    }
}

impl Staging {
    /// Posts up to `budget` requests from `ring`, and returns how many there were.
    #[inline(never)]
    pub fn submit(
        &mut self,
        ring: &mut SubmissionRing,
        budget: usize,
        context: &Context,
        device: &mut dyn Device,
        traffic: &mut Traffic,
        trace: Option<&mut RingTrace<'_>>,
    ) -> Result<usize, Violation> {
        let (objects, mut sends) = (&context.objects, List::new());
        let (sends, qp) = (&mut sends, QpId(0));
        let mut poster = Poster { device, objects, traffic, trace, sends, qp, qp_number: 0 };
        let mut source = Source { ring, payloads: &mut self.0[..budget] };
        // Bounded, because a guest that rewrites a slot can make a run empty.
        for _ in 0..budget {
            let next = source.ring.next_form();
            match next.map_err(|slot| format!("a malformed slot: {slot:?}"))? {
                Some(form) if !source.payloads.is_empty() => poster.post_run(&mut source, &form)?,
                _ => break,
            }
        }
        poster.flush()?;
        // Only now, because a guest may move a QP to another ring once its slots are free.
        source.ring.release();
        Ok(budget - source.payloads.len())
    }
}

/// A ring, and the places that are left for its payloads in this turn.
struct Source<'a, 'payload> {
    ring: &'a mut SubmissionRing,
    payloads: &'payload mut [Payload],
}

impl<'payload> Source<'_, 'payload> {
    /// The next request, if it has `form` and the turn has room for it.
    #[inline(always)]
    fn take(&mut self, form: &Form) -> Result<Option<(Head, &'payload Words)>, Violation> {
        let Some(place) = self.payloads.first_mut() else { return Ok(None) };
        let Some(head) = self.ring.take(form, &mut place.words) else { return Ok(None) };
        if head.id & RESERVED_ID_BIT != 0 {
            return Err(bad(form, "uses the reserved bit"));
        }
        Ok(self.payloads.split_off_first_mut().map(|place| (head, &place.words)))
    }
}

/// Checks the requests of one ring, and posts them. Adjacent sends of one QP go as one list.
struct Poster<'a, 'payload, 'trace> {
    device: &'a mut dyn Device,
    objects: &'a Handles<Object>,
    traffic: &'a mut Traffic,
    trace: Option<&'a mut RingTrace<'trace>>,
    sends: &'a mut List<(SendRequest, Data<'payload>)>,
    /// The QP of `sends`.
    qp: QpId,
    qp_number: u32,
}

impl<'payload> Poster<'_, 'payload, '_> {
    /// Checks `form`, and takes the run of requests that have it.
    #[inline(always)]
    fn post_run(
        &mut self,
        source: &mut Source<'_, 'payload>,
        form: &Form,
    ) -> Result<(), Violation> {
        let mut receives = List::new();
        match (form.head.opcode, body(self.objects, form.head.queue)) {
            (opcode, Some(Body::Qp(qp))) if opcode.runs_on(qp.transport) => {
                self.add_sends(source, form, qp)
            }
            (RECEIVE, Some(Body::Qp(qp))) => {
                if qp.has_srq || !qp.state.takes_receives() {
                    return Err(bad(form, "does not suit the QP"));
                }
                self.take_receives(source, form, qp.capacity.max_recv_sge, &mut receives)?;
                if let Some(trace) = &mut self.trace {
                    trace.receives(qp.number, &receives);
                }
                let posted = self.device.post_receive(qp.id, &receives);
                posted.or_else(|PostRefusal { index, .. }| {
                    refuse_receives_late(self.device, qp.id, form, &receives[index..])
                })
            }
            (SHARED_RECEIVE, Some(&Body::Srq { id, max_sge })) => {
                self.take_receives(source, form, max_sge, &mut receives)?;
                if let Some(trace) = &mut self.trace {
                    trace.shared_receives(form.head.queue, &receives);
                }
                let posted = self.device.post_shared_receive(id, &receives);
                posted.map_err(|refusal| overfills(form, refusal.errno))
            }
            (LABEL, _) if self.trace.is_some() => {
                self.flush()?;
                while let (Some((head, _)), Some(trace)) = (source.take(form)?, &mut self.trace) {
                    *trace.label = Some(head.target);
                }
                Ok(())
            }
            _ => Err(bad(form, "names no queue that takes it")),
        }
    }

    /// Posts the sends that came before a run of receives, and puts the run into `receives`.
    #[inline(always)]
    fn take_receives(
        &mut self,
        source: &mut Source<'_, 'payload>,
        form: &Form,
        max_sge: u32,
        receives: &mut List<(u64, &'payload [Sge])>,
    ) -> Result<(), Violation> {
        if form.head.flags.contains(SendFlags::INLINE) || form.head.count > max_sge {
            return Err(bad(form, "does not suit the queue"));
        }
        self.flush()?;
        while let Some((head, payload)) = source.take(form)? {
            // There is room for a whole turn.
            let _ = receives.push((head.id, sges_in(payload, 0, head.count)));
        }
        self.traffic.receives += receives.len() as u64;
        Ok(())
    }

    #[inline(always)]
    fn add_sends(
        &mut self,
        source: &mut Source<'_, 'payload>,
        form: &Form,
        qp: &Qp,
    ) -> Result<(), Violation> {
        let (Head { opcode, flags, count, .. }, objects) = (form.head, self.objects);
        let most = match flags.contains(SendFlags::INLINE) {
            false => qp.capacity.max_send_sge,
            true if opcode.carries_data() => qp.capacity.max_inline_data,
            true => return Err(bad(form, "cannot be inline")),
        };
        if count > most || !qp.state.takes_sends() {
            return Err(bad(form, "does not suit the QP"));
        }
        if self.qp != qp.id {
            self.flush()?;
        }
        (self.qp, self.qp_number) = (qp.id, qp.number);
        let named = move |bits: u64| body(objects, Handle { bits: bits as u32 });
        match opcode {
            _ if qp.transport == QpType::UD => self.add_each(source, form, 0, |head, _| {
                let &Body::Ah(ah) = named(head.target)? else { return None };
                let qpn = (head.target >> 32) as u32 & 0xff_ffff;
                Some(Target::Datagram { ah, qpn, qkey: head.key })
            }),
            Opcode::WRITE | Opcode::WRITE_WITH_IMMEDIATE | Opcode::READ => {
                self.add_each(source, form, 0, |head, _| {
                    Some(Target::Memory { address: head.target, rkey: head.key })
                })
            }
            Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => {
                self.add_each(source, form, 2, |head, &[compare_add, swap, ..]| {
                    Some(Target::Atomic { address: head.target, rkey: head.key, compare_add, swap })
                })
            }
            Opcode::BIND_WINDOW => {
                self.add_each(source, form, 2, |head, &[handles, length, ..]| {
                    let (&Body::Mw(window), &Body::Mr(region)) =
                        (named(handles)?, named(handles >> 32)?)
                    else {
                        return None;
                    };
                    let (address, rkey) = (head.target, head.key);
                    let access = Access::from_bits_retain(head.immediate) & Access::REMOTE;
                    Some(Target::Window(Bind { window, region, address, length, rkey, access }))
                })
            }
            _ => self.add_each(source, form, 0, |_, _| Some(Target::None)),
        }
    }

    /// Adds a run of sends, whose payloads start with `operand_words` that `target` reads.
    #[inline(always)]
    fn add_each(
        &mut self,
        source: &mut Source<'_, 'payload>,
        form: &Form,
        operand_words: usize,
        target: impl Fn(&Head, &Words) -> Option<Target>,
    ) -> Result<(), Violation> {
        while let Some((head, payload)) = source.take(form)? {
            let Head { id, opcode, flags, immediate, count, .. } = head;
            let data = match form.head.flags.contains(SendFlags::INLINE) {
                true => Data::Inline(&payload.as_bytes()[..count as usize]),
                false => Data::Registered(sges_in(payload, operand_words, count)),
            };
            let target = target(&head, payload)
                .ok_or_else(|| bad(form, "names an object that does not exist"))?;
            let request =
                SendRequest { id, opcode, flags: flags & SendFlags::all(), immediate, target };
            // There is room for a whole turn.
            let _ = self.sends.push((request, data));
            self.traffic.sends += 1;
            self.traffic.send_bytes = self.traffic.send_bytes.wrapping_add(data.length());
            // A bind changes its window's key, which the next request may need.
            if let Target::Window(_) = target {
                self.flush()?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), Violation> {
        if !self.sends.is_empty() {
            if let Some(trace) = &mut self.trace {
                trace.sends(self.qp_number, self.sends);
            }
            if let Err(refusal) = self.device.post_send(self.qp, self.sends) {
                refuse_late(self.device, self.qp, &self.sends[refusal.index..])?;
            }
            self.sends.clear();
        }
        Ok(())
    }
}

/// An error that overtook earlier requests would free their buffers in flight. So the queue pair
/// fails, and empty sends flush through the device in place of those that it has `refused`.
#[cold]
fn refuse_late(device: &mut dyn Device, qp: QpId, refused: &SendList) -> Result<(), Violation> {
    fail_qp(device, qp)?;
    let stand_in = |(index, &(request, _)): (usize, &(SendRequest, Data<'_>))| {
        let is_datagram = matches!(request.target, Target::Datagram { .. });
        let request = SendRequest {
            id: request.id | if index == 0 { RESERVED_ID_BIT } else { 0 },
            opcode: Opcode::SEND,
            flags: SendFlags::SIGNALLED,
            immediate: 0,
            target: if is_datagram { request.target } else { Target::None },
        };
        (request, Data::Registered(&[]))
    };
    let stand_ins: Vec<_> = refused.iter().enumerate().map(stand_in).collect();
    let posted = device.post_send(qp, &stand_ins);
    posted.map_err(|again| format!("a send overfills its queue ({:?})", again.errno))
}

/// As [`refuse_late`], for receives.
#[cold]
fn refuse_receives_late(
    device: &mut dyn Device,
    qp: QpId,
    form: &Form,
    refused: &ReceiveList,
) -> Result<(), Violation> {
    fail_qp(device, qp)?;
    let mut stand_ins: Vec<_> = refused.iter().map(|&(id, _)| (id, &[][..])).collect();
    stand_ins.iter_mut().take(1).for_each(|(id, _)| *id |= RESERVED_ID_BIT);
    device.post_receive(qp, &stand_ins).map_err(|again| overfills(form, again.errno))
}

#[inline(always)]
fn body(objects: &Handles<Object>, handle: Handle) -> Option<&Body> {
    objects.get(handle).map(|object| &object.body)
}

/// The `count` entries after the operands. A [`Form`] has no more than fit.
#[inline(always)]
fn sges_in(payload: &Words, operand_words: usize, count: u32) -> &[Sge] {
    let sges: &[Sge; MAX_PAYLOAD_WORDS / 2] = transmute_ref!(payload);
    &sges[operand_words / 2..][..count as usize]
}

fn fail_qp(device: &mut dyn Device, qp: QpId) -> Result<(), Violation> {
    let attr = QpAttr { state: QpState::ERROR, ..QpAttr::default() };
    device
        .modify_qp(qp, &attr, QpAttrMask::STATE)
        .map_err(|error| format!("a QP cannot be stopped: {error}"))
}

#[cold]
fn overfills(form: &Form, errno: Errno) -> Violation {
    bad(form, &format!("overfills its queue ({errno:?})"))
}

#[cold]
fn bad(Form { head, .. }: &Form, fault: &str) -> Violation {
    format!("a request with opcode {} on handle {:#x} {fault}", head.opcode.0, head.queue.bits)
}
