//! The verbs on protection domains, regions and windows.

use std::ptr;

use rustix::process::{Resource, getrlimit};
use univerbs_device::*;

use crate::HostHca;
use crate::errors::{created, done};
use crate::ffi::verbs::*;
use crate::objects::{Object, Window};
use crate::regions::Region;

/// What a registration needs. It is all that the background thread gets.
struct Registrar {
    api: &'static Verbs,
    pd: Object<ibv_pd>,
    memory: Mapping,
}

impl Registrar {
    fn register_once(&self, iova: u64, access: Access) -> Result<Object<ibv_mr>> {
        let (pd, start, length) = (self.pd.as_ptr(), self.memory.as_ptr(), self.memory.len());
        // SAFETY: the proxy frees no domain while a verb on it runs, and the range is all of `memory`.
        let mr = unsafe { (self.api.ibv_reg_mr_iova2)(pd, start, length, iova, access.bits()) };
        created("ibv_reg_mr", mr).map(|mr| self.pd.sibling(mr)).map_err(|mut error| {
            let limit = getrlimit(Resource::Memlock).current;
            if let (Errno::ENOMEM | Errno::EPERM, Some(limit)) = (error.errno, limit) {
                let (wanted, limit) = (length.div_ceil(1024), limit / 1024);
                error.hint += &format!(
                    ". It cannot lock {wanted} KiB more under a locked-memory limit of {limit} KiB: \
                     raise `ulimit -l`, or memlock in /etc/security/limits.conf"
                );
            }
            error
        })
    }

    /// Key 0 is privileged on some devices. While it is held, a second try gets another.
    fn register(&self, iova: u64, access: Access) -> Result<Object<ibv_mr>> {
        let first = self.register_once(iova, access)?;
        // SAFETY: the region was just made.
        let ibv_mr { lkey, rkey, .. } = unsafe { *first.as_ptr() };
        if lkey != 0 && (rkey != 0 || !access.intersects(Access::REMOTE)) {
            return Ok(first);
        }
        let second = self.register_once(iova, access);
        // SAFETY: nothing else knows of the first region.
        unsafe { (self.api.ibv_dereg_mr)(first.as_ptr()) };
        second
    }

    /// Returns the guest's registration, and an alias if the provider needs another address.
    fn register_both(
        &self,
        iova: u64,
        provider_address: u64,
        access: Access,
    ) -> Result<[Object<ibv_mr>; 2]> {
        let none = self.pd.sibling(ptr::null_mut());
        if iova == provider_address || !access.intersects(Access::REMOTE | Access::MW_BIND) {
            return Ok([self.register(provider_address, access)?, none]);
        }
        let mr = self.register(iova, access)?;
        let alias = self.register(provider_address, access & Access::LOCAL_WRITE);
        if alias.is_err() {
            // SAFETY: nothing else knows of the first region.
            unsafe { (self.api.ibv_dereg_mr)(mr.as_ptr()) };
        }
        Ok([mr, alias?])
    }
}

impl HostHca {
    pub(crate) fn add_pd(&mut self, context: ContextId) -> Result<PdId> {
        let verbs = self.contexts[context.index()].verbs;
        // SAFETY: the context is in its table.
        let pd = created("ibv_alloc_pd", unsafe { (self.api.ibv_alloc_pd)(verbs) })?;
        Ok(PdId(self.pds.insert(Object::new(pd, context)) as u32))
    }

    pub(crate) fn remove_pd(&mut self, pd: PdId) -> Result<()> {
        // SAFETY: the domain is in its table, and leaves it if this succeeds.
        done("ibv_dealloc_pd", unsafe {
            (self.api.ibv_dealloc_pd)(self.pds[pd.index()].as_ptr())
        })?;
        self.pds.remove(pd.index());
        Ok(())
    }

