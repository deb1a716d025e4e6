//! The conversation with a remote end, which may be stock perftest. Every step is a swap of two
//! records of one length, and so a barrier too.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use kernel_verbs::time::Instant;
use kernel_verbs::{Error, Mtu, stop_requested};
use zerocopy::IntoBytes;

use crate::failure::{Result, fail};
use crate::key::BinaryKey;
use crate::line::{LONGEST_RECORD, Line, SETUP_TIMEOUT};
use crate::report::{Rates, bandwidth};
use crate::settings::{CACHE_LINE, CYCLE_BYTES};
use crate::{Key, Settings};

/// Stock perftest reads the number before the zero byte, which spares us its newer negotiation.
const VERSION: &[u8; 16] = b"6.06\0univerbs 1\0";
const OLDEST_STOCK_VERSION: f64 = 5.7;

pub(crate) struct Peer {
    line: Line,
    pub is_stock: bool,
    with_gid: bool,
    /// The traffic has begun, so the peer may take any time to reach its next step.
    pub patient: bool,
}

/// A bandwidth report.
pub(crate) struct Summary {
    pub bytes: u64,
    pub iterations: u64,
    pub rates: Rates,
}

impl Peer {
    /// Greets the peer, and settles the MTU with it.
    pub fn meet(line: Line, settings: &mut Settings, with_gid: bool) -> Result<Self> {
        let mut peer = Self { line, is_stock: true, with_gid, patient: false };
        let version = peer.swap(*VERSION)?;
        peer.is_stock = version != *VERSION;
        let number = version
            .split(|&byte| byte == 0)
            .next()
            .and_then(|text| str::from_utf8(text).ok()?.parse::<f64>().ok());
        if !number.is_some_and(|number| number >= OLDEST_STOCK_VERSION) {
            fail!(
                "the peer is no perftest of version {OLDEST_STOCK_VERSION} or later: it said \"{}\"",
                version.escape_ascii()
            );
        }
        let cycle = u32::from_be_bytes(peer.swap((CYCLE_BYTES as u32).to_be_bytes())?);
        if cycle as usize > settings.area_bytes() {
            fail!(
                "the peer steps through {cycle} bytes, more than we expose: use -s {cycle} or more"
            );
        }
        peer.swap((CACHE_LINE as u32).to_be_bytes())?;
        let ours = Mtu::from_bytes(settings.mtu).unwrap_or(Mtu::B256);
        let [digit, _] = peer.swap([b'0' + ours.0, 0])?;
        match Mtu(digit.wrapping_sub(b'0')).bytes() {
            0 => fail!("the peer announced the MTU code \"{}\"", digit.escape_ascii()),
            theirs => settings.mtu = settings.mtu.min(theirs),
        }
        if !peer.is_stock {
            peer.compare_terms(settings)?;
        }
        Ok(peer)
    }

    fn compare_terms(&self, settings: &Settings) -> Result<()> {
        let Settings { kind, verb, transport, atomic, qps, iterations, duration, margin, .. } =
            *settings;
        let switch = |on: bool| String::from(if on { "on" } else { "off" });
        let terms = [
            ("the test", kind.to_string()),
            ("the verb", verb.to_string()),
            ("the transport (-c)", transport.to_string()),
            (
                "the size (-s, -a)",
                if settings.all_sizes { "all".into() } else { settings.size.to_string() },
            ),
            ("the duration (-D)", duration.to_string()),
            ("the iterations (-n)", iterations.to_string()),
            ("the margin (-f)", margin.to_string()),
            ("the QPs (-q)", qps.to_string()),
            ("the atomic type (-A)", atomic.to_string()),
            ("-b", switch(settings.bidirectional)),
            ("-g", switch(settings.multicast)),
            ("the use of GIDs (-x)", switch(self.with_gid)),
            ("--pkey_index", settings.pkey_index.to_string()),
            ("--reversed", switch(settings.reversed)),
            ("--run_infinitely", switch(settings.endless)),
            ("--latency_gap", settings.latency_gap_us.to_string()),
            ("--verify", switch(settings.verify)),
        ];
        let mut record = [0; LONGEST_RECORD];
        let text: String = terms.iter().map(|(_, value)| format!("{value}\n")).collect();
        record[..text.len()].copy_from_slice(text.as_bytes());
        let theirs = self.swap(record)?;
        let differences: Vec<_> = (terms.iter().zip(theirs.split(|&byte| byte == b'\n')))
            .filter(|((_, ours), theirs)| ours.as_bytes() != *theirs)
            .map(|((name, ours), theirs)| {
                format!("{name} is {ours} here and {} there", theirs.escape_ascii())
            })
            .collect();
        if !differences.is_empty() {
            fail!("the two ends differ: {}. Give both the same flags", differences.join("; "));
        }
        Ok(())
    }

