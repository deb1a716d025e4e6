//! How much of the host one guest may use.

use kernel_verbs_abi::submission::MAX_SGE;
use serde::{Deserialize, Serialize};

use crate::handles::MAX_HANDLES;
use univerbs_device::{Device, DeviceAttr, Errno, Error, QpCapacity, Result};

/// What one completion, or the fixed part of one request, costs the host.
const ENTRY_BYTES: u64 = 64;
/// Linux gives a process 65,530 mappings by default, and the allocator needs some of them.
pub(crate) const MAPPINGS_OF_ALL_GUESTS: u64 = 48 << 10;

/// The limits of each guest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Quotas {
    /// Objects of all kinds, multicast memberships included.
    pub objects: u64,
    /// Entries in one send or receive queue.
    pub depth: u32,
    /// The host memory that all its queues need when they are full.
    pub queue_bytes: u64,
    /// Registered memory, in whole pages.
    pub registered_bytes: u64,
    /// Pieces of physically scattered registrations and rings, and the queues of a host HCA.
    pub mappings: u64,
}

impl Quotas {
    /// For a proxy that serves only its own user: the device's limits are the only ones.
    pub const NONE: Self = Self {
        objects: MAX_HANDLES as u64,
        depth: u32::MAX,
        queue_bytes: u64::MAX,
        registered_bytes: u64::MAX,
        mappings: MAPPINGS_OF_ALL_GUESTS,
    };

    /// What a guest can really have of `device`.
    pub fn lower(&self, device: &dyn Device) -> DeviceAttr {
        let queues = self.mappings.checked_div(device.mappings_per_queue()).unwrap_or(u64::MAX);
        let mut device = device.describe();
        let at_most = |limit: u64, field: &mut u32| *field = limit.min((*field).into()) as u32;
        at_most(queues / 2, &mut device.max_qp);
        at_most(queues, &mut device.max_cq);
        at_most(queues, &mut device.max_srq);
        let DeviceAttr { max_qp, max_cq, max_mr, max_pd, max_mw, max_ah, max_srq, .. } =
            &mut device;
        for count in [max_qp, max_cq, max_mr, max_pd, max_mw, max_ah, max_srq] {
            at_most(self.objects.min(MAX_HANDLES.into()), count);
        }
        for depth in [&mut device.max_qp_wr, &mut device.max_srq_wr] {
            at_most(self.depth.into(), depth);
        }
        for entries in [&mut device.max_sge, &mut device.max_sge_rd, &mut device.max_srq_sge] {
            at_most(MAX_SGE.into(), entries);
        }
        at_most(self.queue_bytes / ENTRY_BYTES, &mut device.max_cqe);
        device.max_mr_size = device.max_mr_size.min(self.registered_bytes);
        device
    }

    pub(crate) fn check_depth(&self, depth: u32) -> Result<()> {
        if depth > self.depth {
            Err(exceeded("depth", depth.into(), self.depth.into()))
        } else {
            Ok(())
        }
    }

    /// Whether `more` fits beside `used`.
    pub(crate) fn check(&self, used: Usage, more: Usage) -> Result<()> {
        let rows = [
            ("objects", used.objects, more.objects, self.objects),
            ("queue-bytes", used.queue_bytes, more.queue_bytes, self.queue_bytes),
            (
                "registered-bytes",
                used.registered_bytes,
                more.registered_bytes,
                self.registered_bytes,
            ),
            ("mappings", used.mappings, more.mappings, self.mappings),
        ];
        for (name, used, more, quota) in rows {
            if used.checked_add(more).is_none_or(|total| total > quota) {
                return Err(exceeded(name, used.saturating_add(more), quota));
            }
        }
        Ok(())
    }
}

impl Default for Quotas {
    fn default() -> Self {
        Self {
            objects: 1 << 16,
            depth: 1 << 14,
            queue_bytes: 256 << 20,
            registered_bytes: 4 << 30,
            mappings: 1 << 11,
        }
    }
}

fn exceeded(name: &str, wanted: u64, quota: u64) -> Error {
    let hint =
        format!("{wanted} is over the quota \"{name}\" of {quota}: see the proxy's --max-{name}");
    Error::new(Errno::EDQUOT, hint)
}

/// What an object, or a whole guest, counts against the quotas.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub objects: u64,
    pub queue_bytes: u64,
    pub registered_bytes: u64,
    pub mappings: u64,
}

impl Usage {
    pub const OBJECT: Self = Self { objects: 1, queue_bytes: 0, registered_bytes: 0, mappings: 0 };

    pub fn of_cq(depth: u32) -> Self {
        Self { queue_bytes: u64::from(depth) * ENTRY_BYTES, ..Self::OBJECT }
    }

    /// The sizes have been checked against the device's limits.
    pub fn of_queues(capacity: &QpCapacity) -> Self {
        let bytes = |depth: u32, sges: u32, inline: u32| {
            u64::from(depth) * (ENTRY_BYTES + u64::from((16 * sges).max(inline)))
        };
        let queue_bytes =
            bytes(capacity.max_send_wr, capacity.max_send_sge, capacity.max_inline_data)
                + bytes(capacity.max_recv_wr, capacity.max_recv_sge, 0);
        Self { queue_bytes, ..Self::OBJECT }
    }

    pub fn add(&mut self, other: Self) {
        self.objects += other.objects;
        self.queue_bytes += other.queue_bytes;
        self.registered_bytes += other.registered_bytes;
        self.mappings += other.mappings;
    }

    pub fn subtract(&mut self, other: Self) {
        self.objects -= other.objects;
        self.queue_bytes -= other.queue_bytes;
        self.registered_bytes -= other.registered_bytes;
        self.mappings -= other.mappings;
    }
}
