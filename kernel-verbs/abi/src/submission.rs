//! The submission ring, which carries a guest's sends and receives to the proxy in the order of
//! their posting.
//!
//! A request starts in one 64-byte slot, with a head of four words and the first four words of its
//! payload. The first byte of every slot is a *stamp* that counts the laps around the ring, by which
//! the proxy tells a new slot from an old one. A longer payload goes on in the next slots, each of which
//! has one word for its stamp and seven for the payload.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::ring::stamp;
use crate::shared::{LINE_WORDS, Lines, Word, word_from};
use crate::verbs::{Opcode, SendFlags, Sge};
use crate::{Handle, RingMemory};

/// The most scatter/gather entries in one request.
pub const MAX_SGE: u32 = 32;
/// The most inline bytes in one request.
pub const MAX_INLINE: u32 = 1024;
/// The most payload words in one request.
pub const MAX_PAYLOAD_WORDS: usize = MAX_INLINE as usize / 8;
/// The fewest slots in a ring: the longest request must fit.
pub const MIN_SLOTS: u32 = 32;
/// The most slots in a ring.
pub const MAX_SLOTS: u32 = 1 << 16;
/// The most submission rings of one guest, over all its contexts.
pub const MAX_RINGS: usize = 256;
/// The bit of an identifier that the proxy keeps for itself. Guests leave it zero.
pub const RESERVED_ID_BIT: u64 = 1 << 63;

/// In a head's `opcode`: no request, but the user's identifier of the next one, in `target`. Only
/// a guest that is [traced](crate::mailbox::Mailbox::is_traced) writes it.
pub const LABEL: Opcode = Opcode(29);
/// In a head's `opcode`: a receive on the QP that `queue` names.
pub const RECEIVE: Opcode = Opcode(30);
/// In a head's `opcode`: a receive on the shared receive queue that `queue` names.
pub const SHARED_RECEIVE: Opcode = Opcode(31);

const HEAD_WORDS: usize = 4;

/// The fixed part of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head {
    /// The operation, in five bits.
    pub opcode: Opcode,
    /// Options, in five bits.
    pub flags: SendFlags,
    /// The number of inline bytes, or else of scatter/gather entries, in 14 bits.
    pub count: u32,
    /// The QP or shared receive queue.
    pub queue: Handle,
    /// The `wr_id`, which comes back in the completion.
    pub id: u64,
    /// The remote address. On UD it holds the address handle (low half) and the remote QP number
    /// (high half), and for a bind it is the window's start.
    pub target: u64,
    /// The remote key; on UD the Q_Key; for a bind the new key.
    pub key: u32,
    /// Immediate data, the key to invalidate, or the access of a bind.
    pub immediate: u32,
}

impl Head {
    /// How many words of operands come first in the payload.
    ///
    /// An atomic has the value to compare or add, and then the value to swap in. A bind has the
    /// handles of the window (low half) and the region (high half), and then the length.
    #[inline(always)]
    pub fn operand_words(&self) -> usize {
        if self.opcode.is_atomic() || self.opcode == Opcode::BIND_WINDOW { 2 } else { 0 }
    }

    /// Words that follow the head.
    #[inline(always)]
    pub fn payload_words(&self) -> usize {
        let count = self.count as usize;
        let inline = self.flags.contains(SendFlags::INLINE);
        self.operand_words() + if inline { count.div_ceil(8) } else { 2 * count }
    }

    /// Slots that the request fills.
    #[inline(always)]
    pub fn slots(&self) -> u64 {
        // The commonest case, in one comparison.
        if self.flags.contains(SendFlags::INLINE) && self.operand_words() == 0 && self.count <= 32 {
            return 1;
        }
        match self.payload_words().checked_sub(LINE_WORDS - HEAD_WORDS + 1) {
            None => 1,
            Some(beyond) => slots_of_long_request(beyond),
        }
    }

    #[inline(always)]
    fn first_word(&self, stamp: u8) -> u64 {
        u64::from(stamp)
            | u64::from(self.opcode.0 & 31) << 8
            | u64::from(self.flags.bits() & 31) << 13
            | u64::from(self.count & 0x3fff) << 18
            | u64::from(self.queue.bits) << 32
    }
}

/// Apart, because otherwise the compiler divides for every request, to save a branch.
#[cold]
#[inline(never)]
fn slots_of_long_request(beyond: usize) -> u64 {
    2 + (beyond / (LINE_WORDS - 1)) as u64
}

/// How many slots the guest claims ahead. A slot that is claimed too early gains nothing, probably
/// because the proxy's processor prefetches it again.
const CLAIMED_SLOTS: u64 = 16;
const NONE_STAGED: u64 = u64::MAX;

/// The guest's end.
pub struct Producer<M: Lines> {
    memory: RingMemory<M>,
    position: Cell<u64>,
    /// The slots before this position were free at the last look.
    room_ends: Cell<u64>,
    /// Those before this one are also claimed.
    claim_ends: Cell<u64>,
    /// The position and the first word of the oldest request that is staged but not published. The
    /// proxy cannot get past that slot until the word is stored, so one store publishes a whole list.
    first_staged: (Cell<u64>, Cell<u64>),
    /// Nothing is claimed ahead then, so every request passes through `claim`.
    writes_labels: bool,
}

