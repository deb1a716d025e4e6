//! `-R` and `-z`: connecting queue pairs through the connection manager.

use core::net::SocketAddr;
use core::time::Duration;

use kernel_verbs::cm::{
    Addressable, Channel, ConnectError, ConnectRequest, ConnectionParams, Listener, Options, Route,
    UDP_QKEY,
};
use kernel_verbs::raw::cm::get_addr_info;
use kernel_verbs::state::Init;
use kernel_verbs::time::{Instant, sleep_until};
use kernel_verbs::{
    Access, AddressAttr, Context, Error, GRH_BYTES, Port, QueuePair, RC, Request, UD,
};

use crate::endpoint::EndpointBuilder;
use crate::failure::{Failure, Result, check_stop, fail};
use crate::timeouts::{SETUP_TIMEOUT, until_stopped};
use crate::{Role, SERVER_NAME, SOURCE_NAME, Settings, Transport};

/// How long a wait for the peer lasts before it looks whether the peer is still there.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// The payload of the datagram in which a stock client gives its QP's number.
const GREETING_BYTES: usize = 4;

pub(crate) type NewQp = kernel_verbs::Result<QueuePair<RC, Init>>;
pub(crate) type Connected = (QueuePair<RC>, Channel);
/// Fails once the peer has left.
pub(crate) type CheckPeer<'a> = &'a dyn Fn() -> Result<()>;

pub(crate) struct RdmaCm {
    pub context: Context,
    pub port: Port,
    /// Only a server has these.
    listener: Option<Listener>,
    datagram_listener: Option<Listener<UD>>,
    /// For the control channel, and for the traffic. Only the traffic has a type of service.
    control_options: Options,
    traffic_options: Options,
    server_port: u16,
    awaits_server: bool,
}

impl RdmaCm {
    pub fn new(context: &Context, port: &Port, settings: &Settings) -> Result<Self> {
        let Settings { server_port, awaits_server, qps, role, .. } = *settings;
        let mut control_options = Options::default();
        // A stock client asks for all its connections at once.
        let listener =
            (role != Role::Client).then(|| context.listen(SERVER_NAME, server_port, qps));
        let datagram_listener =
            (role != Role::Client && settings.rdma_cm && settings.transport == Transport::Ud)
                .then(|| context.listen_with(SERVER_NAME, server_port, qps, &control_options));
        if settings.has_source {
            let source = get_addr_info(context, SOURCE_NAME, true)?;
            control_options.source = Some(SocketAddr::new(source, 0));
        }
        let mut traffic_options = control_options;
        traffic_options.type_of_service = settings.has_tos.then_some(settings.tos);
        Ok(Self {
            context: context.clone(),
            port: *port,
            listener: listener.transpose()?,
            datagram_listener: datagram_listener.transpose()?,
            control_options,
            traffic_options,
            server_port,
            awaits_server,
        })
    }

    pub fn is_client(&self) -> bool {
        self.listener.is_none()
    }

    /// Makes the connection of the control channel. A server waits for its client without a limit.
    pub fn first_connection(
        &self,
        params: &ConnectionParams<'_>,
        new_qp: impl Fn() -> NewQp,
    ) -> Result<Connected> {
        let Some(listener) = &self.listener else {
            return self.ask(&self.control_options, self.awaits_server, &|| Ok(()), |route| {
                route.connect(new_qp()?, params)?.finish(SETUP_TIMEOUT)
            });
        };
        let request = until_stopped(|slice| listener.next_request(slice))?;
        request.accept(new_qp()?, params).and_then(|to| to.finish(SETUP_TIMEOUT)).map_err(explain)
    }

    /// Makes a connection for the traffic. A client retries, because a stock server opens a new
    /// listener for these and may not be ready.
    pub fn further_connection(
        &self,
        params: &ConnectionParams<'_>,
        check_peer: CheckPeer<'_>,
        new_qp: impl Fn() -> NewQp,
    ) -> Result<Connected> {
        let Some(listener) = &self.listener else {
            return self.ask(&self.traffic_options, true, check_peer, |route| {
                route.connect(new_qp()?, params)?.finish(SETUP_TIMEOUT)
            });
        };
        let handshake =
            next_request(listener, check_peer)?.accept(new_qp()?, params).map_err(explain)?;
        wait(check_peer, |slice| handshake.wait(slice))?;
        handshake.finish(SETUP_TIMEOUT).map_err(explain)
    }

    /// Connects two queue pairs of this guest.
    pub fn connect_pair(
        &self,
        params: &ConnectionParams<'_>,
        [client, server]: [NewQp; 2],
    ) -> Result<[Connected; 2]> {
        let Some(listener) = &self.listener else { fail!("both ends are here, but none listens") };
        let connecting = self.resolve::<RC>(&self.traffic_options)?.connect(client?, params)?;
        let accepting = listener.next_request(SETUP_TIMEOUT)?.accept(server?, params)?;
        Ok([connecting.finish(SETUP_TIMEOUT)?, accepting.finish(SETUP_TIMEOUT)?])
    }

