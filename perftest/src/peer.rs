//! perftest's protocol with a remote end, which may be stock perftest. In every step each end
//! writes a record and reads one of the same length, so every step is also a barrier.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::net::Ipv6Addr;

use kernel_verbs::time::Instant;
use kernel_verbs::{Error, LinkLayer, Mtu, Port, stop_requested};

use crate::control::{ControlChannel, LONGEST_RECORD};
use crate::failure::{Result, fail};
use crate::report::{Rates, bandwidth};
use crate::settings::{CACHE_LINE, CYCLE_BYTES};
use crate::timeouts::SETUP_TIMEOUT;
use crate::{Failure, Key, Role, Settings, negotiation};

/// The version record. Stock perftest reads only the number, and skips its newer negotiation for
/// one so old. The rest tells another univerbs that the peer is not stock.
const VERSION: &[u8; 16] = b"6.06\0univerbs 1\0";
/// Stock versions, in hundredths. perftest's own numbers are not those of its releases.
const OLDEST_STOCK_VERSION: u32 = 570;
const VERSION_OF_26_01: u32 = 628;
const VERSION_OF_26_04: u32 = 629;

/// The remote end.
pub struct Peer {
    channel: ControlChannel,
    /// Whether it is stock perftest.
    pub is_stock: bool,
    /// The version that it announced, in hundredths.
    pub(crate) version: u32,
    /// Whether keys have GIDs, and packets a GRH.
    pub(crate) uses_gid: bool,
    /// The port requires a GRH on InfiniBand. Stock perftest sends one there only with `-x`.
    stock_needs_x: bool,
    /// The traffic has begun, so the peer may take any time to reach its next step.
    pub(crate) is_running: bool,
}

/// A bandwidth report.
pub struct Summary {
    /// The message size.
    pub bytes: u64,
    /// Messages in the measured window.
    pub iterations: u64,
    /// Their rates.
    pub rates: Rates,
}

impl Peer {
    /// Exchanges versions with the peer, and lowers the MTU in `settings` to the peer's.
    pub(crate) fn handshake(
        channel: ControlChannel,
        settings: &mut Settings,
        port: &Port,
    ) -> Result<Self> {
        let uses_gid = settings.has_gid_index || port.grh_required;
        let stock_needs_x = port.grh_required && port.attr.link_layer == LinkLayer::INFINIBAND;
        let mut peer = Self {
            channel,
            stock_needs_x,
            is_stock: true,
            version: 0,
            uses_gid,
            is_running: false,
        };
        let version = peer.exchange(*VERSION)?;
        peer.is_stock = version != *VERSION;
        let number = version
            .split(|&byte| byte == 0)
            .next()
            .and_then(|text| str::from_utf8(text).ok()?.parse::<f64>().ok());
        peer.version = number.map_or(0, |number| (number * 100.0 + 0.5) as u32);
        if peer.version < OLDEST_STOCK_VERSION {
            fail!(
                "the peer is no perftest of version 5.70 or later: it said \"{}\"",
                version.escape_ascii()
            );
        }
        let cycle = u32::from_be_bytes(peer.exchange((CYCLE_BYTES as u32).to_be_bytes())?);
        if cycle as usize > settings.area_bytes() {
            fail!(
                "the peer steps through {cycle} bytes, more than we expose: use -s {cycle} or more"
            );
        }
        peer.exchange((CACHE_LINE as u32).to_be_bytes())?;
        let ours = Mtu::from_bytes(settings.mtu).unwrap_or(Mtu::B256);
        let [digit, _] = peer.exchange([b'0' + ours.0, 0])?;
        match Mtu(digit.wrapping_sub(b'0')).bytes() {
            0 => fail!("the peer announced the MTU code \"{}\"", digit.escape_ascii()),
            theirs => settings.mtu = settings.mtu.min(theirs),
        }
        if !peer.is_stock {
            peer.compare_settings(settings, port.grh_required)?;
        }
        Ok(peer)
    }

