//! The completion ring, which carries one CQ's work completions from the proxy to the guest.
//!
//! A slot has four words, so two share a cache line. Its first byte is a *stamp* that counts the laps
//! around the ring, by which the guest tells a new completion from an old one.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::RingMemory;
use crate::ring::stamp;
use crate::shared::{Lines, Word};
use crate::verbs::{WcFlags, WcOpcode, WcStatus, WorkCompletion};

/// Slots in a cache line.
pub const SLOTS_PER_LINE: u32 = 2;
/// The most slots in a ring. The rest of a deeper queue waits in the device.
pub const MAX_SLOTS: u32 = 1 << 16;

const SLOT_WORDS: usize = 4;

wire_flags! {
    /// What the proxy says about a CQ beside its completions.
    pub struct RingFlags(u64) {
        /// The ring filled up, and the device may hold more: ask for them after making room.
        const BACKLOG = 1;
        /// The device's queue overran. Completions were lost, and no more will come.
        const OVERRUN = 1 << 1;
    }
}

/// A copy of one slot. Every field comes from this copy, never from a second load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry([u64; SLOT_WORDS]);

impl Entry {
    /// Packs `wc`. A failure's vendor code takes the place of the immediate.
    #[inline(always)]
    pub fn new(wc: &WorkCompletion) -> Self {
        let detail = if wc.status == WcStatus::SUCCESS { wc.immediate } else { wc.vendor_error };
        Self([
            u64::from(wc.status.0) << 8
                | u64::from(wc.opcode.0) << 16
                | u64::from(wc.flags.bits()) << 24
                | u64::from(wc.byte_len) << 32,
            wc.id,
            u64::from(detail) | u64::from(wc.qp_number & 0xff_ffff) << 32 | u64::from(wc.sl) << 56,
            u64::from(wc.source_qp & 0xff_ffff)
                | u64::from(wc.dlid_path_bits) << 24
                | u64::from(wc.slid) << 32
                | u64::from(wc.pkey_index) << 48,
        ])
    }

    /// The request's identifier.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.0[1]
    }

    /// The same entry under another identifier.
    #[inline(always)]
    pub fn with_id(mut self, id: u64) -> Self {
        self.0[1] = id;
        self
    }

    /// All the fields.
    #[inline(always)]
    pub fn unpack(&self) -> WorkCompletion {
        let [first, id, local, remote] = self.0;
        let status = WcStatus((first >> 8) as u8);
        let (immediate, vendor_error) =
            if status == WcStatus::SUCCESS { (local as u32, 0) } else { (0, local as u32) };
        WorkCompletion {
            id,
            status,
            opcode: WcOpcode((first >> 16) as u8),
            flags: WcFlags::from_bits_retain((first >> 24) as u8),
            byte_len: (first >> 32) as u32,
            immediate,
            vendor_error,
            qp_number: (local >> 32) as u32 & 0xff_ffff,
            sl: (local >> 56) as u8,
            source_qp: remote as u32 & 0xff_ffff,
            dlid_path_bits: (remote >> 24) as u8,
            slid: (remote >> 32) as u16,
            pkey_index: (remote >> 48) as u16,
        }
    }

    /// Whether it ends a wait for solicited completions, as every failure does.
    #[inline(always)]
    pub fn is_solicited(&self) -> bool {
        self.0[0] & (0xff << 8 | u64::from(WcFlags::SOLICITED.bits()) << 24) != 0
    }
}

#[inline(always)]
fn copy_out<W: Word>(first: u64, slot: &[W; SLOT_WORDS]) -> Entry {
    Entry([first & !0xff, slot[1].load(Relaxed), slot[2].load(Relaxed), slot[3].load(Relaxed)])
}

#[inline(always)]
fn order<M: Lines>(memory: &RingMemory<M>) -> u32 {
    memory.slots.order() + SLOTS_PER_LINE.ilog2()
}

/// A consumer's index that no correct guest writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadIndex {
    /// What the guest claims to have consumed.
    pub consumed: u64,
    /// What the proxy has produced.
    pub produced: u64,
}

/// The proxy's end. It keeps its own position, and checks the guest's.
pub struct Producer<M: Lines> {
    memory: RingMemory<M>,
    order: u32,
    produced: u64,
    consumed: u64,
}

