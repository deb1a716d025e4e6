//! What a device tells about its work, for people who look for a fault.

use kernel_verbs_abi::verbs::{Opcode, Sge, WcOpcode, WcStatus, WorkCompletion};

use crate::request::{Data, SendRequest, Target};

/// As much of a request as its failure tells.
#[derive(Clone, Copy, Debug)]
pub struct RequestSummary {
    /// Its identifier.
    pub id: u64,
    local: u64,
    remote: u64,
    length: u32,
    opcode: WcOpcode,
}

/// The opcode with which a request completes.
#[inline(always)]
pub fn completion_opcode(opcode: Opcode) -> WcOpcode {
    match opcode {
        Opcode::WRITE | Opcode::WRITE_WITH_IMMEDIATE => WcOpcode::WRITE,
        Opcode::READ => WcOpcode::READ,
        Opcode::COMPARE_SWAP => WcOpcode::COMPARE_SWAP,
        Opcode::FETCH_ADD => WcOpcode::FETCH_ADD,
        Opcode::BIND_WINDOW => WcOpcode::BIND_WINDOW,
        Opcode::LOCAL_INVALIDATE => WcOpcode::LOCAL_INVALIDATE,
        _ => WcOpcode::SEND,
    }
}

impl RequestSummary {
    #[inline(always)]
    fn new(id: u64, opcode: WcOpcode, data: Data<'_>) -> Self {
        let local = match data {
            Data::Registered([first, ..]) => first.address,
            _ => 0,
        };
        Self { id, local, remote: local, length: data.length() as u32, opcode }
    }

    /// That of a request on a send queue.
    #[inline(always)]
    pub fn of_send(request: &SendRequest, data: Data<'_>) -> Self {
        let summary = Self::new(request.id, completion_opcode(request.opcode), data);
        match request.target {
            Target::Memory { address, .. } | Target::Atomic { address, .. } => {
                Self { remote: address, ..summary }
            }
            Target::Window(bind) => Self {
                local: bind.address,
                remote: bind.address,
                length: bind.length as u32,
                ..summary
            },
            _ => summary,
        }
    }

    /// That of a receive.
    #[inline(always)]
    pub fn of_receive(id: u64, sges: &[Sge]) -> Self {
        Self::new(id, WcOpcode::RECEIVE, Data::Registered(sges))
    }

    /// The completion with which the request fails on a QP.
    pub fn failure(&self, qp_number: u32, status: WcStatus) -> WorkCompletion {
        let Self { id, opcode, length: byte_len, .. } = *self;
        let is_local =
            matches!(status, WcStatus::LOCAL_LENGTH_ERROR | WcStatus::LOCAL_PROTECTION_ERROR);
        WorkCompletion { id, status, opcode, byte_len, qp_number, ..Default::default() }
            .with_failed_address(if is_local { self.local } else { self.remote })
    }
}

/// What a queue pair is doing.
#[derive(Clone, Debug, Default)]
pub struct QpActivity {
    /// Sends that have not completed. On an HCA, an unsignalled one completes with a later one.
    pub sends: usize,
    /// Receives that wait for a message. Those of its shared receive queue count.
    pub receives: usize,
    /// Why its oldest send does not go on.
    pub waits_for: Option<String>,
    /// Its requests that have failed, without those that were flushed.
    pub errors: u64,
    /// Absent on an HCA, which does not tell these for one queue pair.
    pub setbacks: Option<Setbacks>,
}

/// How often a queue pair's messages did not go through at once.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setbacks {
    /// Attempts that the peer did not answer.
    pub retries: u64,
    /// Attempts at which the peer had no receive.
    pub rnr_waits: u64,
    /// Unreliable messages that it could not take, or that it sent to nobody.
    pub drops: u64,
}
