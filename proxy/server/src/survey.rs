//! Taking the status of one guest.

use std::collections::BTreeMap;

use kernel_verbs_abi::command::ObjectKind;
use univerbs_device::{Device, QpActivity, QpState, QpType};

use crate::context::{Body, Qp};
use crate::guest::Guest;
use crate::status::{GuestStatus, QpStatus};

pub(crate) fn survey(guest: &Guest, device: &mut dyn Device) -> GuestStatus {
    let (mut objects, mut listeners, mut qps) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (_, context) in guest.contexts.iter() {
        *objects.entry(ObjectKind::CONTEXT).or_default() += 1;
        for (_, object) in context.objects.iter() {
            *objects.entry(object.body.kind()).or_default() += 1;
            match &object.body {
                &Body::Cm(id) if device.connections().state(id).is_listening => {
                    listeners.extend(device.connections().query_id(id).local.get());
                }
                Body::Qp(qp) => qps.push(survey_qp(qp, device)),
                _ => {}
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
        qps,
        registered_bytes: guest.usage.registered_bytes,
        queue_bytes: guest.usage.queue_bytes,
        mappings: guest.usage.mappings,
        traffic: guest.traffic,
        ..GuestStatus::default()
    }
}

fn survey_qp(qp: &Qp, device: &mut dyn Device) -> QpStatus {
    let attr = device.query_qp(qp.id).ok();
    let is_connected = qp.transport != QpType::UD && qp.state >= QpState::RTR;
    let peer = attr.filter(|attr| is_connected && attr.dest_qpn != 0);
    let QpActivity { sends, receives, waits_for, errors, setbacks } = device.inspect_qp(qp.id);
    QpStatus {
        number: qp.number,
        transport: qp.transport.to_string(),
        state: format!("{:?}", attr.map_or(qp.state, |attr| attr.state)),
        peer_number: peer.map(|attr| attr.dest_qpn),
        peer_address: peer.map(|attr| match attr.address.is_global {
            0 => format!("LID {:#x}", attr.address.dlid),
            _ => attr.address.dgid.to_string(),
        }),
        sends,
        receives,
        waits_for,
        errors,
        retries: setbacks.map(|setbacks| setbacks.retries),
        rnr_waits: setbacks.map(|setbacks| setbacks.rnr_waits),
        drops: setbacks.map(|setbacks| setbacks.drops),
    }
}
