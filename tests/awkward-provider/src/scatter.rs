//! Messages that arrive inside their completion, and the copy that `ibv_poll_cq` then makes.
//!
//! The length of a message is not known when its receive is posted. So soft0 always delivers the
//! first bytes to a slot of ours, and the poll finds out which way they must go from there.

use std::collections::HashMap;

use univerbs_device::*;

use crate::hardware::{Hardware, Record};
use crate::memory;

const CQE_BYTES: u32 = 64;
const SLOTS: u32 = 1 << 22;
/// The top half of a slot's work request identifier.
const MARK: u64 = 0xa3c5 << 48;

#[derive(Default)]
pub struct Scatter {
    slots: Option<Mapping>,
    free_slots: Vec<u64>,
    /// The slots' registration in each protection domain.
    keys: HashMap<PdId, Registered>,
    requests: HashMap<u64, Request>,
    count: u64,
}

struct Request {
    id: u64,
    queue: Cookie,
    pd: PdId,
    slot: u64,
    sges: Vec<Sge>,
}

impl Hardware {
    /// The identifier and the list that soft0 gets in place of `id` and `sges`.
    pub fn divert(
        &mut self,
        pd: PdId,
        queue: Cookie,
        id: u64,
        sges: &[Sge],
    ) -> Result<(u64, Vec<Sge>)> {
        let scatter = &mut self.scatter;
        let slots = match &scatter.slots {
            Some(slots) => slots,
            None => scatter.slots.insert(memory::blank((SLOTS * CQE_BYTES) as usize)?),
        };
        let lkey = match scatter.keys.get(&pd) {
            Some(key) => key.lkey,
            None => {
                let key = self.soft.register(pd, slots.clone(), 0, Access::LOCAL_WRITE)?;
                scatter.keys.entry(pd).or_insert(key).lkey
            }
        };
        let unused = scatter.requests.len() as u64 * u64::from(CQE_BYTES);
        let (slot, mut room) = (scatter.free_slots.pop().unwrap_or(unused), CQE_BYTES);
        let mut list = vec![Sge::default()];
        list.extend(sges.iter().map(|sge| {
            let skipped = sge.length.min(room);
            room -= skipped;
            Sge {
                address: sge.address.wrapping_add(skipped.into()),
                length: sge.length - skipped,
                ..*sge
            }
        }));
        list[0] = Sge { address: slot, length: CQE_BYTES - room, lkey };
        scatter.count += 1;
        scatter
            .requests
            .insert(MARK | scatter.count, Request { id, queue, pd, slot, sges: sges.into() });
        Ok((MARK | scatter.count, list))
    }

    /// Delivers what a completion carries. One whose queue has been reset is dropped.
    pub fn deliver(&mut self, mut wc: WorkCompletion) -> Option<WorkCompletion> {
        if wc.id >> 48 != MARK >> 48 {
            return Some(wc);
        }
        let request = self.scatter.take(wc.id)?;
        wc.id = request.id;
        if wc.status != WcStatus::SUCCESS || wc.opcode == WcOpcode::RECEIVE_WRITE_IMMEDIATE {
            return Some(wc);
        }
        let (mut bytes, length) = ([0; CQE_BYTES as usize], wc.byte_len);
        self.scatter.slots.as_ref()?.read(request.slot as usize, &mut bytes)?;
        let mut rest = &bytes[..length.min(CQE_BYTES) as usize];
        for sge in &request.sges {
            let part = rest.split_off(..rest.len().min(sge.length as usize))?;
            if length <= CQE_BYTES {
                let target = std::ptr::with_exposed_provenance_mut(sge.address as usize);
                // SAFETY: nothing makes this safe but the caller's choice of address. That is the habit.
                unsafe { std::ptr::copy(part.as_ptr(), target, part.len()) };
            } else if !part.is_empty() && self.write_by_key(request.pd, sge, part).is_none() {
                wc.status = WcStatus::LOCAL_PROTECTION_ERROR;
            }
        }
        Some(wc)
    }

    /// As the hardware writes the start of a long message.
    fn write_by_key(&self, pd: PdId, sge: &Sge, bytes: &[u8]) -> Option<()> {
        // SAFETY: `regions` holds live regions.
        let region = unsafe { Record::private(*self.regions.get(&sge.lkey)?) };
        (region.pd == pd && region.access.contains(Access::LOCAL_WRITE)).then_some(())?;
        region.memory.write(sge.address.checked_sub(region.iova)? as usize, bytes)
    }

    /// Forgets the slots' registration in a domain that is about to go.
    pub fn release_slots(&mut self, pd: PdId) -> Result<()> {
        self.scatter.keys.remove(&pd).map_or(Ok(()), |key| self.soft.deregister(key.mr))
    }
}

impl Scatter {
    fn take(&mut self, id: u64) -> Option<Request> {
        self.requests.remove(&id).inspect(|request| self.free_slots.push(request.slot))
    }

    /// Forgets the requests of a queue that has been reset or destroyed.
    pub fn forget(&mut self, queue: Cookie) {
        let gone = self.requests.extract_if(|_, request| request.queue == queue);
        self.free_slots.extend(gone.map(|(_, request)| request.slot));
    }
}
