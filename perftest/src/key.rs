//! perftest's key record: what one QP tells its peer.

use alloc::vec::Vec;
use core::fmt::Write;
use core::mem::offset_of;

use kernel_verbs::Gid;
use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SHORT_BYTES: usize = 59;
const GID_FORM_BYTES: usize = 108;

/// The addresses of one QP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Key {
    /// Where its exposed memory starts.
    pub address: u64,
    /// Its port's GID.
    pub gid: Gid,
    /// The key of its exposed memory.
    pub rkey: u32,
    /// Its number.
    pub qpn: u32,
    /// Its first packet sequence number.
    pub psn: u32,
    /// Its port's LID.
    pub lid: u16,
    /// How many READs and atomics it takes at once.
    pub outstanding_reads: u16,
}

impl Key {
    pub(crate) fn encode(&self, with_gid: bool) -> heapless::Vec<u8, GID_FORM_BYTES> {
        let Self { address, gid, rkey, qpn, psn, lid, outstanding_reads: reads } = *self;
        let mut text = heapless::String::<GID_FORM_BYTES>::new();
        // Every field has a fixed width, and the widths add up to the capacity.
        let _ =
            write!(text, "{lid:04x}:{reads:04x}:{qpn:06x}:{psn:06x}:{rkey:08x}:{address:016x}:");
        for byte in gid.0.iter().filter(|_| with_gid) {
            let _ = write!(text, "{byte:02x}:");
        }
        let _ = text.push_str(if with_gid { "00000000:\0" } else { "00000000\0" });
        text.into_bytes()
    }

    pub(crate) fn decode(record: &[u8]) -> Option<Self> {
        let text = str::from_utf8(record).ok()?.strip_suffix('\0')?;
        let mut fields = text.split(':').map(|field| u64::from_str_radix(field, 16).ok());
        let mut next = || fields.next().flatten();
        let mut key = Self {
            lid: next()?.try_into().ok()?,
            outstanding_reads: next()?.try_into().ok()?,
            qpn: next()?.try_into().ok()?,
            psn: next()?.try_into().ok()?,
            rkey: next()?.try_into().ok()?,
            address: next()?,
            gid: Gid::default(),
        };
        for byte in key.gid.0.iter_mut().filter(|_| record.len() != SHORT_BYTES) {
            *byte = next()?.try_into().ok()?;
        }
        Some(key)
    }
}

/// The binary form of a key, which `-R` and `-z` use: perftest's `pingpong_dest`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct BinaryKey {
    lid: U32,
    outstanding_reads: U32,
    qpn: U32,
    psn: U32,
    rkey: U32,
    _padding: U32,
    address: U64,
    gid: Gid,
    _srq_and_gid_index: U64,
}

/// Where perftest 26.04 has eight more bytes, for an address that only its data validation uses.
const NEWER_FIELD: usize = offset_of!(BinaryKey, gid);

impl Key {
    pub(crate) fn encode_binary(self, has_newer_field: bool) -> Vec<u8> {
        let key = BinaryKey::from(self);
        let (before, after) = key.as_bytes().split_at(NEWER_FIELD);
        [before, if has_newer_field { &[0; 8] } else { &[] }, after].concat()
    }

    /// `record` has one of the lengths that [`encode_binary`](Self::encode_binary) gives.
    pub(crate) fn decode_binary(record: &[u8]) -> Self {
        let mut key = BinaryKey::default();
        let (before, after) = key.as_mut_bytes().split_at_mut(NEWER_FIELD);
        before.copy_from_slice(&record[..NEWER_FIELD]);
        after.copy_from_slice(&record[record.len() - after.len()..]);
        key.into()
    }
}

impl From<Key> for BinaryKey {
    fn from(Key { address, gid, rkey, qpn, psn, lid, outstanding_reads }: Key) -> Self {
        let [lid, outstanding_reads, qpn, psn, rkey] =
            [lid.into(), outstanding_reads.into(), qpn, psn, rkey].map(U32::new);
        Self {
            lid,
            outstanding_reads,
            qpn,
            psn,
            rkey,
            address: address.into(),
            gid,
            ..Self::default()
        }
    }
}

impl From<BinaryKey> for Key {
    fn from(
        BinaryKey { address, gid, rkey, qpn, psn, lid, outstanding_reads, .. }: BinaryKey,
    ) -> Self {
        let [rkey, qpn, psn] = [rkey, qpn, psn].map(U32::get);
        let [lid, outstanding_reads] = [lid, outstanding_reads].map(|field| field.get() as u16);
        Self { address: address.get(), gid, rkey, qpn, psn, lid, outstanding_reads }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_has_the_stock_layout() {
        let gid = core::net::Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().into();
        let key = Key {
            address: 0x7f00_1234_5000,
            gid,
            rkey: 0x66f,
            qpn: 0x16,
            psn: 0xffd9f6,
            lid: 4,
            outstanding_reads: 128,
        };
        let long = b"0004:0080:000016:ffd9f6:0000066f:00007f0012345000:00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01:00000000:\0";
        let short = b"0004:0080:000016:ffd9f6:0000066f:00007f0012345000:00000000\0";
        assert_eq!((&key.encode(true)[..], &key.encode(false)[..]), (&long[..], &short[..]));
        assert_eq!(Key::decode(long), Some(key));
        assert_eq!(Key::decode(short), Some(Key { gid: Gid::default(), ..key }));
        assert_eq!(Key::decode(&long[..SHORT_BYTES]), None);

        for (has_newer_field, gid_at, length) in [(false, 32, 56), (true, 40, 64)] {
            let record = key.encode_binary(has_newer_field);
            assert_eq!((record.len(), &record[gid_at..][..16]), (length, &key.gid.0[..]));
            assert_eq!(record[24..32], key.address.to_be_bytes());
            assert_eq!(Key::decode_binary(&record), key);
        }
    }
}
