//! What the server and its clients agree on.
//!
//! The table is an array of [`Entry`] with linear probing. When a connection is established, the
//! server SENDs a [`Greeting`] that says where the table is. To GET, a client READs slots until it
//! finds its key or a free slot. To PUT, it SENDs an entry, and the server answers with one byte.

use kernel_verbs::Remote;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub const SLOTS: usize = 4096;
pub const ENTRY_BYTES: usize = size_of::<Entry>();

/// The answer to a PUT that has taken effect. Any other means that the table is full, or that the
/// request was malformed.
pub const STORED: u8 = 1;

/// A key and its value, each padded with zeros. A free slot is all zeros.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entry {
    pub key: [u8; 32],
    pub value: [u8; 92],
    /// A READ may overlap a PUT, and get parts of two values. The checksum shows that.
    pub checksum: u32,
}

impl Entry {
    pub fn is_free(&self) -> bool {
        *self == Self::new_zeroed()
    }

    pub fn is_whole(&self) -> bool {
        self.checksum == self.expected_checksum()
    }

    pub fn expected_checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..ENTRY_BYTES - size_of::<u32>()])
    }

    /// The slots in which its key may be, in the order of probing.
    pub fn slots(&self) -> impl Iterator<Item = usize> + use<> {
        let first = crc32fast::hash(&self.key) as usize;
        (first..first + SLOTS).map(|slot| slot % SLOTS)
    }
}

/// The address of the table, and its remote key.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting([u64; 2]);

impl From<Remote> for Greeting {
    fn from(table: Remote) -> Self {
        Self([table.address, table.rkey.into()])
    }
}

impl From<Greeting> for Remote {
    fn from(Greeting([address, rkey]): Greeting) -> Self {
        Self { address, rkey: rkey as u32 }
    }
}
