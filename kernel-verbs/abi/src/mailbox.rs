//! The mailbox, through which a guest makes hypercalls and learns the proxy's state.
//!
//! It is the only shared memory that the host supplies; the rings lie in the guest's own RAM. It holds
//! the host's greeting and status, the words in which each side announces its [sleep](crate::sleep),
//! the [ready bits](crate::ready), and one hypercall at a time.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use crate::Handle;
use crate::command::Verb;
use crate::ready::ReadyBits;
use crate::shared::{LINE_BYTES, LINE_WORDS, Lines, SharedLines, word_from};
use crate::verbs::Errno;

/// The size of the mailbox.
pub const MAILBOX_BYTES: usize = 256 << 10;
/// The size of the mailbox in cache lines.
pub const MAILBOX_LINES: usize = MAILBOX_BYTES / LINE_BYTES;
/// The longest command or reply.
pub const BODY_BYTES: usize = MAILBOX_BYTES - BODY_LINE as usize * LINE_BYTES;
/// The longest reason for a lost device.
pub const REASON_BYTES: usize = 1024;
/// The first word of a mailbox.
pub const MAGIC: u64 = u64::from_le_bytes(*b"univerbs");
/// How long the proxy goes on polling after it has cleared [`Mailbox::proxy_polls`].
pub const POLLING_NOTICE: Duration = Duration::from_micros(100);
/// How many ready bits there are. A set bit hints that one of the sources that share it has changed.
pub const READY_BITS: u32 = 1 << 14;

// Even lines only, because processors fetch lines in pairs. The ready bits take line 12, and the
// lines 32 to 63.
const GREETING_LINE: u64 = 0;
const STATUS_LINE: u64 = 2;
const PROXY_SLEEP_LINE: u64 = 4;
const GUEST_SLEEP_LINE: u64 = 6;
const CALL_LINE: u64 = 8;
const REPLY_LINE: u64 = 10;
const REASON_LINE: u64 = 16;
const BODY_LINE: u64 = 64;

/// The ready bit of a completion queue, connection or listener. [`Handle::NONE`] stands for the
/// context's asynchronous events.
pub const fn ready_bit(context: Handle, object: Handle) -> u32 {
    (context.bits << 10).wrapping_add(object.bits) % READY_BITS
}

/// The ready bit of a stream.
pub const fn ready_bit_of_stream(stream: u32) -> u32 {
    READY_BITS - 1 - stream % READY_BITS
}

wire_enum! {
    /// How a guest's posts and polls reach the proxy.
    pub struct DataPath(u32) {
        RING = 0, "ring";
        HYPERCALL = 1, "hypercall";
    }
}

/// What the host says before the first hypercall. Its layout never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// The oldest ABI version that the proxy serves.
    pub oldest_version: u32,
    /// The newest.
    pub newest_version: u32,
    /// The data path that the guest is asked to use.
    pub data_path: DataPath,
}

/// What describes a hypercall, apart from its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// Tells this call from the one before, and matches it to its reply. The first is not zero.
    pub sequence: u64,
    /// What is asked.
    pub verb: Verb,
    /// The context that it concerns, if any.
    pub context: Handle,
    /// Bytes in the body.
    pub length: u64,
}

/// A view of the mailbox. Nothing read from it is trusted by the proxy.
#[derive(Debug)]
pub struct Mailbox(SharedLines<MAILBOX_LINES>);

impl Mailbox {
    /// The mailbox that lies in `lines`.
    pub fn new(lines: SharedLines<MAILBOX_LINES>) -> Self {
        Self(lines)
    }

    /// Host: writes the greeting.
    pub fn greet(&self, greeting: Greeting) {
        let line = self.0.line(GREETING_LINE);
        line[1].store(greeting.oldest_version.into(), Relaxed);
        line[2].store(greeting.newest_version.into(), Relaxed);
        line[3].store(greeting.data_path.0.into(), Relaxed);
        line[0].store(MAGIC, Release);
    }

    /// Guest: reads the greeting, or returns what stands in place of the magic word.
    pub fn greeting(&self) -> Result<Greeting, u64> {
        let line = self.0.line(GREETING_LINE);
        match line[0].load(Acquire) {
            MAGIC => Ok(Greeting {
                oldest_version: line[1].load(Relaxed) as u32,
                newest_version: line[2].load(Relaxed) as u32,
                data_path: DataPath(line[3].load(Relaxed) as u32),
            }),
            other => Err(other),
        }
    }

    /// Host: tells the guest that its device is gone for good, and why.
    pub fn declare_lost(&self, reason: &str) {
        let reason = &reason[..reason.floor_char_boundary(REASON_BYTES)];
        self.write(REASON_LINE, 0, reason.as_bytes());
        self.0.line(STATUS_LINE)[0].store(reason.len() as u64 + 1, Release);
    }

