//! Drives the connection manager for the end-to-end tests.
//!
//! - `udaddy|ucmatose server|client HOST PORT` stands in for one end of that stock program.
//! - `mckey send|receive GROUP SOURCE` does the same for `mckey`.
//! - `raw CALL...` makes calls on identifiers, and prints the outcome of each.
//! - `random ADDRESS GROUP ROUNDS` makes calls in seeded random orders, and prints the kinds of event.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use hermit_app::println;
use kernel_verbs::cm::{ConnectionParams, Options, UDP_QKEY};
use kernel_verbs::raw::cm::{CmEventKind, CmOption, ConnParam, EventChannel, Id, PortSpace};
use kernel_verbs::time::Deadline;
use kernel_verbs::*;

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(60);
/// The stock programs send this many messages of this length.
const MESSAGES: usize = 10;
const MESSAGE_BYTES: usize = 100;

fn main() -> Result<()> {
    let context = Context::open()?;
    match hermit_app::args().collect::<Vec<_>>()[..] {
        ["raw", ref calls @ ..] => raw_calls(&context, calls),
        ["random", address, group, rounds] => {
            let [ip, group] = [address, group].map(|ip| ip.parse().expect("an address"));
            let mut kinds = BTreeSet::new();
            for seed in 0..rounds.parse().expect("a count") {
                kinds.extend(random_calls(&context, ip, group, seed)?);
            }
            println!("{kinds:?}");
            Ok(())
        }
        ["mckey", role, group, source] => mckey(&context, role == "send", group, source),
        [program, role, host, port] => {
            let (pd, cq) = (context.alloc_pd()?, context.create_cq(64)?);
            let (port, serves) = (port.parse().expect("a port"), role == "server");
            let end = End { context, pd, cq, host, port, serves };
            if program == "udaddy" { end.udaddy() } else { end.ucmatose() }
        }
        _ => panic!("see the head of cm-probe.rs for the arguments"),
    }
}

struct End {
    context: Context,
    pd: ProtectionDomain,
    cq: CompletionQueue,
    host: &'static str,
    port: u16,
    serves: bool,
}

impl End {
    /// The client sends first, with its QP's number as the immediate, and the server answers.
    fn udaddy(&self) -> Result<()> {
        let Self { context, pd, host, port, .. } = self;
        let (device_port, options) = (context.port(1)?, Options::default());
        let qp = pd.create_qp::<UD>(&QpConfig::new(&self.cq))?.activate(&device_port, UDP_QKEY)?;
        for buffer in pd.buffers(MESSAGES, GRH_BYTES + MESSAGE_BYTES)? {
            qp.post_receive(0, buffer)?;
        }
        let send = |address: &AddressAttr, qp_number| {
            let ah = pd.create_ah(address)?;
            pd.buffers(MESSAGES, MESSAGE_BYTES)?.into_iter().try_for_each(|buffer| {
                let request = Request::send(buffer).immediate(qp.number());
                Ok::<_, Error>(qp.post(request.to(&ah, qp_number, UDP_QKEY))?)
            })
        };
        if self.serves {
            let listener = context.listen_with::<UD>(host, *port, 1, &options)?;
            println!("listening");
            listener.next_request(TIMEOUT)?.reply(&qp, &[])?;
            let mut last = self.complete(MESSAGES)?;
            let received = last.take_buffer().expect("a receive has its buffer");
            send(&device_port.address_of_sender(&last, &received)?, last.immediate)?;
            self.complete(MESSAGES)?;
        } else {
            let route = context.resolve_with::<UD>(host, *port, &options, TIMEOUT)?;
            let server = route.look_up(&[])?.finish(TIMEOUT)?;
            send(&server.address, server.qp_number)?;
            self.complete(2 * MESSAGES)?;
        }
        println!("done");
        Ok(())
    }