    /// Gives each of `ends` one more UD queue pair. The client looks up the server's. If the server
    /// is to send too, a stock one needs a `greeting` from the client, and a stock client sends it.
    pub fn add_datagram_qps(
        &self,
        settings: &Settings,
        ends: &mut [EndpointBuilder],
        greeting: bool,
        check_peer: CheckPeer<'_>,
    ) -> Result<()> {
        let qp = ends[0].new_datagram_qp(settings)?;
        let address = match (&self.datagram_listener, &mut *ends) {
            (Some(listener), [_, server]) => {
                let lookup = self.resolve::<UD>(&self.traffic_options)?.look_up(&[])?;
                let servers_qp = server.new_datagram_qp(settings)?;
                listener.next_request(SETUP_TIMEOUT)?.reply(&servers_qp, &[])?;
                server.add_datagram_qp(settings, servers_qp, None);
                Some(lookup.finish(SETUP_TIMEOUT)?.address)
            }
            (Some(listener), ends) => self.answer(listener, &ends[0], &qp, greeting, check_peer)?,
            (None, ends) => Some(self.look_up(&ends[0], &qp, greeting, check_peer)?),
        };
        ends[0].add_datagram_qp(settings, qp, address);
        Ok(())
    }

    /// Tells the client of `qp`, and returns the way back if a greeting shows it.
    fn answer(
        &self,
        listener: &Listener<UD>,
        end: &EndpointBuilder,
        qp: &QueuePair<UD>,
        greeting: bool,
        check_peer: CheckPeer<'_>,
    ) -> Result<Option<AddressAttr>> {
        let request = next_request(listener, check_peer)?;
        if !greeting {
            return Ok(request.reply(qp, &[]).map(|()| None)?);
        }
        let room = end.pd().region(GRH_BYTES + GREETING_BYTES, Access::empty())?;
        qp.post_receive(0, room.slice(..))?;
        request.reply(qp, &[])?;
        let (received, mut grh) =
            (wait(check_peer, |slice| end.cq().wait(slice))?.check()?, [0; GRH_BYTES]);
        room.read(0, &mut grh);
        Ok(Some(self.port.address_of_sender(&received, &grh)?))
    }

    /// Returns the way to the server's next queue pair.
    fn look_up(
        &self,
        end: &EndpointBuilder,
        qp: &QueuePair<UD>,
        greeting: bool,
        check_peer: CheckPeer<'_>,
    ) -> Result<AddressAttr> {
        let server = self.ask(&self.traffic_options, true, check_peer, |route: Route<UD>| {
            route.look_up(&[])?.finish(SETUP_TIMEOUT)
        })?;
        if greeting {
            let payload = end.pd().region(GREETING_BYTES, Access::empty())?;
            let ah = end.pd().create_ah(&server.address)?;
            let request = Request::send(payload.slice(..)).immediate(qp.number());
            qp.post(request.to(&ah, server.qp_number, UDP_QKEY))?;
            end.cq().wait(SETUP_TIMEOUT)?.check()?;
        }
        Ok(server.address)
    }

    fn resolve<T: Addressable>(&self, options: &Options) -> kernel_verbs::Result<Route<T>> {
        self.context.resolve_with(SERVER_NAME, self.server_port, options, SETUP_TIMEOUT)
    }

    /// Makes a request of the server. With `retries`, one that is not ready gets time: it may not
    /// listen yet, or its last guest may still be listening and turn the request down as it ends.
    fn ask<T: Addressable, Answer>(
        &self,
        options: &Options,
        retries: bool,
        check_peer: CheckPeer<'_>,
        request: impl Fn(Route<T>) -> kernel_verbs::Result<Answer>,
    ) -> Result<Answer> {
        let deadline = Instant::now() + SETUP_TIMEOUT;
        loop {
            match self.resolve(options).and_then(&request) {
                Err(Error::Connect(ConnectError::NoListener | ConnectError::Rejected { .. }))
                    if retries && Instant::now() < deadline =>
                {
                    check_stop().and_then(|()| check_peer())?;
                    sleep_until(RETRY_PAUSE)
                }
                outcome => return outcome.map_err(explain),
            }
        }
    }
}

/// The peer's next request. Once the peer has left, a request is another client's, and is not taken.
fn next_request<T>(listener: &Listener<T>, check_peer: CheckPeer<'_>) -> Result<ConnectRequest<T>> {
    let request = wait(check_peer, |slice| listener.next_request(slice))?;
    check_peer().map(|()| request)
}

/// Repeats `step` while it times out, the peer is there, and the user has not pressed Ctrl-C.
fn wait<T>(
    check_peer: CheckPeer<'_>,
    step: impl Fn(Duration) -> kernel_verbs::Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + SETUP_TIMEOUT;
    loop {
        match step(RETRY_PAUSE) {
            Err(Error::TimedOut) if Instant::now() < deadline => {
                check_stop().and_then(|()| check_peer())?
            }
            outcome => return outcome.map_err(explain),
        }
    }
}

/// Turns the errors of connecting into advice.
fn explain(error: Error) -> Failure {
    match error {
        Error::TimedOut => Failure::new(format_args!(
            "the peer has not connected for {SETUP_TIMEOUT:?}: give both ends the same flags"
        )),
        Error::Connect(cause) => Failure::new(format_args!("cannot connect to the peer: {cause}")),
        error => error.into(),
    }
}
