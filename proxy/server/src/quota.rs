//! How much of the host one guest may use.

use std::collections::BTreeMap;

use kernel_verbs_abi::submission::MAX_SGE;
use serde::{Deserialize, Serialize};

use univerbs_device::{Description, Device, DeviceAttr, Errno, Error, QpCapacity, Result};

use crate::handles::MAX_HANDLES;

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
    /// Memberships of its QPs in multicast groups. A device has few groups for all its users.
    pub groups: u64,
}

impl Quotas {
    /// For a proxy that serves only its own user: the device's limits are the only ones.
    pub const NONE: Self = Self {
        objects: MAX_HANDLES as u64,
        depth: u32::MAX,
        queue_bytes: u64::MAX,
        registered_bytes: u64::MAX,
        mappings: MAPPINGS_OF_ALL_GUESTS,
        groups: u64::MAX,
    };

    /// These quotas, within what the proxy's own tables can hold.
    pub(crate) fn clamped(self) -> Self {
        Self { objects: self.objects.min(Self::NONE.objects), ..self }
    }

    /// What a guest can really have of `device`, and of its ports.
    pub fn describe(&self, device: &mut dyn Device) -> Result<Description> {
        let (lowered, quota_flags) = self.lower(device);
        Ok(Description { device: lowered, quota_flags, ..Description::of(device)? })
    }

    /// The device's limits under these quotas, and for each that was lowered, the quota's flag.
    pub(crate) fn lower(&self, device: &dyn Device) -> (DeviceAttr, Vec<(String, String)>) {
        let queues = self.mappings.checked_div(device.mappings_per_queue()).unwrap_or(u64::MAX);
        let (mut attr, mut flags) = (device.describe(), BTreeMap::new());
        macro_rules! lower {
            ($($flag:literal = $quota:expr => $($limit:ident)*;)*) => {$($(
                if $quota < u64::from(attr.$limit) {
                    attr.$limit = $quota as _;
                    flags.insert(stringify!($limit).to_owned(), $flag.to_owned());
                }
            )*)*};
        }
        lower! {
            "--max-mappings" = queues / 2 => max_qp;
            "--max-mappings" = queues => max_cq max_srq;
            "--max-objects" = self.objects => max_qp max_cq max_mr max_pd max_mw max_ah max_srq;
            "--max-depth" = u64::from(self.depth) => max_qp_wr max_srq_wr;
            "--max-queue-bytes" = self.queue_bytes / ENTRY_BYTES => max_cqe;
            "--max-registered-bytes" = self.registered_bytes => max_mr_size;
            "--max-groups" = self.groups => max_mcast_grp;
        }
        for entries in [&mut attr.max_sge, &mut attr.max_sge_rd, &mut attr.max_srq_sge] {
            *entries = MAX_SGE.min(*entries);
        }
        (attr, flags.into_iter().collect())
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
            ("groups", used.groups, more.groups, self.groups),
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
            groups: 1 << 10,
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
    pub groups: u64,
}

impl Usage {
    pub const OBJECT: Self =
        Self { objects: 1, queue_bytes: 0, registered_bytes: 0, mappings: 0, groups: 0 };
    pub const MEMBERSHIP: Self = Self { groups: 1, ..Self::OBJECT };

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
        self.groups += other.groups;
    }

    pub fn subtract(&mut self, other: Self) {
        self.objects -= other.objects;
        self.queue_bytes -= other.queue_bytes;
        self.registered_bytes -= other.registered_bytes;
        self.mappings -= other.mappings;
        self.groups -= other.groups;
    }
}
