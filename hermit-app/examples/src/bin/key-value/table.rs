//! The one table that all workers write and all clients READ.

use alloc::vec::Vec;

use hermit_app::sync::Mutex;
use kernel_verbs::{Access, ProtectionDomain, Region, Remote, Result};
use zerocopy::{FromZeros, IntoBytes};

use crate::protocol::{ENTRY_BYTES, Entry, SLOTS};

pub struct Table {
    slots: Region,
    /// One for each slot. They keep the workers apart; clients rely on the checksum.
    locks: Vec<Mutex<()>>,
}

impl Table {
    pub fn new(pd: &ProtectionDomain) -> Result<Self> {
        let slots = pd.region(SLOTS * ENTRY_BYTES, Access::REMOTE_READ)?;
        Ok(Self { slots, locks: (0..SLOTS).map(|_| Mutex::new(())).collect() })
    }

    pub fn remote(&self) -> Remote {
        self.slots.remote(0)
    }

    /// Returns false if the table is full. A slot never changes its key, so one lock at a time is
    /// enough.
    pub fn put(&self, entry: &Entry) -> bool {
        entry.slots().any(|slot| {
            let (_lock, mut old) = (self.locks[slot].lock(), Entry::new_zeroed());
            self.slots.read(slot * ENTRY_BYTES, old.as_mut_bytes());
            let fits = old.is_free() || old.key == entry.key;
            if fits {
                self.slots.write(slot * ENTRY_BYTES, entry.as_bytes());
            }
            fits
        })
    }
}
