//! Taking the status of one guest.

use std::collections::BTreeMap;

use kernel_verbs_abi::command::ObjectKind;
use univerbs_device::Device;

use crate::context::Body;
use crate::guest::Guest;
use crate::status::GuestStatus;

/// A status travels as one packet, so its lists end at this length.
const MAX_LISTED: usize = 16;

pub(crate) fn survey(guest: &Guest, device: &mut dyn Device) -> GuestStatus {
    let (mut objects, mut listeners) = (BTreeMap::new(), Vec::new());
    for (_, context) in guest.contexts.iter() {
        *objects.entry(ObjectKind::CONTEXT).or_default() += 1;
        for (_, object) in context.objects.iter() {
            *objects.entry(object.body.kind()).or_default() += 1;
            if let Body::Cm(id) = object.body
                && listeners.len() < MAX_LISTED
                && device.connections().state(id).is_listening
            {
                listeners.extend(device.connections().query_id(id).local.get());
            }
        }
    }
    let named = |(kind, count)| (format!("{kind:?}").to_lowercase(), count);
    GuestStatus {
        id: guest.identity.serial,
        name: guest.identity.name.clone(),
        pid: guest.identity.pid,
        objects: objects.into_iter().map(named).collect(),
        listeners,
        registered_bytes: guest.usage.registered_bytes,
        queue_bytes: guest.usage.queue_bytes,
        mappings: guest.usage.mappings,
        traffic: guest.traffic,
        ..GuestStatus::default()
    }
}
