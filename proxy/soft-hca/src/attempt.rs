//! One attempt at a request: what the scheduler gives a transport, and what it gets back.

use std::ops::Range;

use univerbs_device::{
    Data, Opcode, SendFlags, SendRequest, WcFlags, WcStatus, WorkCompletion, completion_opcode,
};

/// Messages up to this length run inside the post.
pub const IMMEDIATE_BYTES: usize = 4 << 10;
/// A request costs about as much as copying this many bytes.
pub const REQUEST_COST: usize = 1 << 10;

/// One attempt's part of a request.
pub struct Work<'a> {
    pub request: &'a SendRequest,
    pub data: Data<'a>,
    pub length: usize,
    /// What to copy now.
    pub chunk: Range<usize>,
}

/// How an attempt ended.
#[derive(Clone, Copy)]
pub enum Attempt {
    Finished(WcStatus),
    /// This much of the message has been copied.
    Unfinished(usize),
    /// The peer has no receive, and asks for the delay with this code.
    NotReady(u8),
    /// On UC or UD the peer has no receive. One that it has posted may still lie in its ring, so
    /// the message is dropped only if there is none at the proxy's next turn either.
    Early,
    Unanswered,
}

impl<'a> Work<'a> {
    /// All of a request at once.
    #[inline(always)]
    pub fn whole(request: &'a SendRequest, data: Data<'a>) -> Self {
        let length = data.length() as usize;
        Self { request, data, length, chunk: 0..length }
    }

    /// Whether it only changes a memory window, and sends nothing.
    #[inline(always)]
    pub fn is_local(&self) -> bool {
        matches!(self.request.opcode, Opcode::BIND_WINDOW | Opcode::LOCAL_INVALIDATE)
    }
}

/// Adds what a message of `length` bytes says about itself to `wc`, the completion of its receive.
#[inline(always)]
pub fn describe_in(wc: WorkCompletion, request: &SendRequest, length: usize) -> WorkCompletion {
    let mut flags = match request.opcode {
        Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE => WcFlags::WITH_IMMEDIATE,
        Opcode::SEND_WITH_INVALIDATE => WcFlags::WITH_INVALIDATE,
        _ => WcFlags::empty(),
    };
    let immediate = if flags.is_empty() { 0 } else { request.immediate };
    flags.set(WcFlags::SOLICITED, request.flags.contains(SendFlags::SOLICITED));
    WorkCompletion { flags, immediate, byte_len: length as u32, ..wc }
}

/// The completion of `request` itself, when it has succeeded.
#[inline(always)]
pub fn send_completion(request: &SendRequest, qp_number: u32, length: usize) -> WorkCompletion {
    let (opcode, byte_len) = (completion_opcode(request.opcode), length as u32);
    WorkCompletion { id: request.id, opcode, byte_len, qp_number, ..Default::default() }
}
