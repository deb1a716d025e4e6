//! What a guest reports. Each record is a kind, a 16-bit length and that many bytes.

use alloc::vec::Vec;

use kernel_verbs::{Gid, LinkLayer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Key;

/// The settings that only the device and the peer could settle.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Connected {
    /// The rate of the guest's clock.
    pub ticks_per_second: u64,
    /// The source GID.
    pub gid: Gid,
    /// The path MTU.
    pub mtu: u32,
    /// The port's link layer.
    pub link_layer: LinkLayer,
    /// The index of the source GID.
    pub gid_index: u8,
    /// Nonzero if the ends address each other by GID.
    pub uses_gid: u8,
    /// Nonzero if the peer is stock perftest.
    pub stock_peer: u8,
    /// The service level.
    pub sl: u8,
    /// Zero.
    pub reserved: [u8; 7],
}

/// What both kinds of row say about their measured window. NaN stands for "not measured".
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
    /// The message size.
    pub bytes: u64,
    /// Messages or round trips, summed over QPs.
    pub iterations: u64,
    /// Its length.
    pub seconds: f64,
    /// Hypercalls in it.
    pub hypercalls: f64,
    /// Doorbells in it.
    pub doorbells: f64,
}

/// One size's latencies, in seconds.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs, reason = "docs/benchmarks.md defines them")]
pub struct LatencyRow {
    pub window: Window,
    pub min: f64,
    pub max: f64,
    pub typical: f64,
    pub average: f64,
    pub deviation: f64,
    pub p99: f64,
    pub p999: f64,
}

/// One direction's speed, in messages per second.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rates {
    /// Over the best stretch; zero if not measured.
    pub peak: f64,
    /// Over the whole window.
    pub average: f64,
}

/// One size's bandwidth.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BandwidthRow {
    /// The window.
    pub window: Window,
    /// The only direction, or ours of two.
    pub local: Rates,
    /// The other direction, or zeros.
    pub remote: Rates,
}

/// The bandwidth of `rate` messages of `bytes` a second, in Gbit/s or else MiB/s.
pub fn bandwidth(rate: f64, bytes: u64, gbits: bool) -> f64 {
    rate * bytes as f64 / if gbits { 1e9 / 8.0 } else { f64::from(1 << 20) }
}

macro_rules! records {
    ($($(#[$meta:meta])* $code:literal $name:ident($type:ty),)*) => {
        /// One piece of a guest's report.
        #[derive(Clone, Copy, Debug)]
        pub enum Record { $($(#[$meta])* $name($type),)* }

        impl Record {
            pub(crate) fn encode(&self, into: &mut Vec<u8>) {
                let (code, body) = match self { $(Self::$name(body) => ($code, body.as_bytes()),)* };
                into.push(code);
                into.extend((body.len() as u16).to_le_bytes());
                into.extend(body);
            }

            /// The record that `bytes` begin with and its length, once it is whole. It is `None` if
            /// the bytes are no record.
            pub fn decode(bytes: &[u8]) -> Option<(Option<Self>, usize)> {
                let (&[code, low, high], rest) = bytes.split_first_chunk()?;
                let body = rest.get(..u16::from_le_bytes([low, high]).into())?;
                let record = match code {
                    $($code => <$type>::read_from_bytes(body).ok().map(Self::$name),)*
                    _ => None,
                };
                Some((record, 3 + body.len()))
            }
        }
    };
}

records! {
    /// The addresses of one of our QPs and of its peer. These come first.
    1 Addresses([Key; 2]),
    /// The ends are connected.
    2 Connected(Connected),
    /// The window of a timed run opens.
    3 WindowOpens(()),
    /// It closes.
    4 WindowCloses(()),
    /// A latency in seconds, which belongs to the next row.
    5 Sample(f64),
    /// A size is done.
    6 Latency(LatencyRow),
    /// A size, or a period of an endless run, is done.
    7 Bandwidth(BandwidthRow),
    /// The connection manager listens for the client.
    8 Listening(()),
    /// The device takes only this many inline bytes, which is less than the default.
    9 InlineSize(u32),
    /// The peer has moved the last size of `-a` to this.
    10 LastSize(u32),
    /// The version that a stock peer announced, in hundredths.
    11 StockVersion(u32),
    /// For this many seconds of the next row's window, no message completed.
    12 Stall(f64),
    /// The client has left an endless run, which ends it.
    13 ClientLeft(()),
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_gibibyte_a_second_in_both_units() {
        assert_eq!(super::bandwidth(1024.0, 1 << 20, false), 1024.0);
        assert_eq!(super::bandwidth(1024.0, 1 << 20, true), 8.589_934_592);
    }
}
