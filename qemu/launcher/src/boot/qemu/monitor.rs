//! Watches the VM's state over QMP. A VM that KVM cannot run does not exit: it stays paused.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};
use serde_json::Value;

const QUERY_STATUS: &[u8] = br#"{"execute": "query-status"}"#;

pub struct Monitor {
    socket: BufReader<UnixStream>,
    line: Vec<u8>,
    /// gdb may stop the VM.
    is_debugged: bool,
    pub is_stopped: bool,
}

impl Monitor {
    pub fn new(socket: UnixStream, is_debugged: bool) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: BufReader::new(socket),
            line: Vec::new(),
            is_debugged,
            is_stopped: false,
        })
    }

    /// Handles what QEMU has sent, and fails if the VM has stopped. The end of the socket is no
    /// failure here: the console ends with it.
    pub fn check(&mut self) -> Result<()> {
        while self.socket.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            let message = serde_json::from_slice(&std::mem::take(&mut self.line))?;
            self.handle(&message)?;
        }
        Ok(())
    }

    /// Sends every processor an NMI.
    pub fn inject_nmi(&self) {
        let _ = self.socket.get_ref().write_all(br#"{"execute": "inject-nmi"}"#);
    }

    fn handle(&mut self, message: &Value) -> Result<()> {
        let send = |command: &[u8]| drop(self.socket.get_ref().write_all(command));
        if message["QMP"].is_object() {
            send(br#"{"execute": "qmp_capabilities"}"#);
            // Events begin only now, and the VM may have stopped already.
            send(QUERY_STATUS);
        } else if message["event"] == "STOP" {
            send(QUERY_STATUS);
            self.is_stopped = true;
        } else if message["event"] == "RESUME" {
            self.is_stopped = false;
        }
        match message["return"]["status"].as_str() {
            None | Some("running") => Ok(()),
            Some("prelaunch" | "paused" | "debug") if self.is_debugged => Ok(()),
            Some("internal-error") => {
                bail!(
                    "the VM stopped with an internal error: KVM cannot run the guest here; use --accel tcg"
                )
            }
            Some(state) => {
                bail!("the VM stopped before the guest had finished: its state is {state:?}")
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_that_kvm_cannot_run_is_noticed() {
        let (ours, mut qemu) = UnixStream::pair().unwrap();
        let mut monitor = Monitor::new(ours, false).unwrap();
        qemu.write_all(b"{\"return\": {\"status\": \"running\"}}\r\n{\"return\": ").unwrap();
        monitor.check().unwrap();
        qemu.write_all(b"{\"status\": \"internal-error\"}}\r\n").unwrap();
        assert!(monitor.check().unwrap_err().to_string().contains("use --accel tcg"));
    }
}
