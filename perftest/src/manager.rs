//! `-R`: connecting queue pairs through the connection manager.

use core::time::Duration;

use kernel_verbs::cm::{Channel, ConnectError, Listener, Terms};
use kernel_verbs::state::Init;
use kernel_verbs::time::{Instant, sleep_until};
use kernel_verbs::{Context, Error, Port, QueuePair, RC, stop_requested};

use crate::failure::{Result, fail};
use crate::line::{SETUP_TIMEOUT, until_stopped};
use crate::{Role, SERVER_NAME, Settings};

const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub(crate) type NewQp = kernel_verbs::Result<QueuePair<RC, Init>>;
pub(crate) type Connected = (QueuePair<RC>, Channel);

pub(crate) struct Manager {
    pub context: Context,
    pub port: Port,
    /// A client has none.
    listener: Option<Listener>,
    server_port: u16,
    awaits_server: bool,
}

impl Manager {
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

    /// A server waits for it without end.
    pub fn first_connection(
        &self,
        terms: &Terms<'_>,
        new_qp: impl Fn() -> NewQp,
    ) -> Result<Connected> {
        let Some(listener) = &self.listener else {
            return self.call(terms, new_qp, self.awaits_server);
        };
        let request = until_stopped(|slice| listener.next_request(slice))?;
        in_set_up(request.accept(new_qp()?, terms).and_then(|half| half.finish(SETUP_TIMEOUT)))
    }

    /// A stock server listens anew for these, and may be late.
    pub fn further_connection(
        &self,
        terms: &Terms<'_>,
        new_qp: impl Fn() -> NewQp,
    ) -> Result<Connected> {
        let Some(listener) = &self.listener else { return self.call(terms, new_qp, true) };
        let request = in_set_up(listener.next_request(SETUP_TIMEOUT))?;
        in_set_up(request.accept(new_qp()?, terms).and_then(|half| half.finish(SETUP_TIMEOUT)))
    }

    /// Connects two queue pairs of this guest.
    pub fn join(&self, terms: &Terms<'_>, [caller, callee]: [NewQp; 2]) -> Result<[Connected; 2]> {
        let Some(listener) = &self.listener else { fail!("both ends are here, but none listens") };
        let route = self.context.resolve(SERVER_NAME, self.server_port, SETUP_TIMEOUT)?;
        let calling = route.connect(caller?, terms)?;
        let answering = listener.next_request(SETUP_TIMEOUT)?.accept(callee?, terms)?;
        Ok([calling.finish(SETUP_TIMEOUT)?, answering.finish(SETUP_TIMEOUT)?])
    }

    fn call(
        &self,
        terms: &Terms<'_>,
        new_qp: impl Fn() -> NewQp,
        retries: bool,
    ) -> Result<Connected> {
        let deadline = Instant::now() + SETUP_TIMEOUT;
        loop {
            let route = in_set_up(self.context.resolve(SERVER_NAME, self.server_port, deadline))?;
            match route.connect(new_qp()?, terms).and_then(|half| half.finish(deadline)) {
                Err(Error::Connect(ConnectError::NoListener)) if retries && !stop_requested() => {
                    sleep_until(RETRY_PAUSE)
                }
                outcome => return in_set_up(outcome),
            }
        }
    }
}

fn in_set_up<T>(outcome: kernel_verbs::Result<T>) -> Result<T> {
    match outcome {
        Err(Error::TimedOut) => {
            fail!("the peer has not connected for {SETUP_TIMEOUT:?}: give both ends the same flags")
        }
        Err(Error::Connect(cause)) => fail!("cannot connect to the peer: {cause}"),
        outcome => Ok(outcome?),
    }
}
