//! What the checks share.

use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use hermit_app::thread;
use kernel_verbs::time::Instant;
use kernel_verbs::*;

pub const THREADS: u64 = 4;
pub const DEPTH: u32 = 32;
/// Only a lost wake-up or a lost completion waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(50);

pub struct Setup {
    pub rounds: u64,
    pub context: Context,
    pub port: Port,
    pub pd: ProtectionDomain,
}

impl Setup {
    pub fn new(rounds: u64) -> Result<Self> {
        let context = Context::open()?;
        Ok(Self { rounds, port: context.port(1)?, pd: context.alloc_pd()?, context })
    }

    pub fn cq(&self) -> Result<CompletionQueue> {
        self.context.create_cq(2 * DEPTH * THREADS as u32)
    }

    /// A QP that is its own peer.
    pub fn looped<T: transport::Connected>(&self, config: &QpConfig<'_>) -> Result<QueuePair<T>> {
        let qp = self.pd.create_qp::<T>(config)?.init(&self.port, Access::REMOTE)?;
        let mut itself = Connection::new(&self.port, self.port.own_address(), qp.number());
        itself.timeout = 18;
        qp.connect(&itself)
    }
}

pub fn config(cq: &CompletionQueue) -> QpConfig<'_> {
    let mut config = QpConfig::new(cq);
    (config.capacity.max_send_wr, config.capacity.max_recv_wr) = (DEPTH, DEPTH);
    config
}

/// Runs `work` on [`THREADS`] threads, each with its index.
pub fn on_each_thread(work: impl Fn(u64) -> Result<()> + Sync) {
    let work = &work;
    thread::scope(|scope| {
        for index in 0..THREADS {
            scope.spawn(move || work(index).expect("the thread succeeds"));
        }
    });
}

/// A wait looks once more at its deadline, which would hide a lost wake-up.
#[track_caller]
pub fn in_time<T>(wait: impl FnOnce() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    let outcome = wait();
    assert!(began.elapsed() < TIMEOUT, "a wait lasted until its deadline");
    outcome
}

#[track_caller]
pub fn next_success(cq: &CompletionQueue) -> Result<Completion> {
    in_time(|| cq.wait(TIMEOUT))?.check()
}

/// Posts until the queue has room, which another thread makes.
pub fn post_when_room(mut post: impl FnMut() -> Result<(), Refused>) -> Result<()> {
    loop {
        match post() {
            Err(Refused { error: PostError::QueueFull(_), .. }) => {
                thread::sleep(Duration::from_micros(50));
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// Pauses of random lengths, so that posts and completions meet every step of falling asleep.
pub struct Jitter(fastrand::Rng);

impl Jitter {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn pause(&mut self) {
        match self.0.u8(..64) {
            0 => thread::sleep(Duration::from_micros(self.0.u64(..300))),
            1 => thread::yield_now(),
            _ => (0..self.0.u32(..1024) >> self.0.u8(..8))
                .for_each(|turn| _ = core::hint::black_box(turn)),
        }
    }
}

/// The numbers below some limit, each of which must be seen exactly once.
pub struct Checklist(Vec<AtomicBool>);

impl Checklist {
    pub fn new(count: u64) -> Self {
        Self((0..count).map(|_| false.into()).collect())
    }

    pub fn tick(&self, number: u64) {
        assert!(!self.0[number as usize].swap(true, Relaxed), "{number} came twice");
    }

    pub fn assert_complete(&self) {
        assert_eq!(self.0.iter().position(|seen| !seen.load(Relaxed)), None, "one never came");
    }
}

pub fn word_in(buffer: &[u8]) -> u64 {
    u64::from_ne_bytes(*buffer.first_chunk().expect("it has 8 bytes"))
}