    pub fn has_left(&self) -> bool {
        self.line.peer_has_left()
    }

    pub fn swap<const N: usize>(&self, mut record: [u8; N]) -> Result<[u8; N]> {
        self.swap_in_place(&mut record).map(|()| record)
    }

    fn swap_in_place(&self, record: &mut [u8]) -> Result<()> {
        let ours = record.to_vec();
        let write = || self.line.write(&ours).or_else(|error| self.explain(Some(error)));
        if self.line.writes_first() {
            write().and_then(|()| self.fill(record))
        } else {
            self.fill(record).and_then(|()| write())
        }
    }

    fn fill(&self, record: &mut [u8]) -> Result<()> {
        let (began, mut filled) = (Instant::now(), 0);
        while filled < record.len() {
            match self.line.read(&mut record[filled..]) {
                Ok(0) => return self.explain(None),
                Ok(count) => filled += count,
                Err(Error::TimedOut)
                    if !stop_requested() && (self.patient || began.elapsed() < SETUP_TIMEOUT) => {}
                Err(error) => return self.explain(Some(error)),
            }
        }
        Ok(())
    }

    /// Fails with what an error on the line means, or its end.
    fn explain(&self, error: Option<Error>) -> Result<()> {
        let phase = if self.patient { "before the run had ended" } else { "during set-up" };
        match error {
            None => fail!(
                "the peer closed the connection {phase}: see its output, and give both ends the same flags"
            ),
            Some(Error::TimedOut) => fail!(
                "the peer has said nothing for {SETUP_TIMEOUT:?}: give both ends the same flags"
            ),
            Some(error @ Error::Verb { .. }) => {
                fail!("the peer closed the connection {phase} ({error})")
            }
            Some(error) => Err(error.into()),
        }
    }

    pub fn swap_key(&self, ours: &Key) -> Result<Key> {
        if matches!(self.line, Line::Queues(_)) {
            let mut record = BinaryKey::from(*ours);
            return self.swap_in_place(record.as_mut_bytes()).map(|()| record.into());
        }
        let mut record = ours.encode(self.with_gid);
        self.swap_in_place(&mut record)?;
        match Key::decode(&record) {
            Some(key) => Ok(key),
            None => fail!(
                "the peer sent \"{}\" in place of its address: give both ends the same flags",
                record.escape_ascii()
            ),
        }
    }

    /// Bandwidths travel in the unit of the display. What a passive stock end sends is garbage.
    pub fn swap_summary(&self, ours: &Summary, gbits: bool) -> Result<Summary> {
        let word = |value: u64| self.swap(value.to_be_bytes()).map(u64::from_be_bytes);
        let real = |value: f64| word(value.to_bits()).map(f64::from_bits);
        let (bytes, iterations) = (word(ours.bytes)?, word(ours.iterations)?);
        let peak = real(bandwidth(ours.rates.peak, ours.bytes, gbits))?;
        let average = real(bandwidth(ours.rates.average, ours.bytes, gbits))?;
        let rate = real(ours.rates.average / 1e6)? * 1e6;
        // By way of the ratio, the peer's unit does not matter.
        let peak = if average > 0.0 { rate * peak / average } else { 0.0 };
        Ok(Summary { bytes, iterations, rates: Rates { peak, average: rate } })
    }

    pub fn part(&self) {
        if self.is_stock {
            self.line.linger();
        }
    }
}
