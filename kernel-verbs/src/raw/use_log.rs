//! Which objects the latest requests of a work queue have named. `in_use` says what it is for.
//!
//! An entry is an object's serial number above the low half of a request's sequence number. A run
//! of requests that name the same object has one entry, for the last of them.

use core::iter;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use kernel_verbs_abi::Handle;

use super::circular::Circular;
use crate::in_use::Usage;
use crate::sync::{AtomicU32, AtomicU64};

fn entry(serial: u32, sequence: u32) -> u64 {
    u64::from(serial) << 32 | u64::from(sequence)
}

/// The thread that posts writes it, and any thread may search it meanwhile.
pub(super) struct UseLog {
    /// The queue pair.
    owner: Handle,
    /// The two halves of the latest entry. They are apart so that a run only stores a number.
    latest_serial: AtomicU32,
    latest_sequence: AtomicU32,
    /// How many entries have been written to `earlier`.
    count: AtomicU64,
    earlier: Circular<AtomicU64>,
}

impl UseLog {
    /// The outstanding requests name at most `capacity` objects between them, so an entry that is
    /// overwritten belongs to a retired request.
    pub fn new(owner: Handle, capacity: usize) -> Self {
        let (latest_serial, latest_sequence, count) = Default::default();
        Self { owner, latest_serial, latest_sequence, count, earlier: Circular::new(capacity) }
    }

    /// Notes that request `sequence` names an object.
    #[inline(always)]
    pub fn record(&self, sequence: u64, object: &Usage) {
        let latest_serial = self.latest_serial.load(Relaxed);
        if latest_serial != object.serial() {
            let count = self.count.load(Relaxed);
            let latest = entry(latest_serial, self.latest_sequence.load(Relaxed));
            self.earlier.at(count).store(latest, Relaxed);
            self.count.store(count + 1, Release);
            self.latest_serial.store(object.serial(), Release);
            object.note_post(self.owner);
        }
        self.latest_sequence.store(sequence as u32, Release);
    }

    /// The last of the `outstanding` requests that names the object `serial`.
    pub fn find(&self, serial: u32, outstanding: Range<u64>) -> Option<u64> {
        // These loads are in the reverse order of the stores. So an old serial number never meets a
        // newer sequence number, and an entry that is just moving is seen in one place or both.
        let latest_sequence = self.latest_sequence.load(Acquire);
        let latest = entry(self.latest_serial.load(Acquire), latest_sequence);
        let count = self.count.load(Acquire);
        let positions = (count.saturating_sub(self.earlier.len())..count).rev();
        iter::once(latest)
            .chain(positions.map(|position| self.earlier.at(position).load(Relaxed)))
            .map_while(|entry| {
                // The search ends at the first entry that is older than every outstanding request.
                let distance = (entry as u32).wrapping_sub(outstanding.start as u32).cast_signed();
                Some(((entry >> 32) as u32, outstanding.start + u64::try_from(distance).ok()?))
            })
            .find(|(named, sequence)| *named == serial && outstanding.contains(sequence))
            .map(|(_, sequence)| sequence)
    }
}
