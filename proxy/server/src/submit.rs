//! Requests on their way from a guest's ring to the device. Each is copied once, then checked.
//!
//! The guest's library refuses a bad post itself, so one that arrives here breaks the protocol.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::submission::{
    Head, MAX_PAYLOAD_WORDS, RECEIVE, RESERVED_ID_BIT, SHARED_RECEIVE,
};
use univerbs_device::{
    Access, Bind, Data, Device, Errno, Opcode, QpAttr, QpAttrMask, QpId, QpState, QpType,
    SendFlags, SendList, SendRequest, Sge, Target,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::context::{Body, Context, Object, Qp};
use crate::handles::Handles;
use crate::mapped::SubmissionRing;
use crate::status::Traffic;
use crate::violation::Violation;

/// A turn's share for one guest.
pub(crate) const REQUESTS_PER_TURN: usize = 32;

/// The proxy's copies of one turn's payloads. The device reads them where they are.
pub(crate) struct Staging(Box<[Payload; REQUESTS_PER_TURN]>);

struct Payload {
    words: [u64; MAX_PAYLOAD_WORDS],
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
    #[inline(always)]
    pub fn submit(
        &mut self,
        ring: &mut SubmissionRing,
        budget: usize,
        context: &Context,
        device: &mut dyn Device,
        traffic: &mut Traffic,
    ) -> Result<usize, Violation> {
        let (mut sends, mut count) = (heapless::Vec::new(), 0);
        let mut poster =
            Poster { device, objects: &context.objects, traffic, sends: &mut sends, qp: QpId(0) };
        for Payload { words, .. } in self.0.iter_mut().take(budget) {
            let taken = ring.take(words).map_err(|slot| format!("a malformed slot: {slot:?}"))?;
            let Some(head) = taken else { break };
            poster.post(&head, words)?;
            count += 1;
        }
        poster.flush()?;
        // Only now, because a guest may move a QP to another ring once its slots are free.
        ring.release();
        Ok(count)
    }
}

/// Checks the requests of one ring, and posts them. Adjacent sends of one QP go as one list.
struct Poster<'a, 'payload> {
    device: &'a mut dyn Device,
    objects: &'a Handles<Object>,
    traffic: &'a mut Traffic,
    sends: &'a mut heapless::Vec<(SendRequest, Data<'payload>), REQUESTS_PER_TURN>,
    /// The QP of `sends`.
    qp: QpId,
}

