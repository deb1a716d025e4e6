//! Verbs under conditions that the end-to-end tests set up or watch. The first argument says which.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec::Vec;
use core::time::Duration;

use hermit_app::memory::physical_address;
use hermit_app::println;
use kernel_verbs::time::{Deadline, Instant};
use kernel_verbs::*;

hermit_app::entry!(main);

/// Only a lost wake-up waits this long.
const TIMEOUT: Duration = Duration::from_secs(20);

/// A QP that is its own peer.
struct Loop {
    context: Context,
    pd: ProtectionDomain,
    cq: CompletionQueue,
    qp: QueuePair<RC>,
}

fn main() -> Result<()> {
    let mut arguments = hermit_app::args();
    let (request, count) =
        (arguments.next(), arguments.next().and_then(|count| count.parse().ok()).unwrap_or(0));
    let context = Context::open()?;
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(64)?);
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::REMOTE)?;
    let mut connection = Connection::new(&port, port.own_address(), qp.number());
    connection.timeout = 18;
    let this = Loop { qp: qp.connect(&connection)?, context, pd, cq };
    match request.expect("what shall I do?") {
        "high-memory" => this.use_high_memory(),
        "wake-ups" => this.race_with_sleep(count),
        "atomics" => this.race_with_atomics(count),
        "addresses" => make_addresses(port),
        "idle" => this.idle(),
        "register" => this.pd.region(count as usize, Access::empty()).map(drop),
        "queue-pairs" => this.make_queue_pairs(count),
        "bind-twice" => this.bind_twice_and_vanish(&port),
        "outlive" => this.outlive_the_proxy(&port),
        "one-of-each" => this.make_one_of_each(&port),
        "scattered" => this.pd.buffer_in(hermit_app::memory::scattered(count as usize)).map(drop),
        "churn" => loop {
            this.make_one_of_each(&port)?;
            this.qp.post(Request::write(
                this.pd.buffer(1 << 18)?,
                this.pd.region(1 << 18, Access::REMOTE)?.remote(0),
            ))?;
            this.cq.wait(TIMEOUT)?;
        },
        other => panic!("unknown request {other}"),
    }
}

/// Stands in for ports and headers that no device of the tests has.
fn make_addresses(mut port: Port) -> Result<()> {
    assert_eq!(port.own_address().is_global, 0);
    port.grh_required = true;
    assert_eq!(port.own_address().is_global, 1);

    let mapped = |last| Gid::from(core::net::Ipv4Addr::new(192, 0, 2, last).to_ipv6_mapped());
    (port.attr.link_layer, port.gid) = (LinkLayer::ETHERNET, mapped(1));
    let wc = WorkCompletion { flags: WcFlags::GRH, ..WorkCompletion::default() };
    let sender = |grh: &[u8]| port.address_of_sender(&wc, grh).map(|address| address.dgid);

    // RoCE v1 carries a true GRH between IPv4 GIDs too.
    let mut grh = [&[0x60, 0, 0, 0, 0, 0, 0x1b, 1][..], &mapped(7).0, &mapped(1).0].concat();
    assert_eq!(sender(&grh)?, mapped(7));
    // RoCE v2 from 192.0.2.9, behind what an earlier message left in the buffer.
    grh[20..].copy_from_slice(&[
        0x45, 0, 0, 0x3c, 0, 1, 0x40, 0, 0x40, 0x11, 0xb6, 0xa5, 192, 0, 2, 9, 192, 0, 2, 1,
    ]);
    assert_eq!(sender(&grh)?, mapped(9));
    // With a wrong checksum, those bytes are part of a GRH's addresses.
    grh[31] ^= 1;
    assert_eq!(sender(&grh)?.0, grh[8..24]);
    grh[0] = 0;
    assert_eq!(sender(&grh)?, mapped(9));
    Ok(())
}

impl Loop {
    /// Needs a guest of over 3 GiB. One region crosses the PCI hole, and the other lies above it.
    fn use_high_memory(&self) -> Result<()> {
        const SIZE: usize = 1 << 20;
        let all = alloc::boxed::Box::leak(alloc::boxed::Box::<[u8]>::new_uninit_slice(
            (3 << 30) + 4 * SIZE,
        ));
        let physical = |offset: usize| {
            physical_address(all.as_ptr().addr() + offset).expect("it is on the heap")
        };
        let hole = (3 << 30) - physical(0) as usize;
        assert!(physical(hole - 1) < 3 << 30 && physical(hole) == 4 << 30);
        let (across, above) = all[hole - SIZE / 2..][..2 * SIZE]
            .write_copy_of_slice(&[7; 1].repeat(2 * SIZE))
            .split_at_mut(SIZE);
        let (across, above) =
            (self.pd.region_in(across, Access::REMOTE)?, self.pd.region_in(above, Access::REMOTE)?);

        let (mut message, mut found): (Vec<u8>, _) =
            ((0..SIZE).map(|index| (index % 251) as u8).collect(), alloc::vec![0; SIZE]);
        for (source, target) in [(&across, &above), (&above, &across)] {
            for writes in [true, false] {
                message.rotate_left(1);
                source.write(0, &message);
                match writes {
                    true => self.qp.post(Request::write(source.slice(..), target.remote(0))),
                    false => self.qp.post(Request::read(target.slice(..), source.remote(0))),
                }?;
                self.cq.wait(TIMEOUT)?.check()?;
                target.read(0, &mut found);
                assert!(found == message);
            }
        }
        Ok(())
    }

