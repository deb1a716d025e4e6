//! Runs seeded random verb sequences, valid and invalid, and prints all that can be seen of their
//! effect. Two devices agree if their transcripts do.

use alloc::format;
use alloc::vec::Vec;

use kernel_verbs::*;

use crate::Runtime;
use crate::quirks::Quirk;
use crate::rig::*;

const MEMORY_BYTES: usize = 32 << 10;
const STEPS: usize = 12;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn length(&mut self) -> usize {
        let limit = [1, 16, 300, 5000][self.below(4)];
        self.below(limit)
    }
}

/// The ways in which a request is made wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    Key,
    Range,
    Access,
    LocalDomain,
    ShortReceive,
}

struct Sequences<'a> {
    rig: &'a Rig,
    random: Random,
    local: Region,
    remote: Region,
    closed: Region,
    foreign: Region,
}

/// Runs the sequence of each of `seeds`.
pub fn run(runtime: Runtime, seeds: core::ops::Range<u64>) -> Result<()> {
    let rig = Rig::new(runtime)?;
    let region = |pd: &ProtectionDomain, access| pd.region(MEMORY_BYTES, access);
    let mut sequences = Sequences {
        rig: &rig,
        random: Random(0),
        local: region(&rig.pd, Access::empty())?,
        remote: region(&rig.pd, Access::REMOTE)?,
        closed: region(&rig.pd, Access::empty())?,
        foreign: region(&rig.context.alloc_pd()?, Access::empty())?,
    };
    seeds.into_iter().try_for_each(|seed| sequences.run(seed))
}

