//! The settings in effect. The launcher has checked them, and filled in every default.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use kernel_verbs::{GRH_BYTES, Gid};
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::pattern::SHIFTS;

/// The last size of `-a`.
pub const LAST_SIZE: u32 = 1 << 21;
/// The last size of stock perftest's `-a`, which holds when it is the peer.
pub const LAST_STOCK_SIZE: u32 = 1 << 23;
/// The most inline bytes, as in perftest.
pub const MAX_INLINE: u32 = 1024;
/// The most flow labels that QPs take in turn.
pub const MAX_FLOW_LABELS: usize = 16;

/// The name under which the connection manager knows the server's address.
pub const SERVER_NAME: &str = "server";
/// The name under which it knows the address that the client connects from.
pub const SOURCE_NAME: &str = "source";
/// The error for a run that [`Settings::is_isolated`].
pub const ISOLATED_DEVICE: &str = "this soft0 belongs to one command, and reaches no other: pick an HCA with -d, \
    or start `univerbs proxy` and give both ends --proxy";
/// Small messages step through this much memory, as perftest's do.
pub const CYCLE_BYTES: usize = 4096;
/// Small messages lie this far apart.
pub const CACHE_LINE: usize = 64;
/// `--verify` gives each message in flight its own buffer, in about this much memory.
const VERIFIED_BYTES: usize = 1 << 20;

/// Up to this many latency samples are kept. Beyond that, percentiles come from a histogram.
pub const EXACT_SAMPLES: usize = 1 << 20;
/// The memory that the histogram may take.
pub const HISTOGRAM_BYTES: usize = 440 << 10;

