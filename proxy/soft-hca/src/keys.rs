//! Memory regions and windows, by key. A key is an index above an 8-bit tag.

use std::collections::VecDeque;
use std::mem;

use univerbs_device::{Access, Bind, Data, Errno, Error, Mapping, PdId, Result, Sge};

use crate::copy::{Source, Span, Spans};

const TAG_BITS: u32 = 8;
const MAX_INDEX: usize = (1 << (32 - TAG_BITS)) - 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Region,
    /// It works through every QP of its domain, and each bind replaces the last.
    Type1Window,
    /// It works through the QP that has bound it, until it is invalidated.
    Type2Window,
}

struct Entry {
    key: u32,
    pd: PdId,
    /// Absent in an unbound window, and in a free entry.
    grant: Option<Grant>,
    kind: Kind,
    bound_windows: u32,
}

struct Grant {
    memory: Mapping,
    iova: u64,
    access: Access,
    /// For a window: the index of its region.
    region: Option<u32>,
    /// For a type 2 window: the number of the only QP through which it works.
    qp: Option<u32>,
}

pub struct Keys {
    entries: Vec<Entry>,
    /// First in, first out, so that a key comes round as late as it can.
    free: VecDeque<u32>,
}

impl Default for Keys {
    /// Index 0 is never used, so no key is 0.
    fn default() -> Self {
        Self { entries: vec![Entry::free(0)], free: VecDeque::new() }
    }
}

impl Entry {
    fn free(key: u32) -> Self {
        Self { key, pd: PdId(u32::MAX), grant: None, kind: Kind::Region, bound_windows: 0 }
    }
}

/// What the region under a window must allow.
fn access_needed_for(bind: &Bind) -> Access {
    let writes = bind.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    if writes { Access::MW_BIND | Access::LOCAL_WRITE } else { Access::MW_BIND }
}

impl Keys {
    pub fn len(&self) -> usize {
        self.entries.len() - 1 - self.free.len()
    }

    /// Returns the region's index and key.
    pub fn add_region(
        &mut self,
        pd: PdId,
        memory: Mapping,
        iova: u64,
        access: Access,
    ) -> Result<(u32, u32)> {
        let (index, key) = self.insert(pd, Kind::Region)?;
        self.entries[index as usize].grant =
            Some(Grant { memory, iova, access, region: None, qp: None });
        Ok((index, key))
    }

    /// Adds an entry that grants nothing yet. Returns its index and key.
    pub fn insert(&mut self, pd: PdId, kind: Kind) -> Result<(u32, u32)> {
        let index = match self.free.pop_front() {
            Some(index) => index,
            None if self.entries.len() > MAX_INDEX => {
                return Err(Error::new(Errno::ENOMEM, "soft0 has no keys left"));
            }
            None => {
                self.entries.push(Entry::free(0));
                self.entries.len() as u32 - 1
            }
        };
        let entry = &mut self.entries[index as usize];
        let key = index << TAG_BITS | u32::from((entry.key as u8).wrapping_add(1));
        *entry = Entry { key, pd, kind, grant: None, bound_windows: 0 };
        Ok((index, key))
    }

    fn check_no_windows(&self, region: u32) -> Result<()> {
        match self.entries[region as usize].bound_windows {
            0 => Ok(()),
            count => {
                Err(Error::new(Errno::EBUSY, format!("{count} windows are bound to the region")))
            }
        }
    }

    /// Each of two regions takes the other's index and key.
    pub fn swap(&mut self, first: u32, second: u32) -> Result<()> {
        self.check_no_windows(first).and(self.check_no_windows(second))?;
        if let Ok([a, b]) = self.entries.get_disjoint_mut([first as usize, second as usize]) {
            mem::swap(&mut a.grant, &mut b.grant);
            mem::swap(&mut a.pd, &mut b.pd);
        }
        Ok(())
    }

    pub fn remove(&mut self, index: u32) -> Result<()> {
        self.check_no_windows(index)?;
        self.revoke(index);
        let entry = &mut self.entries[index as usize];
        *entry = Entry::free(entry.key);
        self.free.push_back(index);
        Ok(())
    }

    fn revoke(&mut self, index: u32) {
        if let Some(Grant { region: Some(region), .. }) = self.entries[index as usize].grant.take()
        {
            self.entries[region as usize].bound_windows -= 1;
        }
    }

    /// Binds a window for the QP numbered `qp` in `pd`, if all is in order.
    pub fn bind(&mut self, pd: PdId, qp: u32, bind: &Bind) -> Option<()> {
        let (window, region) =
            (self.entries.get(bind.window.0 as usize)?, self.entries.get(bind.region.0 as usize)?);
        let under =
            region.grant.as_ref().filter(|_| region.kind == Kind::Region && region.pd == pd)?;
        let needed = access_needed_for(bind);
        let qp = match window.kind {
            _ if window.pd != pd => return None,
            Kind::Type1Window => None,
            Kind::Type2Window if window.grant.is_none() && bind.length > 0 => Some(qp),
            _ => return None,
        };
        // A bind of no bytes unbinds, and needs no region.
        let mut grant = None;
        if bind.length > 0 {
            let offset =
                bind.address.checked_sub(under.iova).filter(|_| under.access.contains(needed))?;
            let memory = under.memory.slice(offset as usize, bind.length as usize)?;
            let (iova, access, region) = (bind.address, bind.access, Some(bind.region.0));
            grant = Some(Grant { memory, iova, access, region, qp });
            self.entries[bind.region.0 as usize].bound_windows += 1;
        }
        self.revoke(bind.window.0);
        let window = &mut self.entries[bind.window.0 as usize];
        (window.key, window.grant) =
            (bind.window.0 << TAG_BITS | u32::from(bind.rkey as u8), grant);
        Some(())
    }