    /// The server sends first, the client answers, and the server disconnects.
    fn ucmatose(&self) -> Result<()> {
        let Self { context, pd, host, port, .. } = self;
        let qp = pd.create_qp::<RC>(&QpConfig::new(&self.cq))?;
        let qp = qp.init(&context.port(1)?, Access::empty())?;
        for buffer in pd.buffers(MESSAGES, MESSAGE_BYTES)? {
            qp.post_receive(0, buffer)?;
        }
        let handshake = if self.serves {
            let listener = context.listen(host, *port, 1)?;
            println!("listening");
            listener.next_request(TIMEOUT)?.accept(qp, &ConnectionParams::default())?
        } else {
            context.resolve(host, *port, TIMEOUT)?.connect(qp, &ConnectionParams::default())?
        };
        let (qp, channel) = handshake.finish(TIMEOUT)?;
        if !self.serves {
            self.complete(MESSAGES)?;
        }
        for buffer in pd.buffers(MESSAGES, MESSAGE_BYTES)? {
            qp.post(Request::send(buffer))?;
        }
        if self.serves {
            self.complete(2 * MESSAGES)?;
            channel.disconnect()?;
        } else {
            channel.wait_for_end(TIMEOUT)?;
        }
        println!("done");
        Ok(())
    }

    /// Waits for `count` completions, and returns the last.
    fn complete(&self, count: usize) -> Result<Completion> {
        let next = || self.cq.wait(TIMEOUT)?.check();
        (1..count).try_for_each(|_| next().map(drop))?;
        next()
    }
}

/// Joins `group`, and then either sends to it or waits for what is sent to it.
fn mckey(context: &Context, sends: bool, group: &str, source: &str) -> Result<()> {
    let (pd, cq, mut options) = (context.alloc_pd()?, context.create_cq(64)?, Options::default());
    options.source = Some(SocketAddr::new(source.parse().expect("an address"), 0));
    let group = context.join_multicast(group, &options, TIMEOUT)?;
    let qp = pd.create_qp::<UD>(&QpConfig::new(&cq))?.activate(&context.port(1)?, UDP_QKEY)?;
    let (to, ah) = (group.destination(), pd.create_ah(&group.destination().address)?);
    if sends {
        for buffer in pd.buffers(MESSAGES, MESSAGE_BYTES)? {
            qp.post(Request::send(buffer).immediate(qp.number()).to(&ah, to.qp_number, to.qkey))?;
        }
    } else {
        for buffer in pd.buffers(MESSAGES, GRH_BYTES + MESSAGE_BYTES)? {
            qp.post_receive(0, buffer)?;
        }
        group.attach(&qp)?;
    }
    println!("joined {}", to.address.dgid);
    (0..MESSAGES).try_for_each(|_| cq.wait(TIMEOUT)?.check().map(drop))?;
    println!("done");
    Ok(())
}

/// Each call acts on the newest identifier, which `tcp` or `udp` creates.
fn raw_calls(context: &Context, calls: &[&str]) -> Result<()> {
    let mut ids = Vec::new();
    for call in calls {
        let (name, argument) = call.split_once('=').unwrap_or((call, ""));
        let address = || argument.parse::<SocketAddr>().expect("an address and a port");
        let ip = || argument.parse().expect("an address");
        let create = |space| Id::create(context, None, space);
        let outcome = match (name, ids.last()) {
            ("tcp", _) => create(PortSpace::TCP).map(|id| ids.push(id)),
            ("udp", _) => create(PortSpace::UDP).map(|id| ids.push(id)),
            ("drop", _) => {
                ids.clear();
                Ok(())
            }
            ("bind", Some(id)) => id.bind_addr(address()),
            ("listen", Some(id)) => id.listen(1),
            ("resolve", Some(id)) => id.resolve_addr(None, address(), TIMEOUT),
            ("join", Some(id)) => id.join_multicast(ip(), false),
            ("leave", Some(id)) => id.leave_multicast(ip()),
            // Binds new identifiers until that fails.
            ("hoard", _) => (0..).try_for_each(|_| {
                let id = create(PortSpace::TCP)?;
                id.bind_addr(address()).map(|()| ids.push(id))
            }),
            ("hold", _) => {
                println!("holding {}", ids.len());
                context.block_on(Deadline::NEVER, StopRequest.ready())?
            }
            _ => panic!("{call} is no call, or has no identifier"),
        };
        match outcome.map_err(|error| error.errno().ok_or(error)) {
            Ok(()) => println!("ok"),
            Err(errno) => println!("{:?}", errno?),
        }
    }
    Ok(())
}