    /// Posts and waits at every distance from the moment at which the other side falls asleep.
    fn race_with_sleep(&self, rounds: u64) -> Result<()> {
        let (region, before, mut dice) = (self.pd.region(8, Access::REMOTE)?, counters(), 1_u64);
        let mut dawdle = || {
            dice = dice.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (0..(dice >> 54) >> (dice >> 32 & 7)).for_each(|turn| _ = core::hint::black_box(turn));
        };
        for round in 1..=rounds {
            dawdle();
            self.qp.post(Request::write(Inline(&round.to_ne_bytes()), region.remote(0)))?;
            dawdle();
            let began = Instant::now();
            if round % 2 == 0 {
                self.context.wait_until(Wake::MEMORY, TIMEOUT, || {
                    (region.load_u64(0) == round).then_some(())
                })?;
            }
            self.cq.arm(Notify::Any);
            self.cq.wait_event(TIMEOUT)?;
            self.cq.poll()?.expect("the event has a cause").check()?;
            assert!(began.elapsed() < TIMEOUT / 2, "round {round} was ended by its deadline");
        }
        println!("{}", counters().doorbells - before.doorbells);
        Ok(())
    }

    /// The guest and the proxy add to one word at the same time.
    fn race_with_atomics(&self, rounds: u64) -> Result<()> {
        let (region, mut own) = (self.pd.region(16, Access::REMOTE)?, 0);
        for _ in 0..rounds {
            self.qp.post_all((0..16).map(|index| {
                Request::fetch_add(region.slice(8..), region.remote(0), 1).signalled(index == 15)
            }))?;
            let add_and_poll = || {
                own += 1;
                region.fetch_add(0, 1);
                self.cq.poll().transpose()
            };
            self.context.wait_until(Wake::COMPLETION, TIMEOUT, add_and_poll)??.check()?;
        }
        assert_eq!(region.load_u64(0), own + 16 * rounds, "increments were lost");
        Ok(())
    }

    fn idle(&self) -> Result<()> {
        self.qp.post_receive(0, ())?;
        println!("ready");
        self.cq.arm(Notify::Any);
        self.cq.wait_event(Deadline::NEVER)
    }

    fn make_queue_pairs(&self, count: u64) -> Result<()> {
        println!("{}", self.context.device().max_qp);
        let made = (0..count).map(|_| self.pd.create_qp::<RC>(&QpConfig::new(&self.cq)));
        made.collect::<Result<Vec<_>>>().map(drop)
    }

    /// The second bind fails, and nothing is destroyed.
    fn bind_twice_and_vanish(self, port: &Port) -> Result<()> {
        let other =
            self.pd.create_qp::<RC>(&QpConfig::new(&self.cq))?.init(port, Access::REMOTE)?;
        let connection = Connection::new(port, port.own_address(), other.number());
        let other = other.connect(&connection)?;
        let (window, region) = (self.pd.alloc_window()?, self.pd.region(8, Access::MW_BIND)?);
        for (qp, succeeds) in [(&self.qp, true), (&other, false)] {
            qp.post(Request::bind(&window, &region, 0..8, Access::REMOTE_READ))?;
            assert_eq!(self.cq.wait(TIMEOUT)?.check().is_ok(), succeeds);
        }
        core::mem::forget((self, other, window, region));
        Ok(())
    }

    /// A connection reports the loss, and memory that a lost call has named is not used again.
    fn outlive_the_proxy(&self, port: &Port) -> Result<()> {
        let (params, listener) =
            (cm::ConnectionParams::default(), self.context.listen("127.0.0.1", 7, 1)?);
        let qp = || self.pd.create_qp::<RC>(&QpConfig::new(&self.cq))?.init(port, Access::empty());
        let calling = self.context.resolve("127.0.0.1", 7, TIMEOUT)?.connect(qp()?, &params)?;
        let _answering = listener.next_request(TIMEOUT)?.accept(qp()?, &params)?;
        let (_qp, channel) = calling.finish(TIMEOUT)?;
        channel.check()?;
        println!("ready");
        let ending = core::iter::repeat_with(|| channel.check()).find(Result::is_err);

        let first_free = || {
            let block = core::hint::black_box(alloc::vec![0_u8; 1 << 20]);
            block.as_ptr().addr()
        };
        let before = first_free();
        assert!(matches!(self.pd.region(1 << 20, Access::REMOTE), Err(Error::Lost(_))));
        assert_ne!(first_free(), before);
        ending.expect("the search has no other end")
    }

    fn make_one_of_each(&self, port: &Port) -> Result<()> {
        let context = Context::open()?;
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(4)?);
        let _held = (
            pd.buffer(1)?,
            pd.alloc_window()?,
            pd.create_srq(1, 1)?,
            pd.create_ah(&port.own_address())?,
        );
        let group = core::net::Ipv6Addr::new(0xff1e, 0, 0, 0, 0, 0, 0, 1).into();
        pd.create_qp::<UD>(&QpConfig::new(&cq))?.attach_multicast(group, 0xc001)
    }
}
