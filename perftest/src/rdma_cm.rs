//! `-R`: connecting queue pairs through the connection manager.

use core::time::Duration;

use kernel_verbs::cm::{Channel, ConnectError, ConnectionParams, Listener};
use kernel_verbs::state::Init;
use kernel_verbs::time::{Instant, sleep_until};
use kernel_verbs::{Context, Error, Port, QueuePair, RC, stop_requested};

use crate::failure::{Result, fail};
use crate::timeouts::{SETUP_TIMEOUT, until_stopped};
use crate::{Role, SERVER_NAME, Settings};

const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub(crate) type NewQp = kernel_verbs::Result<QueuePair<RC, Init>>;
pub(crate) type Connected = (QueuePair<RC>, Channel);

pub(crate) struct RdmaCm {
    pub context: Context,
    pub port: Port,
    /// Only a server has one.
    listener: Option<Listener>,
    server_port: u16,
    awaits_server: bool,
}

impl RdmaCm {
    pub fn new(context: &Context, port: &Port, settings: &Settings) -> Result<Self> {
        let Settings { server_port, awaits_server, qps, role, .. } = *settings;
        // A stock client asks for all its connections at once.
        let listener =
            (role != Role::Client).then(|| context.listen(SERVER_NAME, server_port, qps));
        Ok(Self {
            context: context.clone(),
            port: *port,
            listener: listener.transpose()?,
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
            return self.connect(params, new_qp, self.awaits_server);
        };
        let request = until_stopped(|slice| listener.next_request(slice))?;
        explain(
            request.accept(new_qp()?, params).and_then(|handshake| handshake.finish(SETUP_TIMEOUT)),
        )
    }

    /// Makes a connection for the traffic. A client retries, because a stock server opens a new
    /// listener for these and may not be ready.
    pub fn further_connection(
        &self,
        params: &ConnectionParams<'_>,
        new_qp: impl Fn() -> NewQp,
    ) -> Result<Connected> {
        let Some(listener) = &self.listener else { return self.connect(params, new_qp, true) };
        let request = explain(listener.next_request(SETUP_TIMEOUT))?;
        explain(
            request.accept(new_qp()?, params).and_then(|handshake| handshake.finish(SETUP_TIMEOUT)),
        )
    }

    /// Connects two queue pairs of this guest.
    pub fn connect_pair(
        &self,
        params: &ConnectionParams<'_>,
        [client, server]: [NewQp; 2],
    ) -> Result<[Connected; 2]> {
        let Some(listener) = &self.listener else { fail!("both ends are here, but none listens") };
        let route = self.context.resolve(SERVER_NAME, self.server_port, SETUP_TIMEOUT)?;
        let connecting = route.connect(client?, params)?;
        let accepting = listener.next_request(SETUP_TIMEOUT)?.accept(server?, params)?;
        Ok([connecting.finish(SETUP_TIMEOUT)?, accepting.finish(SETUP_TIMEOUT)?])
    }

    fn connect(
        &self,
        params: &ConnectionParams<'_>,
        new_qp: impl Fn() -> NewQp,
        retries: bool,
    ) -> Result<Connected> {
        let deadline = Instant::now() + SETUP_TIMEOUT;
        loop {
            let route = explain(self.context.resolve(SERVER_NAME, self.server_port, deadline))?;
            match route.connect(new_qp()?, params).and_then(|handshake| handshake.finish(deadline))
            {
                Err(Error::Connect(ConnectError::NoListener)) if retries && !stop_requested() => {
                    sleep_until(RETRY_PAUSE)
                }
                outcome => return explain(outcome),
            }
        }
    }
}

/// Turns the errors of connecting into advice.
fn explain<T>(outcome: kernel_verbs::Result<T>) -> Result<T> {
    match outcome {
        Err(Error::TimedOut) => {
            fail!("the peer has not connected for {SETUP_TIMEOUT:?}: give both ends the same flags")
        }
        Err(Error::Connect(cause)) => fail!("cannot connect to the peer: {cause}"),
        outcome => Ok(outcome?),
    }
}
