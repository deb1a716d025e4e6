//! Destroying objects: one that nothing uses, or all of a context, children first.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{Destroy, ObjectKind};
use univerbs_device::{Device, Errno, Error, Result};

use super::hypercall::Hypercall;
use crate::context::{Body, Context, unknown};
use crate::guest::Guest;
use crate::handles::index_of;
use crate::host::Host;
use crate::quota::Usage;

/// Some devices keep a QP while a window is bound through it.
const CHILDREN_FIRST: [ObjectKind; 8] = [
    ObjectKind::CM_ID,
    ObjectKind::MW,
    ObjectKind::QP,
    ObjectKind::SRQ,
    ObjectKind::AH,
    ObjectKind::MR,
    ObjectKind::CQ,
    ObjectKind::PD,
];

impl Hypercall<'_> {
    pub(super) fn destroy(&mut self, Destroy { kind, object: handle }: Destroy) -> Result<()> {
        if kind == ObjectKind::MR {
            return self.deregister(handle);
        }
        let mut freed = Usage::default();
        let outcome = if kind == ObjectKind::CONTEXT {
            let context =
                self.guest.contexts.remove(handle).ok_or_else(|| unknown(kind, handle))?;
            self.guest.schedule.remove_rings(handle);
            self.guest.schedule.forget_queues(|path| path.context == index_of(handle));
            close(&mut *self.host.device, context, &mut freed);
            Ok(())
        } else {
            let context = self
                .guest
                .contexts
                .get_mut(self.context)
                .ok_or_else(|| unknown(ObjectKind::CONTEXT, self.context))?;
            destroy(&mut *self.host.device, context, kind, handle, &mut freed)
        };
        if kind == ObjectKind::CQ && outcome.is_ok() {
            let destroyed = (index_of(self.context), index_of(handle));
            self.guest.schedule.forget_queues(|path| (path.context, path.object) == destroyed);
        }
        self.refund(freed);
        outcome
    }

    /// Unpinning gigabytes takes as long as pinning them.
    fn deregister(&mut self, handle: Handle) -> Result<()> {
        let body = self.context()?.objects.get(handle).map(|object| &object.body);
        let Some(&Body::Mr(mr)) = body else { return Err(unknown(ObjectKind::MR, handle)) };
        let started = self.host.device.start_deregister(mr)?;
        self.finish(started, move |this, ()| {
            let freed = remove(this.context()?, handle);
            this.refund(freed);
            Ok(())
        })
    }
}

/// Closes every context of a guest that is leaving.
pub(crate) fn close_all(host: &mut Host, guest: &mut Guest) {
    if let Some(deferred) = guest.schedule.deferred.take() {
        // This waits for the verb, whose object must be destroyed with the others.
        let _ = (deferred.remainder)(host, guest);
    }
    let handles: Vec<_> = guest.contexts.iter().map(|(handle, _)| handle).collect();
    for context in handles.into_iter().filter_map(|handle| guest.contexts.remove(handle)) {
        close(&mut *host.device, context, &mut Usage::default());
    }
    host.usage.subtract(std::mem::take(&mut guest.usage));
}

fn close(device: &mut dyn Device, mut context: Context, freed: &mut Usage) {
    for kind in CHILDREN_FIRST {
        let of_kind = context.objects.iter().filter(|(_, object)| object.body.kind() == kind);
        for handle in of_kind.map(|(handle, _)| handle).collect::<Vec<_>>() {
            // Closing the context releases what cannot be destroyed.
            let _ = destroy(device, &mut context, kind, handle, freed);
        }
    }
    device.close(context.id);
    context.objects.iter().for_each(|(_, object)| freed.add(object.usage));
    freed.add(context.usage);
}

fn destroy(
    device: &mut dyn Device,
    context: &mut Context,
    kind: ObjectKind,
    handle: Handle,
    freed: &mut Usage,
) -> Result<()> {
    let object = context.objects.get_mut(handle).filter(|object| object.body.kind() == kind);
    let object = object.ok_or_else(|| unknown(kind, handle))?;
    if object.children > 0 {
        let hint = format!("{} objects still use the {kind}: destroy those first", object.children);
        return Err(Error::new(Errno::EBUSY, hint));
    }
    match &mut object.body {
        Body::Pd(pd) => device.dealloc_pd(*pd)?,
        Body::Mr(mr) => device.deregister(*mr)?,
        Body::Mw(mw) => device.dealloc_window(*mw)?,
        Body::Ah(ah) => device.destroy_ah(*ah)?,
        Body::Cm(id) => device.connections().destroy_id(*id),
        Body::Srq { id, .. } => device.destroy_srq(*id)?,
        Body::Cq(relay) => device.destroy_cq(relay.id)?,
        Body::Qp(qp) => {
            while let Some((gid, lid)) = qp.groups.pop() {
                freed.add(Usage::MEMBERSHIP);
                device.detach_multicast(qp.id, gid, lid)?;
            }
            device.destroy_qp(qp.id)?;
        }
    }
    freed.add(remove(context, handle));
    Ok(())
}

/// Takes an object that the device has destroyed out of its table. Returns what it had cost.
fn remove(context: &mut Context, handle: Handle) -> Usage {
    let Some(object) = context.objects.remove(handle) else { return Usage::default() };
    for parent in object.parents {
        if let Some(parent) = context.objects.get_mut(parent) {
            parent.children -= 1;
        }
    }
    object.usage
}