impl<'payload> Poster<'_, 'payload> {
    #[inline(always)]
    fn post(
        &mut self,
        head: &Head,
        payload: &'payload [u64; MAX_PAYLOAD_WORDS],
    ) -> Result<(), Violation> {
        match (head.opcode, body(self.objects, head.queue)) {
            _ if head.id & RESERVED_ID_BIT != 0 => Err(bad(*head, "uses the reserved bit")),
            (opcode, Some(Body::Qp(qp))) if opcode.runs_on(qp.transport) => {
                self.add_send(qp, head, payload)
            }
            (RECEIVE, Some(Body::Qp(qp))) => {
                if qp.has_srq || !qp.state.takes_receives() {
                    return Err(bad(*head, "does not suit the QP"));
                }
                let sges = self.begin_receive(head, payload, qp.capacity.max_recv_sge)?;
                self.device.post_receive(qp.id, head.id, sges).or_else(|_| {
                    fail_qp(self.device, qp.id)?;
                    let stand_in = self.device.post_receive(qp.id, head.id | RESERVED_ID_BIT, &[]);
                    stand_in.map_err(|errno| overfills(*head, errno))
                })
            }
            (SHARED_RECEIVE, Some(&Body::Srq { id, max_sge })) => {
                let sges = self.begin_receive(head, payload, max_sge)?;
                let posted = self.device.post_shared_receive(id, head.id, sges);
                posted.map_err(|errno| overfills(*head, errno))
            }
            _ => Err(bad(*head, "names no queue that takes it")),
        }
    }

    /// Posts the sends that came before a receive, and returns its entries.
    #[inline(always)]
    fn begin_receive(
        &mut self,
        head: &Head,
        payload: &'payload [u64],
        max_sge: u32,
    ) -> Result<&'payload [Sge], Violation> {
        let suits = !head.flags.contains(SendFlags::INLINE) && head.count <= max_sge;
        let sges = sges_in(payload, head.count).filter(|_| suits);
        let sges = sges.ok_or_else(|| bad(*head, "does not suit the queue"))?;
        self.traffic.receives += 1;
        self.flush().map(|()| sges)
    }

    #[inline(always)]
    fn add_send(
        &mut self,
        qp: &Qp,
        head: &Head,
        payload: &'payload [u64; MAX_PAYLOAD_WORDS],
    ) -> Result<(), Violation> {
        let Head { opcode, flags, count, id, immediate, .. } = *head;
        let data = if !flags.contains(SendFlags::INLINE) {
            let sges = sges_in(&payload[head.operand_words()..], count);
            sges.filter(|_| count <= qp.capacity.max_send_sge).map(Data::Registered)
        } else if opcode.carries_data() {
            let bytes = payload.as_bytes().get(..count as usize);
            bytes.filter(|_| count <= qp.capacity.max_inline_data).map(Data::Inline)
        } else {
            return Err(bad(*head, "cannot be inline"));
        };
        let data = data.filter(|_| qp.state.takes_sends());
        let data = data.ok_or_else(|| bad(*head, "does not suit the QP"))?;
        if self.qp != qp.id {
            self.flush()?;
            self.qp = qp.id;
        }
        let target = decode_target(self.objects, qp, head, [payload[0], payload[1]])
            .ok_or_else(|| bad(*head, "names an object that does not exist"))?;
        let request =
            SendRequest { id, opcode, flags: flags & SendFlags::all(), immediate, target };
        // There is room for a whole turn.
        let _ = self.sends.push((request, data));
        self.traffic.sends += 1;
        self.traffic.send_bytes = self.traffic.send_bytes.wrapping_add(data.length());
        if opcode == Opcode::BIND_WINDOW { self.flush() } else { Ok(()) }
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), Violation> {
        if !self.sends.is_empty() {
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

#[inline(always)]
fn body(objects: &Handles<Object>, handle: Handle) -> Option<&Body> {
    objects.get(handle).map(|object| &object.body)
}

/// The ring holds entries in the layout of [`Sge`].
#[inline(always)]
fn sges_in(words: &[u64], count: u32) -> Option<&[Sge]> {
    Some(<[Sge]>::ref_from_prefix_with_elems(words.as_bytes(), count as usize).ok()?.0)
}

#[inline(always)]
fn decode_target(
    objects: &Handles<Object>,
    qp: &Qp,
    head: &Head,
    [first, second]: [u64; 2],
) -> Option<Target> {
    let (address, rkey) = (head.target, head.key);
    let named = |bits: u64| body(objects, Handle { bits: bits as u32 });
    Some(match head.opcode {
        _ if qp.transport == QpType::UD => {
            let &Body::Ah(ah) = named(address)? else { return None };
            Target::Datagram { ah, qpn: (address >> 32) as u32 & 0xff_ffff, qkey: head.key }
        }
        Opcode::WRITE | Opcode::WRITE_WITH_IMMEDIATE | Opcode::READ => {
            Target::Memory { address, rkey }
        }
        Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => {
            Target::Atomic { address, rkey, compare_add: first, swap: second }
        }
        Opcode::BIND_WINDOW => {
            let (&Body::Mw(window), &Body::Mr(region)) = (named(first)?, named(first >> 32)?)
            else {
                return None;
            };
            let access = Access::from_bits_retain(head.immediate) & Access::REMOTE;
            Target::Window(Bind { window, region, address, length: second, rkey, access })
        }
        _ => Target::None,
    })
}

fn fail_qp(device: &mut dyn Device, qp: QpId) -> Result<(), Violation> {
    let attr = QpAttr { state: QpState::ERROR, ..QpAttr::default() };
    device
        .modify_qp(qp, &attr, QpAttrMask::STATE)
        .map_err(|error| format!("a QP cannot be stopped: {error}"))
}

#[cold]
fn overfills(head: Head, errno: Errno) -> Violation {
    bad(head, &format!("overfills its queue ({errno:?})"))
}

#[cold]
fn bad(head: Head, fault: &str) -> Violation {
    format!("a request with opcode {} on handle {:#x} {fault}", head.opcode.0, head.queue.bits)
}
