//! `--trace`: the proxy writes each guest's lines into a socket, and a thread here prints them.

use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use crate::stderr::report;

/// The variable that makes a Linux unikernel print its system calls.
pub const VARIABLE: &str = "UNIVERBS_TRACE";

/// How long the proxy may take to detach a guest that has ended.
const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(2);

/// Drop it after the guest's attachment: it then waits for the last lines.
pub struct Trace {
    socket: UnixStream,
    /// Disconnects when all is printed.
    printing: Receiver<()>,
}

impl Trace {
    /// Also returns the socket for the proxy.
    pub fn start() -> io::Result<(Self, OwnedFd)> {
        let (socket, proxy) = UnixStream::pair()?;
        let lines = BufReader::new(socket.try_clone()?).lines().map_while(Result::ok);
        let (is_printing, printing) = mpsc::channel();
        thread::Builder::new().name("trace".into()).spawn(move || {
            lines.for_each(|line| report!("trace: {line}"));
            drop(is_printing);
        })?;
        Ok((Self { socket, printing }, proxy.into()))
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = self.printing.recv_timeout(LAST_LINES_TIMEOUT);
        let _ = self.socket.shutdown(Shutdown::Read);
        let _ = self.printing.recv();
    }
}
