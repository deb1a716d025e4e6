//! Calls to the launcher's file server, for [`fs`](crate::fs) and for the Linux system-call layer.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use hermit_app_abi::files::{Operation, Request, Span};
use kernel_verbs::time::Instant;

use crate::layout::{PAGE_BYTES, file_channel, file_setup};
use crate::sync::Mutex;
use crate::{machine, memory};

const EFAULT: u32 = 14;
const ENOSYS: u32 = 38;
/// Most calls are answered sooner, and under TCG a sleep and its interrupt take as long.
const SPIN: Duration = Duration::from_micros(200);

/// The channel carries one call at a time.
static CALLING: Mutex<()> = Mutex::new(());

/// A call's result, or Linux's error number.
pub type Outcome<T = u64> = Result<T, u32>;

/// A call, apart from its data.
#[derive(Clone, Copy)]
pub struct Call {
    operation: Operation,
    handle: u32,
    arguments: [u64; 3],
}

/// The start of a buffer, as far as it lies in RAM in one piece. A heap buffer does as a whole.
fn span(start: *const u8, bytes: usize) -> Outcome<Span> {
    if bytes == 0 {
        return Ok(Span::default());
    }
    // The launcher reaches the buffer by this number, and the compiler must know that it can.
    let start = start.expose_provenance();
    let offset = memory::ram_offset(start).ok_or(EFAULT)?;
    let is_apart = |at: &usize| memory::ram_offset(start + at) != Some(offset + *at as u64);
    let first_page = PAGE_BYTES - start % PAGE_BYTES;
    let end = (first_page..bytes).step_by(PAGE_BYTES).find(is_apart).unwrap_or(bytes);
    Ok(Span { offset, bytes: end as u64 })
}

impl Call {
    /// An operation on `handle`, with up to three arguments.
    pub fn new<const N: usize>(operation: Operation, handle: u32, given: [u64; N]) -> Self {
        let mut arguments = [0; 3];
        arguments[..N].copy_from_slice(&given);
        Self { operation, handle, arguments }
    }

    /// Makes a call that has neither input nor output.
    pub fn run(self) -> Outcome {
        self.send(&[])
    }

    /// Makes a call whose input is all of `input`.
    pub fn send(self, input: &[u8]) -> Outcome {
        self.exchange(input, 0).map(|(result, _)| result)
    }

    /// Makes a call with all of `input`, and gives its output in `room` bytes that began as zeros.
    pub fn exchange(self, input: &[u8], room: usize) -> Outcome<(u64, Vec<u8>)> {
        let (input, mut output) = (input.to_vec(), alloc::vec![0; room]);
        let result =
            self.make(span(input.as_ptr(), input.len())?, span(output.as_mut_ptr(), room)?);
        Ok((result?, output))
    }

    /// Makes a [`Operation::Write`] of the start of `data`, with no copy.
    pub fn write(self, data: &[u8]) -> Outcome<usize> {
        Ok(self.make(span(data.as_ptr(), data.len())?, Span::default())? as usize)
    }

    /// Makes a call whose output goes to the start of `buffer`, with no copy.
    pub fn read(self, buffer: &mut [u8]) -> Outcome<usize> {
        Ok(self.make(Span::default(), span(buffer.as_mut_ptr(), buffer.len())?)? as usize)
    }

    /// Makes a [`Operation::Read`] of up to `limit` bytes, and appends them to `data`.
    pub(crate) fn append(self, data: &mut Vec<u8>, limit: usize) -> Outcome<usize> {
        assert_eq!(self.operation, Operation::Read);
        data.reserve(limit);
        let room: &mut [MaybeUninit<u8>] = &mut data.spare_capacity_mut()[..limit];
        let count = self.make(Span::default(), span(room.as_mut_ptr().cast(), limit)?)? as usize;
        // SAFETY: the launcher has written `count` bytes at the start of the spare capacity.
        unsafe { data.set_len(data.len() + count.min(limit)) };
        Ok(count)
    }

    fn make(self, input: Span, output: Span) -> Outcome {
        if file_setup().doorbell_fd == 0 {
            return Err(ENOSYS);
        }
        let (_turn, channel) = (CALLING.lock(), file_channel());
        let Self { operation, handle, arguments } = self;
        let request = Request { operation: operation as u32, handle, arguments, input, output };
        channel.post(request);
        let number = channel.requests.fetch_add(1, SeqCst).wrapping_add(1);
        machine::ring_file_server();

        let is_answered = || channel.replies.load(SeqCst) == number;
        let end_of_spin = Instant::now() + SPIN;
        while !is_answered() && Instant::now() < end_of_spin {}
        if !is_answered() {
            channel.is_asleep.store(1, SeqCst);
            // A launcher that dies takes its guests along, so this needs no limit.
            while !machine::wait_for_file_server(is_answered, Duration::MAX) {}
            channel.is_asleep.store(0, Relaxed);
        }
        let result = channel.result.load(Relaxed);
        u64::try_from(result).map_err(|_| -result as u32)
    }
}

/// A count that rises when a call that failed with `EAGAIN` is worth repeating. Read it before the
/// call. The device's interrupt follows each rise.
pub fn notices() -> u32 {
    file_channel().notices.load(SeqCst)
}
