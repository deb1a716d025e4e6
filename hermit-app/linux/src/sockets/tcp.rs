//! A TCP socket. It gets one of the host's when it is bound or connected, if the command line has
//! granted that address.

use alloc::sync::Arc;
use alloc::vec::Vec;

use hermit_app::kernel::Call;
use hermit_app::sync::Mutex;
use hermit_app_abi::files::{Operation, SocketAddress};
use zerocopy::IntoBytes;

use super::address;
use crate::errno::{Errno, Result, ensure};
use crate::files::{Handle, Object, Ready, Transfer};

#[derive(Clone)]
enum State {
    New,
    Bound(Arc<Handle>),
    Listening(Arc<Handle>),
    /// `connect` has yet to tell the program how it went.
    Connecting(Arc<Handle>),
    Connected(Arc<Handle>),
}

pub struct Tcp {
    family: u32,
    state: Mutex<State>,
}

impl Tcp {
    pub fn new(family: u32) -> Self {
        Self { family, state: Mutex::new(State::New) }
    }

    fn state(&self) -> State {
        self.state.lock().clone()
    }

    fn connection(&self) -> Result<Arc<Handle>> {
        match self.state() {
            State::Connecting(handle) | State::Connected(handle) => Ok(handle),
            _ => Err(Errno::ENOTCONN),
        }
    }

    /// Asks the host for a socket at, or to, the `sockaddr` in `address`.
    fn open(&self, operation: Operation, address: &[u8]) -> Result<Arc<Handle>> {
        let address = address::decode(address, self.family)?;
        Ok(Arc::new(Handle::new(Call::new(operation, 0, []).send(address.as_bytes())?)))
    }

    pub fn bind(&self, address: &[u8]) -> Result<()> {
        let mut state = self.state.lock();
        ensure(matches!(*state, State::New), Errno::EINVAL)?;
        *state = State::Bound(self.open(Operation::Bind, address)?);
        Ok(())
    }

    pub fn listen(&self) -> Result<()> {
        let mut state = self.state.lock();
        *state = State::Listening(match &*state {
            // This asks for a free port, which no flag grants. The host says so.
            State::New => {
                self.open(Operation::Bind, &address::encode(Default::default(), self.family))?
            }
            State::Bound(handle) | State::Listening(handle) => handle.clone(),
            _ => return Err(Errno::EINVAL),
        });
        Ok(())
    }

    pub fn is_listening(&self) -> bool {
        matches!(self.state(), State::Listening(_))
    }

    /// The next connection, and the `sockaddr` of its peer.
    pub fn accept(&self) -> Result<(Self, Vec<u8>)> {
        let State::Listening(listener) = self.state() else { return Err(Errno::EINVAL) };
        let mut peer = SocketAddress::default();
        let number =
            listener.used(listener.call(Operation::Accept, []).read(peer.as_mut_bytes()))?;
        let state = Mutex::new(State::Connected(Arc::new(Handle::new(number as u64))));
        Ok((Self { family: self.family, state }, address::encode(peer, self.family)))
    }

    /// Starts to connect, and says whether this call did. [`finish`](Self::finish) tells the end.
    pub fn connect(&self, address: &[u8]) -> Result<bool> {
        let mut state = self.state.lock();
        match *state {
            State::New => *state = State::Connecting(self.open(Operation::Connect, address)?),
            State::Connecting(_) => return Ok(false),
            // The host chooses the address from which it connects.
            State::Bound(_) => return Err(Errno::EOPNOTSUPP),
            State::Listening(_) | State::Connected(_) => return Err(Errno::EISCONN),
        }
        Ok(true)
    }

    /// How the attempt to connect has ended. After a failure the socket can try again.
    pub fn finish(&self) -> Result<()> {
        let mut state = self.state.lock();
        let State::Connecting(handle) = state.clone() else { return Ok(()) };
        ensure(handle.ready().intersects(Ready::OUT | Ready::ALWAYS), Errno::EAGAIN)?;
        let outcome = handle.used(handle.call(Operation::TakeError, []).run());
        *state = if outcome.is_ok() { State::Connected(handle) } else { State::New };
        outcome.map(drop)
    }

    /// Fails with the pending error, and clears it.
    pub fn take_error(&self) -> Result<()> {
        match self.state() {
            State::Connecting(_) => match self.finish() {
                Err(Errno::EAGAIN) => Ok(()),
                outcome => outcome,
            },
            State::Connected(it) => it.used(it.call(Operation::TakeError, []).run()).map(drop),
            _ => Ok(()),
        }
    }

    pub fn shut_down(&self, how: u32) -> Result<()> {
        let handle = self.connection()?;
        handle.used(handle.call(Operation::ShutDown, [how.into()]).run()).map(drop)
    }

    pub fn address(&self, of_peer: bool) -> Result<Vec<u8>> {
        let mut address = SocketAddress::default();
        match self.state() {
            State::New => ensure(!of_peer, Errno::ENOTCONN)?,
            State::Bound(it)
            | State::Listening(it)
            | State::Connecting(it)
            | State::Connected(it) => {
                it.call(Operation::Address, [of_peer.into()]).read(address.as_mut_bytes())?;
            }
        }
        Ok(address::encode(address, self.family))
    }
}

impl Object for Tcp {
    fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        self.connection()?.read(buffer, how)
    }

    fn write(&self, bytes: &[u8], how: Transfer) -> Result {
        self.connection().map_err(|_| Errno::EPIPE)?.write(bytes, how)
    }

    fn ready(&self) -> Ready {
        match self.state() {
            State::New | State::Bound(_) => Ready::OUT | Ready::HANG_UP,
            State::Listening(it) | State::Connecting(it) | State::Connected(it) => it.ready(),
        }
    }

    fn edges(&self, _: Ready) -> u64 {
        match self.state() {
            State::New | State::Bound(_) => 0,
            State::Listening(it) | State::Connecting(it) | State::Connected(it) => it.edges(),
        }
    }

    fn readable_bytes(&self) -> Result {
        self.connection().map_or(Ok(0), |handle| handle.readable_bytes())
    }
}
