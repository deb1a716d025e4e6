//! The list of requests that a program builds with `ibv_wr_*`.
//!
//! Such a list is posted whole or not at all, and its functions return nothing. So it is kept here
//! as `ibv_send_wr`s, with the first mistake, until the program completes or aborts it.

use alloc::vec::Vec;
use core::ptr;

use kernel_verbs::{Errno, Opcode, QpCapacity, QpType, SendFlags};

use crate::failure::{Failure, INVALID, Result, UNSUPPORTED};
use crate::sys::{ibv_send_wr, ibv_sge, send_wr_ud};

const INLINE: u32 = SendFlags::INLINE.bits() as u32;

pub(super) struct WrList {
    transport: QpType,
    capacity: QpCapacity,
    /// A bit for each opcode that the queue pair was created for.
    send_ops_flags: u64,
    /// Each with the index of its first entry in `sges`.
    requests: Vec<(ibv_send_wr, usize)>,
    /// For inline data, the address is an index into `inline`.
    sges: Vec<ibv_sge>,
    inline: Vec<u8>,
    mistake: Option<Failure>,
}

impl WrList {
    pub fn new(transport: QpType, capacity: QpCapacity, send_ops_flags: u64) -> Self {
        let (requests, sges, inline, mistake) = Default::default();
        Self { transport, capacity, send_ops_flags, requests, sges, inline, mistake }
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
        self.inline.clear();
        self.mistake = None;
    }

    pub fn fail(&mut self, failure: Failure) {
        self.mistake.get_or_insert(failure);
    }

    /// Adds a request that has no data yet.
    pub fn push(&mut self, opcode: Opcode, wr: ibv_send_wr) {
        if self.send_ops_flags & 1 << opcode.0 == 0 {
            self.fail(UNSUPPORTED);
        }
        let send_flags = wr.send_flags & !INLINE;
        let wr = ibv_send_wr { opcode: opcode.0.into(), send_flags, ..wr };
        self.requests.push((wr, self.sges.len()));
    }

    fn last(&mut self) -> Option<&mut (ibv_send_wr, usize)> {
        if self.requests.is_empty() {
            self.fail(INVALID);
        }
        self.requests.last_mut()
    }

    pub fn set_destination(&mut self, destination: send_wr_ud) {
        if self.transport != QpType::UD {
            self.fail(INVALID);
        } else if let Some((wr, _)) = self.last() {
            wr.wr.ud = destination;
        }
    }

    pub fn set_sges(&mut self, sges: &[ibv_sge]) {
        if sges.len() > self.capacity.max_send_sge as usize {
            return self.fail(INVALID);
        }
        self.set_data(sges, 0);
    }

    pub fn set_inline<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) {
        let start = self.inline.len();
        for piece in pieces {
            if piece.len() > self.capacity.max_inline_data as usize - (self.inline.len() - start) {
                return self.fail(INVALID);
            }
            self.inline.extend_from_slice(piece);
        }
        let length = (self.inline.len() - start) as u32;
        self.set_data(&[ibv_sge { addr: start as u64, length, lkey: 0 }], INLINE);
    }

    fn set_data(&mut self, sges: &[ibv_sge], inline_flag: u32) {
        let end = self.sges.len();
        if let Some((wr, first_sge)) = self.last() {
            (wr.num_sge, *first_sge) = (sges.len() as i32, end);
            wr.send_flags = wr.send_flags & !INLINE | inline_flag;
            self.sges.extend_from_slice(sges);
        }
    }

    /// Links the requests for a send queue with `credits`, and returns the first. The list must be
    /// cleared before it is changed or linked again.
    pub fn link(&mut self, credits: u32) -> Result<*mut ibv_send_wr> {
        self.mistake.map_or(Ok(()), Err)?;
        if self.requests.len() > credits as usize {
            return Err(Errno::ENOMEM.into());
        }
        for (wr, first_sge) in &self.requests {
            self.check(wr, &self.sges[*first_sge..][..wr.num_sge as usize])?;
            if wr.send_flags & INLINE != 0 {
                self.sges[*first_sge].addr += self.inline.as_ptr().expose_provenance() as u64;
            }
        }
        let (sges, mut next) = (self.sges.as_mut_ptr(), ptr::null_mut());
        for (wr, first_sge) in self.requests.iter_mut().rev() {
            (wr.next, wr.sg_list) = (next, sges.wrapping_add(*first_sge));
            next = wr;
        }
        Ok(next)
    }

    /// Finds what a post would refuse only after it had taken the requests before this one.
    fn check(&self, wr: &ibv_send_wr, sges: &[ibv_sge]) -> Result<()> {
        let opcode = Opcode(wr.opcode as u8);
        // SAFETY: every request starts as zeros, and both members consist of plain numbers.
        let (ah, address) = unsafe { (wr.wr.ud.ah, wr.wr.atomic.remote_addr) };
        let is_word = matches!(sges, [ibv_sge { length: 8, .. }]) && address.is_multiple_of(8);
        let is_wrong = self.transport == QpType::UD && ah.is_null()
            || opcode.is_atomic() && !is_word
            || wr.send_flags & INLINE != 0 && !opcode.carries_data();
        if is_wrong { Err(INVALID) } else { Ok(()) }
    }
}