    /// Exchanges parameters with the one stock version that insists on it. The server reads first,
    /// and so learns the length of the client's record. A client has to assume the usual one.
    pub(crate) fn negotiate(&self, settings: &Settings) -> Result<()> {
        if self.version != VERSION_OF_26_01 {
            return Ok(());
        }
        let (ours, mut theirs) = (negotiation::record(settings), [0; negotiation::BYTES]);
        if settings.role == Role::Server {
            let length = self.read_at_least(&mut theirs, negotiation::SHORT_BYTES)?;
            self.write(&ours[..length])?;
        } else {
            self.write(&ours)?;
            if self.read_at_least(&mut theirs, negotiation::SHORT_BYTES)? < ours.len() {
                fail!(
                    "the peer is perftest 26.01, built without mlx5's headers, and pairs only as the client: \
                     swap the roles, or use another version"
                );
            }
        }
        if let Some(differences) = negotiation::differences(settings, &theirs) {
            fail!("{differences}. Give both the same flags");
        }
        Ok(())
    }

    /// Fails unless the peer, which is univerbs too, has the same settings. If either port requires a
    /// GRH, both ends use GIDs from now on.
    fn compare_settings(&mut self, settings: &Settings, grh_required: bool) -> Result<()> {
        let Settings { kind, verb, transport, atomic, qps, iterations, duration, margin, .. } =
            *settings;
        const GIDS: &str = "the use of GIDs (-x)";
        let switch = |on: bool| String::from(if on { "on" } else { "off" });
        let values = [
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
            (GIDS, switch(self.uses_gid)),
            ("--pkey_index", settings.pkey_index.to_string()),
            ("--reversed", switch(settings.reversed)),
            ("--run_infinitely", switch(settings.endless)),
            ("--latency_gap", settings.latency_gap_us.to_string()),
            ("--verify", switch(settings.verify)),
        ];
        // Version 0.1.0 sends none of these, and behaves as their last column says.
        let newer_values = [
            ("immediate data", switch(settings.immediate), "off"),
            ("-z without -R", switch(settings.comm_rdma_cm), "off"),
            ("the group (-M)", Ipv6Addr::from(settings.mgid).to_string(), "::"),
            (
                "the number of further boots (--repeat, --sizes)",
                settings.further_boots.to_string(),
                "0",
            ),
        ];
        let mut record = [0; LONGEST_RECORD];
        let mut text: String = values.iter().map(|(_, value)| format!("{value}\n")).collect();
        text += &format!("{}\n", switch(grh_required));
        text.extend(newer_values.iter().map(|(_, value, _)| format!("{value}\n")));
        record[..text.len()].copy_from_slice(text.as_bytes());
        let theirs = self.exchange(record)?;
        let theirs = theirs.split(|&byte| byte == b'\n');
        let needs_gids = match theirs.clone().nth(values.len()) {
            Some(b"on") => true,
            Some(b"off") => grh_required,
            // Version 0.1.0 sends no such line, and uses GIDs on InfiniBand only with -x.
            _ => false,
        };
        self.uses_gid |= needs_gids;
        let mut newer_lines =
            theirs.clone().skip(values.len() + 1).take_while(|line| !line.contains(&0));
        let newer = newer_values.iter().map(|(name, ours, absent)| {
            (*name, ours, newer_lines.next().unwrap_or(absent.as_bytes()))
        });
        let differences: Vec<_> = (values.iter().zip(theirs))
            .map(|((name, ours), theirs)| (*name, ours, theirs))
            .chain(newer)
            .filter(|(name, ours, theirs)| {
                !(needs_gids && *name == GIDS) && ours.as_bytes() != *theirs
            })
            .map(|(name, ours, theirs)| {
                format!("{name} is {ours} here and {} there", theirs.escape_ascii())
            })
            .collect();
        if !differences.is_empty() {
            fail!("the two ends differ: {}. Give both the same flags", differences.join("; "));
        }
        Ok(())
    }

    pub(crate) fn has_left(&self) -> bool {
        self.channel.peer_has_left()
    }