impl Sequences<'_> {
    fn print(&self, line: core::fmt::Arguments<'_>) {
        (self.rig.runtime.print)(line);
    }

    fn run(&mut self, seed: u64) -> Result<()> {
        self.random = Random(seed);
        let mtu = Mtu(1 + self.random.below(5) as u8);
        let (a, b) =
            self.rig.pair_of::<RC>([config(&self.rig.a), config(&self.rig.b)], |connection| {
                connection.mtu = mtu
            })?;
        self.local.write(0, &pattern(seed as u8, MEMORY_BYTES));
        self.remote.write(0, &pattern(!seed as u8, MEMORY_BYTES));
        self.print(format_args!("seed {seed}, MTU {mtu}"));
        for _ in 0..STEPS {
            if !self.step(&a, &b)? {
                break;
            }
        }
        self.print(format_args!(
            "returned {} and {} buffers",
            a.destroy()?.len(),
            b.destroy()?.len()
        ));
        Ok(())
    }

    /// Posts a short list, perhaps with one flawed request, and returns whether all went well.
    fn step(&mut self, a: &QueuePair<RC>, b: &QueuePair<RC>) -> Result<bool> {
        let (mut sends, mut receives, mut failure) = (0, 0, None);
        let count = 1 + self.random.below(3);
        for id in 0..count {
            let flaws =
                [Flaw::Key, Flaw::Range, Flaw::Access, Flaw::LocalDomain, Flaw::ShortReceive];
            // What follows a flawed request may or may not run before the QP stops, so it is the last.
            let flaw =
                (id + 1 == count).then(|| flaws.get(self.random.below(20)).copied()).flatten();
            let signalled = id + 1 == count || self.random.below(2) == 0;
            let (flaw, received) = self.post(a, b, id, flaw, signalled)?;
            (sends, receives, failure) =
                (sends + usize::from(signalled), receives + usize::from(received), flaw);
        }
        for (cq, count) in [(&self.rig.a, sends), (&self.rig.b, receives)] {
            for _ in 0..count {
                self.report(&*cq.wait(TIMEOUT)?, failure);
            }
        }
        // What a failed receive holds is undefined.
        if failure != Some(Flaw::ShortReceive) {
            let digest = |region| {
                contents(region).as_chunks().0.iter().fold(0, |sum: u64, word| {
                    (sum ^ u64::from_le_bytes(*word)).wrapping_mul(0x100_0000_01b3).rotate_left(7)
                })
            };
            self.print(format_args!(
                "memory {:x?}",
                [&self.local, &self.remote, &self.closed].map(digest)
            ));
        }
        if failure.is_some() {
            self.rig.expect_state(a, QpState::ERROR);
            a.post(Request::send(()).id(99).signalled(false))?;
            self.report(&*self.rig.a.wait(TIMEOUT)?, None);
        }
        Ok(failure.is_none())
    }

    /// Returns the flaw that the request really has, and whether side B gets a completion.
    fn post(
        &mut self,
        a: &QueuePair<RC>,
        b: &QueuePair<RC>,
        id: usize,
        flaw: Option<Flaw>,
        signalled: bool,
    ) -> Result<(Option<Flaw>, bool)> {
        let kind = self.random.below(8);
        let lengths = if kind >= 6 { [8, 0] } else { [self.random.length(), self.random.length()] };
        let (length, is_send) = (lengths[0] + lengths[1], kind < 2);
        // A device may or may not take the receive of a WRITE with immediate before it checks the key.
        let flaw = flaw.filter(|&flaw| {
            let suits = kind != 3 && is_send == (flaw == Flaw::ShortReceive);
            lengths[0] > 0 && (flaw == Flaw::LocalDomain || suits)
        });
        // Each request of a list has its own part of the memory, so their order cannot show.
        let [here, there] = [(); 2].map(|()| {
            id * (10 << 10)
                + self.random.below(25) * 8
                + if kind < 6 { self.random.below(8) } else { 0 }
        });
        let memory = if flaw == Some(Flaw::LocalDomain) { &self.foreign } else { &self.local };
        let list = [
            memory.slice(here..here + lengths[0]),
            memory.slice(here + 5010..here + 5010 + lengths[1]),
        ];
        let remote = match flaw {
            Some(Flaw::Key) => {
                Remote { rkey: self.remote.remote(0).rkey ^ 0x80, ..self.remote.remote(there) }
            }
            Some(Flaw::Range) => self.remote.remote(MEMORY_BYTES - (length - 1) / 8 * 8),
            Some(Flaw::Access) => self.closed.remote(there),
            _ => self.remote.remote(there),
        };
        let (value, id) = (self.random.below(1 << 30) as u32, id as u64);
        self.print(format_args!("request {id}: kind {kind}, {lengths:?} bytes, {flaw:?}"));

        let received = (is_send || kind == 3) && flaw.is_none_or(|flaw| flaw == Flaw::ShortReceive);
        if received {
            let room = if flaw.is_some() { length - 1 } else { length + self.random.below(3) };
            let cut = there + self.random.below(room + 1);
            b.post_receive(
                id,
                [self.remote.slice(there..cut), self.remote.slice(cut..there + room)],
            )?;
        }
        let inline: Vec<u8> = pattern(value as u8, length.min(256));
        macro_rules! post {
            ($request:expr) => {
                a.post($request.id(id).signalled(signalled))
            };
        }
        match kind {
            0 => post!(Request::send(list)),
            1 => post!(Request::send(list).immediate(value)),
            2 => post!(Request::write(list, remote)),
            3 => post!(Request::write(list, remote).immediate(value)),
            4 if flaw.is_none() => post!(Request::write(Inline(&inline), remote)),
            4 | 5 => post!(Request::read(list, remote)),
            6 => post!(Request::fetch_add(list[0], remote, value.into())),
            _ => post!(Request::compare_swap(
                list[0],
                remote,
                self.remote.load_u64(there) ^ u64::from(value % 2),
                value.into()
            )),
        }?;
        Ok((flaw, received))
    }

    fn report(&self, wc: &WorkCompletion, flaw: Option<Flaw>) {
        let short =
            flaw == Some(Flaw::ShortReceive) && self.rig.has(Quirk::ShortReceiveIsAnOperationError);
        let status = match wc.status {
            WcStatus::REMOTE_OPERATION_ERROR if short => WcStatus::REMOTE_INVALID_REQUEST,
            WcStatus::LOCAL_QP_OPERATION_ERROR if short => WcStatus::LOCAL_LENGTH_ERROR,
            status if flaw == Some(Flaw::LocalDomain) && status == self.rig.bad_local_key() => {
                WcStatus::LOCAL_PROTECTION_ERROR
            }
            status => status,
        };
        let details = match wc.opcode {
            _ if status != WcStatus::SUCCESS => "".into(),
            WcOpcode::SEND | WcOpcode::WRITE => format!("{:?}", wc.opcode),
            opcode => format!(
                "{opcode:?}, {} bytes, {:?}, {}",
                wc.byte_len,
                wc.flags & WcFlags::WITH_IMMEDIATE,
                wc.immediate
            ),
        };
        self.print(format_args!("completion {}: {status:?} {details}", wc.id));
    }
}