    /// Whether the device is gone.
    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.0.line(STATUS_LINE)[0].load(Relaxed) != 0
    }

    /// Copies out why the device is gone.
    pub fn lost_reason<'a>(&self, buffer: &'a mut [u8; REASON_BYTES]) -> Option<&'a [u8]> {
        let length = self.0.line(STATUS_LINE)[0].load(Acquire).checked_sub(1)?;
        let reason = &mut buffer[..length.min(REASON_BYTES as u64) as usize];
        self.read(REASON_LINE, 0, reason);
        Some(reason)
    }

    /// Nonzero once the user has asked the guest to finish.
    #[inline(always)]
    pub fn stop_requested(&self) -> &AtomicU64 {
        &self.0.line(STATUS_LINE)[1]
    }

    /// A count of *notices*: it rises when an event is queued or a stream becomes ready.
    pub fn notices(&self) -> &AtomicU64 {
        &self.0.line(STATUS_LINE)[2]
    }

    /// One bit for each stream whose peer has closed it.
    #[inline(always)]
    pub fn closed_streams(&self) -> &AtomicU64 {
        &self.0.line(STATUS_LINE)[3]
    }

    /// The host's advice on how long to spin before sleeping, in nanoseconds.
    pub fn spin_nanoseconds(&self) -> &AtomicU64 {
        &self.0.line(STATUS_LINE)[4]
    }

    /// For how many ticks of the time stamp counter the host has kept the guest stopped, as after
    /// Ctrl-Z. It rises only while no processor of the guest runs.
    #[inline(always)]
    pub fn stopped_ticks(&self) -> &AtomicU64 {
        &self.0.line(STATUS_LINE)[5]
    }

    /// Nonzero if the proxy prints what the guest does. It is set before the guest starts.
    pub fn is_traced(&self) -> &AtomicU64 {
        &self.0.line(STATUS_LINE)[6]
    }

    /// Where the proxy announces its sleep.
    #[inline(always)]
    pub fn proxy_sleep(&self) -> &AtomicU64 {
        &self.0.line(PROXY_SLEEP_LINE)[0]
    }

    /// Lets a guest skip the fence and the doorbell after a post.
    ///
    /// While it is nonzero, the proxy promises to poll the rings for at least [`POLLING_NOTICE`]
    /// more. A guest that reads it as nonzero after a post is therefore done: its store leaves the
    /// processor long before the proxy stops looking.
    #[inline(always)]
    pub fn proxy_polls(&self) -> &AtomicU64 {
        &self.0.line(PROXY_SLEEP_LINE)[1]
    }

    /// Where the guest announces its sleep.
    #[inline(always)]
    pub fn guest_sleep(&self) -> &AtomicU64 {
        &self.0.line(GUEST_SLEEP_LINE)[0]
    }

    /// The guest raises this after making room in a completion ring that was full, so that the
    /// proxy fetches the completions that still wait in the device.
    #[inline(always)]
    pub fn backlog_requests(&self) -> &AtomicU64 {
        &self.0.line(CALL_LINE)[3]
    }

    /// Proxy: sets a ready bit, as [`ReadyBits::set`] does.
    #[inline]
    pub fn mark_ready(&self, bit: u32) -> bool {
        ReadyBits(self.0).set(bit)
    }

    /// Guest: publishes a call whose body is already written.
    pub fn post_call(&self, call: Call) {
        let line = self.0.line(CALL_LINE);
        line[1].store(u64::from(call.verb.0) | u64::from(call.context.bits) << 32, Relaxed);
        line[2].store(call.length, Relaxed);
        line[0].store(call.sequence, Release);
    }

    /// Proxy: copies out the call, unless it is still the one numbered `served`.
    #[inline(always)]
    pub fn call_after(&self, served: u64) -> Option<Call> {
        let line = self.0.line(CALL_LINE);
        let sequence = line[0].load(Acquire);
        (sequence != served).then(|| {
            let subject = line[1].load(Relaxed);
            let context = Handle { bits: (subject >> 32) as u32 };
            Call { sequence, verb: Verb(subject as u32), context, length: line[2].load(Relaxed) }
        })
    }

    /// Proxy: answers call `sequence`. With a nonzero `errno`, `body` is a hint in UTF-8.
    pub fn post_reply(&self, sequence: u64, errno: Errno, body: &[u8]) {
        let body = &body[..body.len().min(BODY_BYTES)];
        self.write_body(0, body);
        let line = self.0.line(REPLY_LINE);
        line[1].store(errno.0.into(), Relaxed);
        line[2].store(body.len() as u64, Relaxed);
        line[0].store(sequence, Release);
    }

    /// Guest: the errno and body length of the reply to call `sequence`, once it is there.
    #[inline]
    pub fn reply_to(&self, sequence: u64) -> Option<(Errno, usize)> {
        let line = self.0.line(REPLY_LINE);
        (line[0].load(Acquire) == sequence)
            .then(|| (Errno(line[1].load(Relaxed) as u32), line[2].load(Relaxed) as usize))
    }

    /// Copies `bytes` into the body at `offset`, a multiple of 8.
    pub fn write_body(&self, offset: usize, bytes: &[u8]) {
        self.write(BODY_LINE, offset, bytes);
    }

    /// Fills `bytes` from the body at `offset`, a multiple of 8.
    pub fn read_body(&self, offset: usize, bytes: &mut [u8]) {
        self.read(BODY_LINE, offset, bytes);
    }

    fn word(&self, first_line: u64, index: usize) -> &AtomicU64 {
        &self.0.line(first_line + (index / LINE_WORDS) as u64)[index % LINE_WORDS]
    }

    fn write(&self, first_line: u64, offset: usize, bytes: &[u8]) {
        for (index, chunk) in bytes.chunks(8).enumerate() {
            self.word(first_line, offset / 8 + index).store(word_from(chunk), Relaxed);
        }
    }

    fn read(&self, first_line: u64, offset: usize, bytes: &mut [u8]) {
        for (index, chunk) in bytes.chunks_mut(8).enumerate() {
            let word = self.word(first_line, offset / 8 + index).load(Relaxed).to_le_bytes();
            chunk.copy_from_slice(&word[..chunk.len()]);
        }
    }
}