/// Starts a listener and a client, and makes any call on any identifier. After an event it mostly
/// makes the call that is due, so that the random ones meet every state.
fn random_calls(
    context: &Context,
    ip: IpAddr,
    group: IpAddr,
    seed: u64,
) -> Result<Vec<CmEventKind>> {
    let (mut rng, channel) = (fastrand::Rng::with_seed(seed), EventChannel::create(context)?);
    let (space, transport) = match seed % 2 {
        0 => (PortSpace::TCP, QpType::RC),
        _ => (PortSpace::UDP, QpType::UD),
    };
    let (pd, cq) = (context.alloc_pd()?, raw::CompletionQueue::create(context, 4)?);
    let capacity = QpCapacity { max_send_wr: 1, max_recv_wr: 1, ..QpCapacity::default() };
    let new_qp = || raw::QueuePair::create(&pd, &raw::QpInit::new(transport, &cq, capacity));
    // Linux takes two connections from one QP number for a stale one.
    let qps = [new_qp()?, new_qp()?];
    let create = || Id::create(context, Some(&channel), space);
    let (mut ids, mut kinds) = (alloc::vec![create()?, create()?], Vec::new());
    ids[0].bind_addr((ip, 0).into())?;
    ids[0].listen(2)?;
    let address = ids[0].addresses()?.local.expect("it is bound");
    ids[1].resolve_addr(None, address, TIMEOUT)?;

    for _ in 0..40 {
        let (mut index, mut call) = (rng.usize(..ids.len()), rng.u8(..16));
        match channel.get_event(Duration::from_millis(1)) {
            Ok(event) => {
                kinds.push(event.kind);
                let subject = event.request.as_ref().map_or(event.id, Id::handle);
                ids.extend(event.request);
                index =
                    ids.iter().position(|id| id.handle() == subject).expect("it is one of ours");
                call = match event.kind {
                    _ if rng.u8(..5) == 0 => call,
                    CmEventKind::ADDRESS_RESOLVED => 0,
                    CmEventKind::ROUTE_RESOLVED => 1,
                    CmEventKind::CONNECT_REQUEST => 2,
                    CmEventKind::CONNECT_RESPONSE => 3,
                    _ => call,
                };
            }
            Err(Error::TimedOut) => {}
            Err(error) => return Err(error),
        }
        let id = &ids[index];
        let outcome = match call {
            0 => id.resolve_route(TIMEOUT),
            1 => id.connect(Some(&qps[0]), ConnParam::default(), b"connect"),
            2 => id.accept(&qps[1], ConnParam::default(), b"accept"),
            3 => id.establish(),
            4 => id.reject(b"reject"),
            5 => id.disconnect(),
            6 => id.bind_addr((ip, 0).into()),
            7 => id.listen(1),
            8 | 9 => id.resolve_addr(None, address, TIMEOUT),
            10 => id.init_qp_attr(QpState(rng.u8(1..4))).and(id.addresses()).map(drop),
            11 => id.set_option(CmOption(rng.u32(..4)), rng.u32(..2)),
            12 => id.join_multicast(group, rng.bool()),
            13 => id.leave_multicast(group),
            14 => create().map(|id| ids.push(id)),
            _ => create().map(|id| ids[index] = id),
        };
        // A refusal is fine, and the loss of the device is not.
        outcome.or_else(|error| error.errno().map(drop).ok_or(error))?;
    }
    Ok(kinds)
}
