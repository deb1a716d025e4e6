//! What the tests share: two sides on one port, and short ways to say what is expected.

use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicU8, Ordering};
use core::time::Duration;

use kernel_verbs::transport::Connected;
use kernel_verbs::*;

use crate::Runtime;

/// Only a failure waits this long, even under nested emulation.
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// How long a test looks for something that must not come.
pub const MOMENT: Duration = Duration::from_millis(30);
pub const QKEY: u32 = 0x1234_5678;
pub const CAPACITY: QpCapacity = QpCapacity {
    max_send_wr: 16,
    max_recv_wr: 16,
    max_send_sge: 4,
    max_recv_sge: 4,
    max_inline_data: 256,
};

/// The number of the port that every [`Rig`] uses.
pub static PORT: AtomicU8 = AtomicU8::new(1);

/// Side A makes requests and side B answers. Each has a CQ of its own.
pub struct Rig {
    pub runtime: Runtime,
    pub context: Context,
    pub port: Port,
    pub pd: ProtectionDomain,
    pub a: CompletionQueue,
    pub b: CompletionQueue,
}

pub type Pair<T> = (QueuePair<T>, QueuePair<T>);

impl Rig {
    pub fn new(runtime: Runtime) -> Result<Self> {
        let context = Context::open()?;
        let (port, pd) = (context.port(PORT.load(Ordering::Relaxed))?, context.alloc_pd()?);
        Ok(Self {
            runtime,
            port,
            pd,
            a: context.create_cq(64)?,
            b: context.create_cq(64)?,
            context,
        })
    }

    pub fn connection(&self, qpn: u32) -> Connection {
        let mut connection = Connection::new(&self.port, self.port.own_address(), qpn);
        // Under emulation an acknowledgement can take a long time.
        connection.timeout = 18;
        connection
    }

    pub fn new_qp<T: Connected>(&self, config: &QpConfig<'_>) -> Result<QueuePair<T, state::Init>> {
        self.pd.create_qp::<T>(config)?.init(&self.port, Access::REMOTE)
    }

    pub fn pair<T: Connected>(&self) -> Result<Pair<T>> {
        self.pair_of([config(&self.a), config(&self.b)], |_| {})
    }

    pub fn pair_of<T: Connected>(
        &self,
        configs: [QpConfig<'_>; 2],
        adjust: impl Fn(&mut Connection),
    ) -> Result<Pair<T>> {
        self.join(self.new_qp(&configs[0])?, self.new_qp(&configs[1])?, adjust)
    }

    pub fn join<T: Connected>(
        &self,
        a: QueuePair<T, state::Init>,
        b: QueuePair<T, state::Init>,
        adjust: impl Fn(&mut Connection),
    ) -> Result<Pair<T>> {
        let [mut to_b, mut to_a] = [b.number(), a.number()].map(|qpn| self.connection(qpn));
        adjust(&mut to_b);
        adjust(&mut to_a);
        Ok((a.connect(&to_b)?, b.connect(&to_a)?))
    }

    pub fn datagram_qp(&self, cq: &CompletionQueue) -> Result<QueuePair<UD>> {
        self.pd.create_qp::<UD>(&config(cq))?.activate(&self.port, QKEY)
    }

    pub fn filled(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.pd.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Waits until `region` starts with `bytes`.
    #[track_caller]
    pub fn expect_landing(&self, region: &Region, bytes: &[u8]) {
        let landed = || (contents(region).starts_with(bytes)).then_some(());
        self.context.wait_until(Wake::MEMORY, TIMEOUT, landed).expect("the bytes land");
    }

    /// Waits for this event, past any others.
    #[track_caller]
    pub fn expect_event(&self, kind: EventKind, subject: Subject) {
        loop {
            let event = self.context.next_event(TIMEOUT).expect("the event comes");
            if event.kind == kind {
                return assert_eq!(event.subject, subject);
            }
        }
    }

    /// A responder fails a moment after its requester has heard of it.
    #[track_caller]
    pub fn expect_state<T>(&self, qp: &QueuePair<T>, state: QpState) {
        let reached = || (qp.query().expect("the QP exists").state == state).then_some(());
        let deadline = time::Instant::now() + TIMEOUT;
        while reached().is_none() {
            assert!(
                time::Instant::now() < deadline,
                "the QP is in {:?}, not {state:?}",
                qp.query().map(|attr| attr.state)
            );
            time::sleep_until(Duration::from_millis(1));
        }
    }
}

pub fn config(cq: &CompletionQueue) -> QpConfig<'_> {
    let mut config = QpConfig::new(cq);
    config.capacity = CAPACITY;
    config
}

/// Bytes that differ with `seed`, and do not repeat with any short period.
pub fn pattern(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length.next_multiple_of(8)];
    for (index, word) in (1_u64..).zip(bytes.as_chunks_mut().0) {
        *word = (index.wrapping_mul(0x9e37_79b9_7f4a_7c15)
            ^ (u64::from(seed) * 0x0101_0101_0101_0101))
            .to_le_bytes();
    }
    bytes.truncate(length);
    bytes
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes);
    bytes
}

#[track_caller]
pub fn completes(cq: &CompletionQueue, id: u64, status: WcStatus) -> Completion {
    let completion = cq.wait(TIMEOUT).expect("a completion comes");
    assert_eq!((completion.id, completion.status), (id, status), "{completion:?}");
    completion
}

#[track_caller]
pub fn succeeds(cq: &CompletionQueue, id: u64, opcode: WcOpcode) -> Completion {
    let completion = completes(cq, id, WcStatus::SUCCESS);
    assert_eq!(completion.opcode, opcode);
    completion
}

/// The only buffer of the next completion.
#[track_caller]
pub fn returns(cq: &CompletionQueue, id: u64, opcode: WcOpcode) -> Buffer {
    let mut buffers = succeeds(cq, id, opcode).take_buffers();
    assert_eq!(buffers.len(), 1);
    buffers.pop().expect("there is one")
}

#[track_caller]
pub fn stays_empty(cq: &CompletionQueue) {
    assert_eq!(cq.wait(MOMENT).map(|completion| *completion), Err(Error::TimedOut));
}

/// Checks the errno of a verb that must fail, and returns its message.
#[track_caller]
pub fn refused<T>(outcome: Result<T>, errno: Errno) -> alloc::string::String {
    let Err(error) = outcome else { panic!("the verb succeeded") };
    assert_eq!(error.errno(), Some(errno), "{error}");
    alloc::format!("{error}")
}