    /// Why [`bind`](Self::bind) has refused.
    pub fn explain_bind(&self, pd: PdId, bind: &Bind) -> String {
        let [window, region] =
            [bind.window.0, bind.region.0].map(|index| &self.entries[index as usize]);
        let sge = Sge {
            address: bind.address,
            length: bind.length.try_into().unwrap_or(u32::MAX),
            lkey: region.key,
        };
        if window.pd != pd {
            "the window is of another protection domain".into()
        } else if window.kind == Kind::Type2Window && window.grant.is_some() {
            format!("the window is still bound, as rkey {:#x}", window.key)
        } else {
            let cause = self.explain(pd, None, &sge, access_needed_for(bind));
            cause.unwrap_or_else(|| format!("the length is {}", bind.length))
        }
    }

    /// Whether `key` is that of a type 2 window that is bound in `pd`, and if `qp` is given, for
    /// that QP.
    pub fn can_invalidate(&self, pd: PdId, qp: Option<u32>, key: u32) -> bool {
        let bound_qp = self.grant(pd, key).and_then(|grant| grant.qp);
        bound_qp.is_some_and(|bound_qp| qp.is_none_or(|qp| qp == bound_qp))
    }

    /// The caller has found that it can.
    pub fn invalidate(&mut self, key: u32) {
        self.revoke(key >> TAG_BITS);
    }

    #[inline(always)]
    fn grant(&self, pd: PdId, key: u32) -> Option<&Grant> {
        let entry = self.entries.get((key >> TAG_BITS) as usize)?;
        entry.grant.as_ref().filter(|_| entry.key == key && entry.pd == pd)
    }

    /// Why `sge` is refused with `access`, if it is. `qp` is the QP whose peer asks, and is absent for a
    /// local entry. This tells of nothing outside `pd`.
    pub fn explain(&self, pd: PdId, qp: Option<u32>, sge: &Sge, access: Access) -> Option<String> {
        let key = format!("{} {:#x}", if qp.is_some() { "rkey" } else { "lkey" }, sge.lkey);
        let Some(grant) = self.grant(pd, sge.lkey).filter(|it| qp.is_some() || it.region.is_none())
        else {
            return Some(format!("{key} names no memory of the QP's protection domain"));
        };
        let (start, end) = (grant.iova, grant.iova + grant.memory.len() as u64);
        let wanted_end = sge.address.saturating_add(sge.length.into());
        if !grant.access.contains(access) {
            Some(format!("{key} lacks the access {access:?}, and has {:?}", grant.access))
        } else if let Some(bound) = grant.qp.filter(|&bound| Some(bound) != qp) {
            Some(format!("{key} is a window that works only through QP {bound:#x}"))
        } else if sge.address < start || wanted_end > end {
            let wanted = format!("{:#x}..{wanted_end:#x}", sge.address);
            Some(format!("{wanted} is outside the range of {key}, which is {start:#x}..{end:#x}"))
        } else {
            None
        }
    }

    /// The memory that a peer of the QP numbered `qp` asks for.
    #[inline(always)]
    pub fn remote<const W: bool>(
        &self,
        pd: PdId,
        qp: u32,
        sge: Sge,
        access: Access,
    ) -> Option<Span<'_, W>> {
        let grant = self.grant(pd, sge.lkey)?;
        if !grant.access.contains(access) || grant.qp.is_some_and(|bound_qp| bound_qp != qp) {
            return None;
        }
        Span::within(&grant.memory, sge.address.checked_sub(grant.iova)?, sge.length.into())
    }

    /// The memory of one local entry.
    #[inline(always)]
    pub fn piece<const W: bool>(&self, pd: PdId, sge: &Sge) -> Option<Span<'_, W>> {
        let grant = self.grant(pd, sge.lkey)?;
        if grant.region.is_some() || W && !grant.access.contains(Access::LOCAL_WRITE) {
            return None;
        }
        Span::within(&grant.memory, sge.address.checked_sub(grant.iova)?, sge.length.into())
    }

    /// Adds the memory of a local list to `spans`. An empty entry needs no key.
    #[inline(always)]
    pub fn local<'a, const W: bool>(
        &'a self,
        pd: PdId,
        sges: &[Sge],
        spans: &mut Spans<'a, W>,
    ) -> Option<()> {
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            spans.push(self.piece(pd, sge)?).ok()?;
        }
        Some(())
    }

    /// Adds what a SEND or WRITE reads to `spans`.
    #[inline(always)]
    pub fn gather<'a>(
        &'a self,
        pd: PdId,
        data: Data<'a>,
        spans: &mut Spans<'a, false>,
    ) -> Option<()> {
        match data {
            Data::Registered(sges) => self.local(pd, sges, spans),
            Data::Inline(bytes) => spans.push(Source::of(bytes)).ok(),
        }
    }
}