impl<M: Lines> Producer<M> {
    /// Starts at the first slot of `memory`.
    pub fn new(memory: RingMemory<M>) -> Self {
        Self { order: order(&memory), memory, produced: 0, consumed: 0 }
    }

    /// How many slots are known to be free. It reads the guest's count only when that is zero.
    #[inline(always)]
    pub fn room(&mut self) -> Result<u64, BadIndex> {
        let slots = 1 << self.order;
        if self.produced - self.consumed == slots {
            self.refresh()?;
        }
        Ok(slots - (self.produced - self.consumed))
    }

    fn refresh(&mut self) -> Result<(), BadIndex> {
        let consumed = self.memory.consumed();
        if !(self.consumed..=self.produced).contains(&consumed) {
            return Err(BadIndex { consumed, produced: self.produced });
        }
        self.consumed = consumed;
        Ok(())
    }

    /// Publishes `entry`. The caller has found room.
    #[inline(always)]
    pub fn push(&mut self, Entry([first, id, local, remote]): Entry) {
        let slot = self.memory.slots.half_line(self.produced);
        slot[1].store(id, Relaxed);
        slot[2].store(local, Relaxed);
        slot[3].store(remote, Relaxed);
        slot[0].store(first | u64::from(stamp(self.produced, self.order)), Release);
        self.produced += 1;
    }

    /// The entries that the guest has not consumed, to carry into a resized ring.
    pub fn unread(&mut self) -> Result<impl Iterator<Item = Entry> + '_, BadIndex> {
        self.refresh()?;
        Ok((self.consumed..self.produced).map(|position| {
            let slot = self.memory.slots.half_line(position);
            copy_out(slot[0].load(Relaxed), slot)
        }))
    }

    /// Replaces the flags.
    pub fn set_flags(&self, flags: RingFlags) {
        self.memory.producer_flags().store(flags.bits(), Release);
    }
}

/// The guest's end.
pub struct Consumer<M: Lines> {
    memory: RingMemory<M>,
    order: u32,
    position: Cell<u64>,
    /// The stamp of this lap, which ends at the position `lap_end`.
    stamp: Cell<u8>,
    lap_end: Cell<u64>,
}

impl<M: Lines> Consumer<M> {
    /// Starts on zeroed `memory`, or on a ring that a resize has filled.
    pub fn new(memory: RingMemory<M>) -> Self {
        let order = order(&memory);
        let (stamp, lap_end) = (Cell::new(stamp(0, order)), Cell::new(1 << order));
        Self { memory, order, position: Cell::new(0), stamp, lap_end }
    }

    /// How many entries have been taken.
    pub fn consumed(&self) -> u64 {
        self.position.get()
    }

    /// The next entry, if it has arrived. It stays in the ring.
    #[inline(always)]
    pub fn first(&self) -> Option<Entry> {
        self.entry_at(self.position.get(), self.stamp.get())
    }

    /// The entry `ahead` places after the next one, if it has arrived. It stays in the ring.
    pub fn peek(&self, ahead: u64) -> Option<Entry> {
        let position = self.position.get() + ahead;
        self.entry_at(position, stamp(position, self.order))
    }

    #[inline(always)]
    fn entry_at(&self, position: u64, stamp: u8) -> Option<Entry> {
        let slot = self.memory.slots.half_line(position);
        let first = slot[0].load(Acquire);
        (first as u8 == stamp).then(|| copy_out(first, slot))
    }

    /// Gives the slot of the entry that [`first`](Self::first) has found back to the proxy.
    #[inline(always)]
    pub fn advance(&self) {
        let position = self.position.get() + 1;
        self.position.set(position);
        self.memory.set_consumed(position);
        if position == self.lap_end.get() {
            core::hint::cold_path();
            self.lap_end.set(position + (1 << self.order));
            self.stamp.set(stamp(position, self.order));
        }
    }

    /// Takes the next entry, if it has arrived.
    #[inline(always)]
    pub fn take(&self) -> Option<Entry> {
        self.first().inspect(|_| self.advance())
    }

    /// The proxy's flags.
    #[inline(always)]
    pub fn flags(&self) -> RingFlags {
        RingFlags::from_bits_retain(self.memory.producer_flags().load(Acquire))
    }
}
