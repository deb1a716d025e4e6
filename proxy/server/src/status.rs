//! What `univerbs proxy --status` shows.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use univerbs_device::{Description, Device};

use crate::log;
use crate::quota::Quotas;

/// What a proxy is doing.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// The device's name.
    pub device: String,
    /// Objects that are alive in the device.
    pub device_objects: usize,
    /// The limits of each guest.
    pub quotas: Quotas,
    /// The device is gone from the host, and no guest can attach.
    pub device_gone: bool,
    /// Lines that the service could not write to its log.
    pub dropped_log_lines: u64,
    /// How long both sides spin, in microseconds, if that is fixed.
    pub spin_us: Option<u64>,
    /// The attached guests.
    pub guests: Vec<GuestStatus>,
}

/// What one guest holds and has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GuestStatus {
    /// Its number in the log.
    pub id: u64,
    /// What its launcher calls it.
    pub name: String,
    /// Its launcher's process id.
    pub pid: i32,
    /// The process that serves it, if it has one of its own.
    pub worker_pid: Option<u32>,
    /// Its worker is stuck in a verb, so the figures are those of its last answer.
    pub stale: bool,
    /// Its objects, counted by kind.
    pub objects: BTreeMap<String, u64>,
    /// Where its connection manager listens.
    #[serde(default)]
    pub listeners: Vec<SocketAddr>,
    /// Its queue pairs.
    #[serde(default)]
    pub qps: Vec<QpStatus>,
    /// Its registered memory, in whole pages.
    pub registered_bytes: u64,
    /// The host memory that its queues may take.
    pub queue_bytes: u64,
    /// Its pieces of scattered memory.
    pub mappings: u64,
    /// What it has done.
    pub traffic: Traffic,
}

/// What one queue pair is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct QpStatus {
    /// Its number on the fabric.
    pub number: u32,
    /// `RC`, `UC` or `UD`.
    pub transport: String,
    /// Its state, such as `RTS`.
    pub state: String,
    /// The number of the queue pair that it is connected to.
    pub peer_number: Option<u32>,
    /// That one's GID, or else its LID.
    pub peer_address: Option<String>,
    /// Sends that have not completed.
    pub sends: usize,
    /// Receives that wait for a message, on it or on its shared receive queue.
    pub receives: usize,
    /// Why its oldest send does not go on. Only soft0 tells.
    pub waits_for: Option<String>,
    /// Requests that have failed, without those that were flushed.
    pub errors: u64,
    /// Attempts that the peer did not answer. Only soft0 tells.
    pub retries: Option<u64>,
    /// Attempts at which the peer had no receive. Only soft0 tells.
    pub rnr_waits: Option<u64>,
    /// Unreliable messages that were lost. Only soft0 tells.
    pub drops: Option<u64>,
}

/// Totals since a guest attached.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// Requests on send queues.
    pub sends: u64,
    /// The bytes that those named.
    pub send_bytes: u64,
    /// Posted receives.
    pub receives: u64,
    /// Relayed completions.
    pub completions: u64,
    /// Hypercalls.
    pub hypercalls: u64,
    /// Interrupts that woke it.
    pub interrupts: u64,
}

impl Status {
    pub(crate) fn new(
        device: &mut dyn Device,
        quotas: Quotas,
        spin: Option<Duration>,
        guests: Vec<GuestStatus>,
    ) -> Self {
        // A device that no guest has open learns of its removal only when it is tried.
        let device_gone = guests.is_empty() && Description::of(device).is_err() && device.removed();
        Self {
            device: device.describe().name().into(),
            device_objects: device.object_count(),
            quotas,
            device_gone,
            dropped_log_lines: log::dropped_lines(),
            spin_us: spin.map(|spin| spin.as_micros() as u64),
            guests,
        }
    }
}
