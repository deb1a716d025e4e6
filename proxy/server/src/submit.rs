//! Requests on their way from a guest's ring to the device. Each is copied once, then checked.
//!
//! The guest's library refuses a bad post itself, so one that arrives here breaks the protocol.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::submission::{
    Head, MAX_PAYLOAD_WORDS, MAX_SGE, RECEIVE, RESERVED_ID_BIT, SHARED_RECEIVE, decode_sge,
};
use univerbs_device::{
    Access, Bind, Data, Device, Opcode, PostRefusal, QpAttr, QpAttrMask, QpId, QpState, QpType,
    SendFlags, SendList, SendRequest, Sge, Target,
};
use zerocopy::IntoBytes;

use crate::context::{Body, Context, Object, Qp};
use crate::handles::Handles;
use crate::mapped::SubmissionRing;
use crate::status::Traffic;
use crate::violation::Violation;

/// A turn's share for one guest.
pub(crate) const REQUESTS_PER_TURN: usize = 32;

/// The proxy's copies of requests. All guests take turns with it.
pub(crate) struct Staging {
    payload: [u64; MAX_PAYLOAD_WORDS],
    sges: [Sge; MAX_SGE as usize],
    /// Adjacent sends of one queue pair.
    list: SendList,
    list_qp: QpId,
}

impl Default for Staging {
    fn default() -> Self {
        Self {
            payload: [0; _],
            sges: [Sge::default(); _],
            list: SendList::default(),
            list_qp: QpId(0),
        }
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
        let mut count = 0;
        self.list.clear();
        while count < budget {
            let taken = ring.take(&mut self.payload);
            let Some(head) = taken.map_err(|slot| format!("a malformed slot: {slot:?}"))? else {
                break;
            };
            self.accept(device, &context.objects, &head, traffic)?;
            count += 1;
        }
        self.flush(device)?;
        // Only now, because a guest may move a QP to another ring once its slots are free.
        ring.release();
        Ok(count)
    }

    #[inline(always)]
    fn accept(
        &mut self,
        device: &mut dyn Device,
        objects: &Handles<Object>,
        head: &Head,
        traffic: &mut Traffic,
    ) -> Result<(), Violation> {
        let inline = head.flags.contains(SendFlags::INLINE);
        match (head.opcode, body(objects, head.queue)) {
            _ if head.id & RESERVED_ID_BIT != 0 => Err(bad(head, "uses the reserved bit")),
            (RECEIVE, Some(Body::Qp(qp))) => {
                if inline
                    || qp.has_srq
                    || !qp.state.takes_receives()
                    || head.count > qp.capacity.max_recv_sge
                {
                    return Err(bad(head, "does not suit the QP"));
                }
                self.flush(device)?;
                traffic.receives += 1;
                let sges = decode_sges(&self.payload, head.count, &mut self.sges);
                device.post_receive(qp.id, head.id, sges).or_else(|_| {
                    fail_qp(device, qp.id)?;
                    let stand_in = device.post_receive(qp.id, head.id | RESERVED_ID_BIT, &[]);
                    stand_in.map_err(|errno| bad(head, &format!("overfills its queue ({errno:?})")))
                })
            }
            (SHARED_RECEIVE, Some(&Body::Srq { id, max_sge }))
                if !inline && head.count <= max_sge =>
            {
                self.flush(device)?;
                traffic.receives += 1;
                let sges = decode_sges(&self.payload, head.count, &mut self.sges);
                device
                    .post_shared_receive(id, head.id, sges)
                    .map_err(|errno| bad(head, &format!("overfills its queue ({errno:?})")))
            }
            (opcode, Some(Body::Qp(qp))) if opcode.runs_on(qp.transport) => {
                let limit = match inline {
                    true if opcode.carries_data() => qp.capacity.max_inline_data,
                    true => return Err(bad(head, "cannot be inline")),
                    false => qp.capacity.max_send_sge,
                };
                if !qp.state.takes_sends() || head.count > limit {
                    return Err(bad(head, "does not suit the QP"));
                }
                if self.list_qp != qp.id {
                    self.flush(device)?;
                    self.list_qp = qp.id;
                }
                let target = decode_target(objects, qp, head, [self.payload[0], self.payload[1]])
                    .ok_or_else(|| bad(head, "names an object that does not exist"))?;
                let (data, bytes) = if inline {
                    (
                        Data::Inline(&self.payload.as_bytes()[..head.count as usize]),
                        head.count.into(),
                    )
                } else {
                    let sges = decode_sges(
                        &self.payload[head.operand_words()..],
                        head.count,
                        &mut self.sges,
                    );
                    (Data::Registered(sges), sges.iter().map(|sge| u64::from(sge.length)).sum())
                };
                let flags = head.flags & SendFlags::all();
                self.list.push(
                    SendRequest { id: head.id, opcode, flags, immediate: head.immediate, target },
                    data,
                );
                traffic.sends += 1;
                traffic.send_bytes = traffic.send_bytes.wrapping_add(bytes);
                if opcode == Opcode::BIND_WINDOW { self.flush(device) } else { Ok(()) }
            }
            _ => Err(bad(head, "names no queue that takes it")),
        }
    }

    #[inline(always)]
    fn flush(&mut self, device: &mut dyn Device) -> Result<(), Violation> {
        if !self.list.is_empty() {
            if let Err(refusal) = device.post_send(self.list_qp, &self.list) {
                self.refuse_late(device, refusal)?;
            }
            self.list.clear();
        }
        Ok(())
    }

    /// An error that overtook earlier requests would free their buffers in flight. So the queue pair
    /// fails, and empty sends flush through the device in place of the rest of the list.
    #[cold]
    fn refuse_late(&self, device: &mut dyn Device, refusal: PostRefusal) -> Result<(), Violation> {
        fail_qp(device, self.list_qp)?;
        let mut stand_ins = SendList::default();
        for (request, _) in self.list.iter().skip(refusal.index) {
            let id = request.id | if stand_ins.is_empty() { RESERVED_ID_BIT } else { 0 };
            let target = if matches!(request.target, Target::Datagram { .. }) {
                request.target
            } else {
                Target::None
            };
            let stand_in = SendRequest {
                id,
                opcode: Opcode::SEND,
                flags: SendFlags::SIGNALLED,
                immediate: 0,
                target,
            };
            stand_ins.push(stand_in, Data::Registered(&[]));
        }
        device
            .post_send(self.list_qp, &stand_ins)
            .map_err(|again| format!("a send overfills its queue ({:?})", again.errno))
    }
}

#[inline(always)]
fn body(objects: &Handles<Object>, handle: Handle) -> Option<&Body> {
    objects.get(handle).map(|object| &object.body)
}

/// A queue's limit keeps `count` within `sges`.
#[inline(always)]
fn decode_sges<'a>(words: &[u64], count: u32, sges: &'a mut [Sge]) -> &'a [Sge] {
    let sges = &mut sges[..count as usize];
    for (sge, &pair) in sges.iter_mut().zip(words.as_chunks().0) {
        *sge = decode_sge(pair);
    }
    sges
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
fn bad(head: &Head, fault: &str) -> Violation {
    format!("a request with opcode {} on handle {:#x} {fault}", head.opcode.0, head.queue.bits)
}