impl<M: Lines> Producer<M> {
    /// Starts on zeroed `memory`.
    pub fn new(memory: RingMemory<M>) -> Self {
        let [position, room_ends, claim_ends] = [0, memory.slots.count(), 0].map(Cell::new);
        let first_staged = (NONE_STAGED.into(), 0.into());
        Self { memory, position, room_ends, claim_ends, first_staged, writes_labels: false }
    }

    /// Sets whether [`begin`](Self::begin) writes a [`LABEL`].
    pub fn with_labels(self, writes_labels: bool) -> Self {
        Self { writes_labels, ..self }
    }

    /// Whether `slots` more are free.
    #[inline(always)]
    pub fn has_room(&self, slots: u64) -> bool {
        self.begin(slots, 0)
    }

    /// Whether `slots` more are free for the request that the user calls `id`.
    #[inline(always)]
    pub fn begin(&self, slots: u64, id: u64) -> bool {
        let end = self.position.get() + slots;
        end <= self.claim_ends.get() || self.claim(end, id)
    }

    /// Claims the slots before `end`, and some more. Returns false if they are not all free.
    ///
    /// The proxy has read each slot on the last lap, so the first store to it must wait until it has
    /// left the proxy's cache. Stores in a row wait side by side, where posts would wait one by one.
    /// A prefetch in their place gains nothing on AMD's processors.
    #[cold]
    #[inline(never)]
    fn claim(&self, end: u64, id: u64) -> bool {
        let (slots, wanted) = (self.memory.slots, end + CLAIMED_SLOTS);
        if wanted > self.room_ends.get() {
            self.room_ends.set(self.memory.consumed() + slots.count());
        }
        if self.writes_labels {
            let has_room = end < self.room_ends.get();
            if has_room {
                self.stage(&Head { opcode: LABEL, target: id, ..Head::default() }, |_| {});
            }
            return has_room;
        }
        let claim_ends = wanted.min(self.room_ends.get());
        for position in self.claim_ends.replace(claim_ends)..claim_ends {
            slots.line(position)[1].store(0, Relaxed);
        }
        end <= claim_ends
    }

    /// Whether the proxy has passed every request before `position` to the device.
    pub fn has_been_taken(&self, position: u64) -> bool {
        self.memory.consumed() >= position
    }

    /// Writes a request, which the proxy sees after [`publish`](Self::publish).
    ///
    /// The caller has found room, and `fill` writes exactly the payload that `head` announces.
    #[inline(always)]
    pub fn stage(&self, head: &Head, fill: impl FnOnce(&mut Payload<M>)) {
        self.write(head, fill, false);
    }

    /// Writes a request as [`stage`](Self::stage) does. With `at_once` it also publishes it, and all
    /// that were staged before it.
    /// Returns the position after the request.
    #[inline(always)]
    pub fn write(&self, head: &Head, fill: impl FnOnce(&mut Payload<M>), at_once: bool) -> u64 {
        let (slots, position) = (self.memory.slots, self.position.get());
        let first = head.first_word(stamp(position, slots.order()));
        let line = slots.line(position);
        line[1].store(head.id, Relaxed);
        line[2].store(head.target, Relaxed);
        line[3].store(u64::from(head.key) | u64::from(head.immediate) << 32, Relaxed);
        let mut payload = Payload { slots, position, next: HEAD_WORDS };
        fill(&mut payload);
        let follows_staged = self.first_staged.0.get() != NONE_STAGED;
        if follows_staged || at_once {
            line[0].store(first, Release);
        } else {
            self.first_staged.0.set(position);
            self.first_staged.1.set(first);
        }
        self.position.set(payload.position + 1);
        if follows_staged && at_once {
            core::hint::cold_path();
            self.publish();
        }
        payload.position + 1
    }

    /// Shows the proxy all staged requests at once. Returns whether there were any.
    #[inline(always)]
    pub fn publish(&self) -> bool {
        let position = self.first_staged.0.replace(NONE_STAGED);
        if position != NONE_STAGED {
            self.memory.slots.line(position)[0].store(self.first_staged.1.get(), Release);
        }
        position != NONE_STAGED
    }
}

/// Writes the payload of one request straight into the ring.
pub struct Payload<M> {
    slots: M,
    position: u64,
    next: usize,
}

impl<M: Lines> Payload<M> {
    /// Appends an operand.
    #[inline(always)]
    pub fn word(&mut self, word: u64) {
        if self.next >= LINE_WORDS {
            (self.position, self.next) = (self.position + 1, 1);
            let stamp = stamp(self.position, self.slots.order());
            self.slots.line(self.position)[0].store(stamp.into(), Relaxed);
        }
        self.slots.line(self.position)[self.next].store(word, Relaxed);
        self.next += 1;
    }

