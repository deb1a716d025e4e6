//! Memory regions, and the check of a scatter/gather entry against them.
//!
//! A region is registered under the guest's address, which is what peers name. Most providers hand
//! an entry's address to the hardware unread, and those get the guest's address too.
//!
//! Others use it as a pointer: hns delivers a small message inside its completion, and `ibv_poll_cq`
//! copies it to that address. For these a region gets a [`View`] in this process, and each entry is
//! translated to the view's address. If peers may reach the region, that takes a second registration.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use slab::Slab;
use univerbs_device::{Access, ContextId, Errno, Error, Mapping, MrId, PdId, Result, Sge};

use crate::errors::failed;
use crate::ffi::verbs::ibv_mr;
use crate::objects::Object;

/// Each view is a mapping. With the guests' own, these stay below Linux's `vm.max_map_count`.
const MAX_VIEWS: usize = 12 << 10;

/// A region's pages, at addresses that nothing else uses. Each request that may be copied there
/// keeps it mapped, also once the region is deregistered.
pub struct View {
    pub memory: Mapping,
    revoked: AtomicBool,
    _counted: Arc<()>,
}

impl View {
    /// Takes the guest's pages away. A late copy then lands in memory that nobody reads.
    fn revoke(&self) {
        self.revoked.store(true, Relaxed);
        if let Err(error) = self.memory.replace_with_zeros() {
            tracing::error!(%error, "cannot take a deregistered region's pages from its provider");
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Relaxed)
    }
}

pub struct Region {
    /// The registration whose keys the guest has. It is null while, and after, it is deregistered.
    pub verbs: Object<ibv_mr>,
    /// The second registration, under the view's address, or null.
    pub alias: Object<ibv_mr>,
    pub pd: PdId,
    pub lkey: u32,
    pub access: Access,
    pub iova: u64,
    pub memory: Mapping,
    pub view: Option<Arc<View>>,
    /// The key and the first address of the region in what the provider is given.
    pub provider_lkey: u32,
    pub provider_address: u64,
}

impl Region {
    #[inline(always)]
    pub fn contains(&self, address: u64, length: u64) -> bool {
        let (offset, size) = (address.wrapping_sub(self.iova), self.memory.len() as u64);
        offset <= size && length <= size - offset
    }

    /// The entry for the provider, given one that the region [contains](Self::contains).
    #[inline(always)]
    pub fn translate(&self, sge: &Sge) -> Sge {
        let address = self.provider_address + (sge.address - self.iova);
        Sge { address, length: sge.length, lkey: self.provider_lkey }
    }
}

#[derive(Default)]
pub struct Regions {
    pub table: Slab<Region>,
    by_key: FxHashMap<u64, MrId>,
    /// Each view has a clone.
    views: Arc<()>,
}

#[inline(always)]
fn key(pd: PdId, lkey: u32) -> u64 {
    u64::from(pd.0) << 32 | u64::from(lkey)
}

impl Regions {
    /// The region that a QP in `pd` may use with `access` under `lkey`.
    #[inline(always)]
    pub fn find(&self, pd: PdId, lkey: u32, access: Access) -> Option<&Region> {
        let region = &self.table[self.by_key.get(&key(pd, lkey))?.index()];
        region.access.contains(access).then_some(region)
    }

    pub fn new_view(&self, memory: Mapping) -> Result<Arc<View>> {
        if Arc::strong_count(&self.views) > MAX_VIEWS {
            let hint = format!(
                "this provider takes {MAX_VIEWS} regions, and a deregistered one counts while a request names it"
            );
            return Err(Error::new(Errno::ENOMEM, hint));
        }
        let memory =
            memory.into_exclusive().map_err(|error| failed("mapping the region", error))?;
        Ok(Arc::new(View { memory, revoked: AtomicBool::new(false), _counted: self.views.clone() }))
    }

    pub fn insert(&mut self, region: Region) -> MrId {
        let id = MrId(self.table.vacant_key() as u32);
        self.by_key.insert(key(region.pd, region.lkey), id);
        self.table.insert(region);
        id
    }

    pub fn remove(&mut self, id: MrId) {
        let region = self.table.remove(id.index());
        // If only half of the region could be deregistered, its key may have passed to another.
        if self.by_key.get(&key(region.pd, region.lkey)) == Some(&id) {
            self.by_key.remove(&key(region.pd, region.lkey));
        }
        region.view.filter(|view| Arc::strong_count(view) > 1).inspect(|view| view.revoke());
    }

    pub fn remove_all_of(&mut self, context: ContextId) {
        let left = self.table.iter().filter(|(_, region)| region.verbs.context == context);
        for index in left.map(|(index, _)| index).collect::<Vec<_>>() {
            self.remove(MrId(index as u32));
        }
    }
}