    pub(crate) fn exchange<const N: usize>(&self, mut record: [u8; N]) -> Result<[u8; N]> {
        self.exchange_in_place(&mut record).map(|()| record)
    }

    fn exchange_in_place(&self, record: &mut [u8]) -> Result<()> {
        let ours = record.to_vec();
        if self.channel.writes_first() {
            self.write(&ours)?;
            self.read_at_least(record, ours.len()).map(drop)
        } else {
            self.read_at_least(record, ours.len())?;
            self.write(&ours)
        }
    }

    fn write(&self, record: &[u8]) -> Result<()> {
        self.channel.write(record).map_err(|error| self.explain(Some(error)))
    }

    /// Returns how many bytes it has read.
    fn read_at_least(&self, record: &mut [u8], least: usize) -> Result<usize> {
        let (began, mut filled) = (Instant::now(), 0);
        while filled < least {
            match self.channel.read(&mut record[filled..]) {
                Ok(0) => return Err(self.explain(None)),
                Ok(count) => filled += count,
                Err(Error::TimedOut)
                    if !stop_requested()
                        && (self.is_running || began.elapsed() < SETUP_TIMEOUT) => {}
                Err(error) => return Err(self.explain(Some(error))),
            }
        }
        Ok(filled)
    }

    fn advice(&self) -> &'static str {
        if self.is_stock && self.stock_needs_x {
            "give both ends the same flags, and the stock end -x, since this port requires a GRH"
        } else {
            "give both ends the same flags"
        }
    }

    /// Gives advice after an error on the channel or, without one, after the peer has closed it.
    pub(crate) fn explain(&self, error: Option<Error>) -> Failure {
        let phase = if self.is_running { "before the run had ended" } else { "during set-up" };
        let advice = self.advice();
        Failure::new(match error {
            // Two ends of ours have compared their flags by the time that the traffic begins.
            None if self.is_running && !self.is_stock => {
                format!("the peer closed the connection {phase}: see its output")
            }
            None => format!("the peer closed the connection {phase}: see its output, and {advice}"),
            Some(Error::TimedOut) => {
                format!("the peer has said nothing for {SETUP_TIMEOUT:?}: {advice}")
            }
            Some(error @ Error::Verb { .. }) => {
                format!("the peer closed the connection {phase} ({error})")
            }
            Some(error) => error.to_string(),
        })
    }

    pub(crate) fn exchange_key(&self, ours: &Key) -> Result<Key> {
        if matches!(self.channel, ControlChannel::RdmaCm(_)) {
            let mut record = ours.encode_binary(self.version >= VERSION_OF_26_04);
            return self.exchange_in_place(&mut record).map(|()| Key::decode_binary(&record));
        }
        let mut record = ours.encode(self.uses_gid);
        self.exchange_in_place(&mut record)?;
        match Key::decode(&record) {
            Some(key) => Ok(key),
            None => fail!(
                "the peer sent \"{}\" in place of its address: {}",
                record.escape_ascii(),
                self.advice()
            ),
        }
    }

    /// Exchanges bandwidth results. They travel in the unit that the sender displays. A passive
    /// stock end sends uninitialised values.
    pub fn exchange_summary(&self, ours: &Summary, gbits: bool) -> Result<Summary> {
        let word = |value: u64| self.exchange(value.to_be_bytes()).map(u64::from_be_bytes);
        let real = |value: f64| word(value.to_bits()).map(f64::from_bits);
        let (bytes, iterations) = (word(ours.bytes)?, word(ours.iterations)?);
        let peak = real(bandwidth(ours.rates.peak, ours.bytes, gbits))?;
        let average = real(bandwidth(ours.rates.average, ours.bytes, gbits))?;
        let rate = real(ours.rates.average / 1e6)? * 1e6;
        // The ratio of peak to average is the same in any unit, so the peer's need not be known.
        let peak = if average > 0.0 { rate * peak / average } else { 0.0 };
        Ok(Summary { bytes, iterations, rates: Rates { peak, average: rate } })
    }

    pub(crate) fn close(&self) {
        if self.is_stock {
            self.channel.linger();
        }
    }
}