    /// Appends a scatter/gather entry.
    #[inline(always)]
    pub fn sge(&mut self, sge: Sge) {
        self.word(sge.address);
        self.word(u64::from(sge.length) | u64::from(sge.lkey) << 32);
    }

    /// Appends inline data, padded to a whole word.
    #[inline(always)]
    pub fn bytes(&mut self, bytes: &[u8]) {
        if (1..=8).contains(&bytes.len()) {
            return self.word(word_from(bytes));
        }
        let (words, rest) = bytes.as_chunks();
        words.iter().for_each(|&word| self.word(u64::from_le_bytes(word)));
        if !rest.is_empty() {
            self.word(word_from(rest));
        }
    }
}

/// A slot that no correct guest writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// The slot's stamp is neither that of this lap nor that of the lap before.
    Stamp {
        /// What the slot held.
        found: u8,
        /// This lap's stamp.
        expected: u8,
    },
    /// The payload has this many words, which is more than [`MAX_PAYLOAD_WORDS`].
    Length(usize),
}

/// The part of a request that decides whether it suits its queue: its first word, without the stamp
/// and `SIGNALLED`. Adjacent requests mostly have the same form, so the proxy checks it once for all.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    /// Only the opcode, the flags, the count and the queue are set.
    pub head: Head,
    word: u64,
    payload_words: usize,
}

const SIGNALLED_BIT: u64 = (SendFlags::SIGNALLED.bits() as u64) << 13;

/// The proxy's end. It trusts nothing in the ring: all that it gives out is a copy.
pub struct Consumer<M: Lines> {
    memory: RingMemory<M>,
    order: u32,
    position: u64,
}

impl<M: Lines> Consumer<M> {
    /// Starts at the first slot of `memory`.
    pub fn new(memory: RingMemory<M>) -> Self {
        Self { order: memory.slots.order(), memory, position: 0 }
    }

    /// The number of slots.
    pub fn capacity(&self) -> u64 {
        self.memory.slots.count()
    }

    /// Whether the next slot has changed since the last lap.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        let found = self.memory.slots.line(self.position)[0].load(Relaxed) as u8;
        found != stamp(self.position, self.order).wrapping_sub(1)
    }

    /// The form of the next request, if one has come.
    #[inline(always)]
    pub fn next_form(&self) -> Result<Option<Form>, Malformed> {
        let first = self.memory.slots.line(self.position)[0].load(Relaxed);
        let (found, expected) = (first as u8, stamp(self.position, self.order));
        if found == expected.wrapping_sub(1) {
            return Ok(None);
        } else if found != expected {
            return Err(Malformed::Stamp { found, expected });
        }
        let word = first & !(SIGNALLED_BIT | 0xff);
        let head = Head {
            opcode: Opcode((word >> 8) as u8 & 31),
            flags: SendFlags::from_bits_retain((word >> 13) as u8 & 31),
            count: word as u32 >> 18,
            queue: Handle { bits: (word >> 32) as u32 },
            ..Head::default()
        };
        match head.payload_words() {
            payload_words @ ..=MAX_PAYLOAD_WORDS => Ok(Some(Form { head, word, payload_words })),
            too_many => Err(Malformed::Length(too_many)),
        }
    }

    /// Copies out the next request, if it has come and has this `form`. Its payload goes to the
    /// start of `payload`.
    #[inline(always)]
    pub fn take(&mut self, form: &Form, payload: &mut [u64; MAX_PAYLOAD_WORDS]) -> Option<Head> {
        let line = self.memory.slots.line(self.position);
        let first = line[0].load(Acquire);
        if first & !SIGNALLED_BIT != form.word | u64::from(stamp(self.position, self.order)) {
            return None;
        }
        let [id, target, keys] = [1, 2, 3].map(|index| line[index].load(Relaxed));
        // Copying the whole slot is quicker than finding out how much of it is in use.
        for (word, source) in payload.iter_mut().zip(&line[HEAD_WORDS..]) {
            *word = source.load(Relaxed);
        }
        self.position += 1;
        if form.payload_words > LINE_WORDS - HEAD_WORDS {
            let rest = &mut payload[LINE_WORDS - HEAD_WORDS..form.payload_words];
            self.position = copy_further_slots(self.memory.slots, self.position, rest);
        }
        let flags = SendFlags::from_bits_retain((first >> 13) as u8 & 31);
        let (key, immediate) = (keys as u32, (keys >> 32) as u32);
        Some(Head { flags, id, target, key, immediate, ..form.head })
    }

    /// Gives the slots taken so far back to the guest.
    #[inline(always)]
    pub fn release(&self) {
        self.memory.set_consumed(self.position);
    }
}

/// Fills `payload` from the slots at `position`, and returns the position after them.
#[cold]
#[inline(never)]
fn copy_further_slots(slots: impl Lines, mut position: u64, payload: &mut [u64]) -> u64 {
    for words in payload.chunks_mut(LINE_WORDS - 1) {
        let line = &slots.line(position)[1..];
        words.iter_mut().zip(line).for_each(|(word, source)| *word = source.load(Relaxed));
        position += 1;
    }
    position
}