    pub(crate) fn add_region(
        &mut self,
        pd: PdId,
        memory: Mapping,
        iova: u64,
        access: Access,
    ) -> Result<Started<Registered>> {
        let (view, memory, provider_address) = if self.outstanding.is_some() {
            let view = self.regions.new_view(memory)?;
            let (memory, address) = (view.memory.clone(), view.memory.as_ptr().expose_provenance());
            (Some(view), memory, address as u64)
        } else {
            (None, memory, iova)
        };
        let registrar =
            Registrar { api: self.api, pd: self.pds[pd.index()], memory: memory.clone() };
        Ok(Started::slow(
            move || registrar.register_both(iova, provider_address, access),
            move |hca: &mut Self, outcome| {
                let [verbs, alias] = hca.explain(outcome)?;
                // SAFETY: the region was just made, and so was the alias unless it is null.
                let (ibv_mr { lkey, rkey, .. }, alias_lkey) =
                    unsafe { (*verbs.as_ptr(), alias.as_ptr().as_ref().map(|alias| alias.lkey)) };
                let provider_lkey = alias_lkey.unwrap_or(lkey);
                let region = Region {
                    verbs,
                    alias,
                    pd,
                    lkey,
                    access,
                    iova,
                    memory,
                    view,
                    provider_lkey,
                    provider_address,
                };
                Ok(Registered { mr: hca.regions.insert(region), lkey, rkey })
            },
        ))
    }

    pub(crate) fn remove_region(&mut self, id: MrId) -> Started<()> {
        let (api, region) = (self.api, &mut self.regions.table[id.index()]);
        // A bind that is posted meanwhile must not find the pointer.
        let none = region.verbs.sibling(ptr::null_mut());
        let mut left = [&mut region.verbs, &mut region.alias].map(|mr| std::mem::replace(mr, none));
        Started::slow(
            move || {
                let outcome =
                    left.iter_mut().filter(|mr| !mr.as_ptr().is_null()).try_for_each(|mr| {
                        // SAFETY: this is the only pointer to the registration, and success clears it.
                        done("ibv_dereg_mr", unsafe { (api.ibv_dereg_mr)(mr.as_ptr()) })
                            .map(|()| *mr = none)
                    });
                (outcome, left)
            },
            move |hca: &mut Self, (outcome, left)| {
                let region = &mut hca.regions.table[id.index()];
                [region.verbs, region.alias] = left;
                hca.explain(outcome).map(|()| hca.regions.remove(id))
            },
        )
    }

    /// A local key that the hardware refuses on every QP of `context`. `page` is any mapped memory.
    pub(crate) fn decoy_key(&mut self, context: ContextId, page: Mapping) -> Result<u32> {
        let (api, own) = (self.api, &mut self.contexts[context.index()]);
        let mr = match own.decoy {
            Some(mr) => mr,
            None => {
                // SAFETY: the context is in its table.
                let pd = created("ibv_alloc_pd", unsafe { (api.ibv_alloc_pd)(own.verbs) })?;
                let (pd, address) = (Object::new(pd, context), page.as_ptr().addr() as u64);
                let mr = Registrar { api, pd, memory: page }.register(address, Access::empty());
                // SAFETY: nothing else knows of the domain.
                let mr = mr.inspect_err(|_| _ = unsafe { (api.ibv_dealloc_pd)(pd.as_ptr()) })?;
                *own.decoy.insert(mr.as_ptr())
            }
        };
        // SAFETY: the decoy lasts as long as its context.
        Ok(unsafe { (*mr).lkey })
    }

    pub(crate) fn add_window(&mut self, pd: PdId) -> Result<(MwId, u32)> {
        let pd = self.pds[pd.index()];
        let unsupported = || Error::new(Errno::EOPNOTSUPP, "memory windows are unsupported");
        // SAFETY: the domain is in its table, so its context is open. The window is read once made.
        let (mw, rkey) = unsafe {
            let alloc = (*(*pd.as_ptr()).context).alloc_mw.ok_or_else(unsupported)?;
            let mw = created("ibv_alloc_mw", alloc(pd.as_ptr(), IBV_MW_TYPE_2))?;
            (mw, (*mw).rkey)
        };
        Ok((
            MwId(self.mws.insert(Window { verbs: pd.sibling(mw), bound_through: None }) as u32),
            rkey,
        ))
    }

    /// Frees the provider's window, and leaves ours in its table.
    pub(crate) fn release_window(&mut self, id: MwId) -> Result<()> {
        let verbs = &mut self.mws[id.index()].verbs;
        let mw = verbs.as_ptr();
        if !mw.is_null() {
            // SAFETY: the window is in its table, and its pointer is cleared if this succeeds.
            let code = unsafe { (*(*mw).context).dealloc_mw.map(|dealloc| dealloc(mw)) };
            done("ibv_dealloc_mw", code.unwrap_or(libc::EOPNOTSUPP))?;
            *verbs = verbs.sibling(ptr::null_mut());
        }
        Ok(())
    }
}