macro_rules! choices {
    ($($(#[$meta:meta])* $name:ident { $($variant:ident = $text:literal),* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
        #[repr(u8)]
        pub enum $name { $(#[doc = concat!("`", $text, "`")] $variant),* }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text),* })
            }
        }
    )*};
}

choices! {
    /// What is measured.
    Kind { Latency = "lat", Bandwidth = "bw" }
    /// The operation.
    Verb { Send = "send", Write = "write", Read = "read", Atomic = "atomic" }
    /// The connection type.
    Transport { Rc = "RC", Uc = "UC", Ud = "UD" }
    /// The atomic operation.
    AtomicKind { FetchAdd = "FETCH_AND_ADD", CompareSwap = "CMP_AND_SWAP" }
    /// Which ends a guest holds. A lone end finds its peer on stream 0.
    Role { Both = "both", Client = "client", Server = "server" }
}

/// Everything that a guest needs to know about a run.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields bear the names of perftest's flags")]
pub struct Settings {
    /// For each QP; zero in a timed run.
    pub iterations: u64,
    /// The software limit in bytes per second, or zero.
    pub byte_rate: f64,
    /// The software limit in messages per second, or zero.
    pub message_rate: f64,
    /// With `all_sizes`, the largest.
    pub size: u32,
    /// Seconds; zero in a counted run.
    pub duration: u32,
    pub margin: u32,
    pub qps: u32,
    pub tx_depth: u32,
    pub rx_depth: u32,
    pub post_list: u32,
    pub cq_moderation: u32,
    pub inline_size: u32,
    pub mtu: u32,
    pub burst_size: u32,
    pub latency_gap_us: u32,
    pub pkey_index: u16,
    pub server_port: u16,
    pub kind: Kind,
    pub verb: Verb,
    pub transport: Transport,
    pub atomic: AtomicKind,
    pub role: Role,
    pub port: u8,
    pub has_gid_index: bool,
    pub gid_index: u8,
    /// Without it, the service level is that of the preloaded path.
    pub has_sl: bool,
    pub sl: u8,
    pub qp_timeout: u8,
    pub retry_count: u8,
    pub traffic_class: u8,
    /// The `ibv_rate` code of a hardware limit, or zero.
    pub static_rate: u8,
    pub outstanding_reads: u8,
    pub all_sizes: bool,
    pub bidirectional: bool,
    pub events: bool,
    pub use_srq: bool,
    pub multicast: bool,
    pub reversed: bool,
    pub endless: bool,
    pub peak: bool,
    pub gbits: bool,
    pub warm_up: bool,
    pub mr_per_qp: bool,
    pub verify: bool,
    pub list_samples: bool,
    pub unsorted: bool,
    pub rdma_cm: bool,
    /// The server was started along with this end, and may not listen yet.
    pub awaits_server: bool,
    /// Without it, the preloaded path may lower the MTU.
    pub has_mtu: bool,
    /// The peer is elsewhere, and the device is a soft0 that only this guest uses.
    pub is_isolated: bool,
    /// Without it, the device may lower the inline size.
    pub has_inline_size: bool,
    /// How many more boots the command makes, for `--repeat` and `--sizes`.
    pub further_boots: u16,

    // The images of version 0.1.0 know nothing from here on. Zero is the default of each field.
    pub wait_destroy: u32,
    pub dlid: u16,
    /// SENDs or WRITEs carry immediate data.
    pub immediate: bool,
    /// Keys travel through the connection manager, which does not connect the other QPs (`-z`).
    pub comm_rdma_cm: bool,
    pub has_tos: bool,
    pub tos: u8,
    /// The client's connection manager starts from the address [`SOURCE_NAME`].
    pub has_source: bool,
    pub prefers_ipv6_gid: bool,
    pub no_enhanced_reorder: bool,
    pub flow_label_count: u8,
    /// The host reads the port's counters between two sizes (`-W`).
    pub pauses_after_rows: bool,
    pub reserved: u8,
    pub mgid: Gid,
    pub flow_labels: [u32; MAX_FLOW_LABELS],
}

impl Settings {
    /// The guest's argument. The newer fields are left out if none is set, so that older images run.
    pub fn encode(&self) -> String {
        let (older, newer) = self.as_bytes().split_at(core::mem::offset_of!(Self, wait_destroy));
        hex::encode(if newer.iter().all(|&byte| byte == 0) { older } else { self.as_bytes() })
    }

    pub(crate) fn decode(argument: &str) -> Option<Self> {
        let mut bytes = hex::decode(argument).ok()?;
        if bytes.len() == core::mem::offset_of!(Self, wait_destroy) {
            bytes.resize(size_of::<Self>(), 0);
        }
        Self::try_read_from_bytes(&bytes).ok()
    }

    /// Whether each message takes one of its target's receives.
    pub fn is_two_sided(&self) -> bool {
        self.verb == Verb::Send || self.immediate
    }

    /// Whether a remote peer is reached through the connection manager, and not by TCP.
    pub fn has_cm_control(&self) -> bool {
        self.rdma_cm || self.comm_rdma_cm
    }

    /// Whether this guest only lends its memory to the peer's traffic, and measures nothing.
    pub fn is_passive(&self) -> bool {
        !self.is_two_sided() && !self.clients().into_iter().any(|client| self.initiates(client))
    }

    /// How many latency samples are kept one by one.
    pub fn kept_samples(&self) -> usize {
        match self.iterations as usize {
            0 => EXACT_SAMPLES,
            all if self.list_samples => all,
            all => all.min(EXACT_SAMPLES),
        }
    }

    /// The message sizes, in order.
    pub fn sizes(&self) -> impl Iterator<Item = usize> + use<> {
        let (largest, first) =
            (self.size as usize, if self.all_sizes { 2 } else { self.size as usize });
        core::iter::successors(Some(first), |size| Some(size * 2))
            .take_while(move |&size| size <= largest)
    }

    /// Whether each end answers the other's message.
    pub fn is_ping_pong(&self) -> bool {
        self.kind == Kind::Latency && matches!(self.verb, Verb::Send | Verb::Write)
    }

    /// Whether the run is on RC, with no checking, pausing, shared receive queue or compare-and-swap.
    pub(crate) fn is_basic(&self) -> bool {
        let pauses = self.latency_gap_us > 0 || self.burst_size > 0;
        self.transport == Transport::Rc
            && self.atomic == AtomicKind::FetchAdd
            && !(self.verify || self.use_srq || pauses)
    }

    /// For each end in this guest, whether it is the client of the traffic.
    pub(crate) fn clients(&self) -> Vec<bool> {
        let ends: &[bool] = match self.role {
            Role::Both => &[true, false],
            Role::Client => &[true],
            Role::Server => &[false],
        };
        ends.iter().map(|client| client ^ self.reversed).collect()
    }

    /// Whether this guest holds the end that posts first, and so sees all of the traffic.
    pub fn starts_traffic(&self) -> bool {
        self.clients().into_iter().any(|client| self.posts_first(client))
    }

    /// Whether an end makes the first post. That is the client, except in `lat write`.
    pub fn posts_first(&self, client: bool) -> bool {
        client != (self.kind == Kind::Latency && self.verb == Verb::Write)
    }

    /// Whether an end posts to its send queues. Its peer is then a target.
    pub fn initiates(&self, client: bool) -> bool {
        client || self.bidirectional || self.is_ping_pong()
    }

    pub(crate) fn header_bytes(&self) -> usize {
        if self.transport == Transport::Ud { GRH_BYTES } else { 0 }
    }

    /// The size of each QP's local area, and of the one that it exposes.
    pub fn area_bytes(&self) -> usize {
        let message = self.size as usize + self.header_bytes();
        let verified = (message + SHIFTS).max(VERIFIED_BYTES / self.qps as usize);
        if self.verify { verified } else { message }.next_multiple_of(CYCLE_BYTES)
    }

    /// The memory that this guest registers.
    pub fn registered_bytes(&self) -> u64 {
        let areas =
            |client: bool| u64::from(self.initiates(client)) + u64::from(self.initiates(!client));
        self.clients().into_iter().map(areas).sum::<u64>()
            * u64::from(self.qps)
            * self.area_bytes() as u64
    }

    /// A little more than the heap that this guest needs.
    pub fn heap_bytes(&self) -> u64 {
        // What the library stores for each outstanding request.
        const SLOT_BYTES: u64 = 64;
        let pages = |depth: u32| {
            (u64::from(depth).next_power_of_two() * SLOT_BYTES).next_power_of_two() + 1024
        };
        let receives = if self.is_two_sided() && !self.use_srq { pages(self.rx_depth) } else { 0 };
        let queues =
            u64::from(self.qps) * self.clients().len() as u64 * (pages(self.tx_depth) + receives);
        let samples = if self.kind == Kind::Latency {
            (self.kept_samples() * size_of::<u64>() + HISTOGRAM_BYTES) as u64
        } else {
            0
        };
        let pattern = if self.verify { self.area_bytes() as u64 } else { 0 };
        self.registered_bytes() + queues + samples + pattern + (6 << 20)
    }
}
