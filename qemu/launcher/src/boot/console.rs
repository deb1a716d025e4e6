//! A guest's output and exit status, as each kind of kernel gives them.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use hermit_app_abi::{ConsoleSlot, Frame};
use zerocopy::FromBytes;

use super::exit_trailer::ExitTrailer;
use super::output::OutputSink;
use super::ram::Ram;

/// What the console tells about its guest.
pub enum State {
    Running,
    Exited(u8),
    /// Its process is ending, and it has given no status.
    Gone,
}

pub struct Console {
    pub guest: usize,
    /// QEMU's debug port. hermit-app puts its output in slots of its RAM, and writes their numbers
    /// here. Hermit OS writes a benchmark's records here.
    port: UnixStream,
    /// The serial port, on which Hermit OS prints.
    serial: Option<(UnixStream, ExitTrailer)>,
    /// The threads whose backtraces are still to be printed.
    pub frames: Vec<Frame>,
}

/// Reads without waiting. Returns `None` once the other end is closed.
fn read<'a>(mut socket: &UnixStream, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    match socket.read(buffer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(&[]),
        Ok(0) | Err(_) => None,
        Ok(count) => Some(&buffer[..count]),
    }
}

impl Console {
    pub fn new(guest: usize, port: UnixStream, serial: Option<UnixStream>) -> io::Result<Self> {
        serial.iter().chain([&port]).try_for_each(|socket| socket.set_nonblocking(true))?;
        let serial = serial.map(|socket| (socket, ExitTrailer::default()));
        Ok(Self { guest, port, serial, frames: Vec::new() })
    }

    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.serial.iter().map(|(socket, _)| socket.as_fd()).chain([self.port.as_fd()])
    }

    /// Passes on what the guest has written.
    pub fn relay(&mut self, ram: &Ram, output: &mut dyn OutputSink) -> Result<State> {
        let (guest, mut buffer) = (self.guest, [0; 4096]);
        let from_port = read(&self.port, &mut buffer);
        let Some((serial, trailer)) = &mut self.serial else {
            return from_port.map_or(Ok(State::Gone), |slots| self.relay_slots(slots, ram, output));
        };
        output.stdout(guest, from_port.unwrap_or_default())?;
        let port_has_ended = from_port.is_none();
        let from_serial = read(serial, &mut buffer);
        output.text(guest, &trailer.filter(from_serial.unwrap_or_default()))?;
        if !port_has_ended || from_serial.is_some() {
            return Ok(State::Running);
        }
        match trailer.status() {
            Some(status) => Ok(State::Exited(status)),
            None => output.text(guest, &trailer.held_back).map(|()| State::Gone),
        }
    }

    fn relay_slots(
        &mut self,
        numbers: &[u8],
        ram: &Ram,
        output: &mut dyn OutputSink,
    ) -> Result<State> {
        for &number in numbers {
            let slot = ram.take_slot(number)?;
            let bytes = &slot.bytes[..usize::from(slot.length).min(ConsoleSlot::CAPACITY)];
            match slot.kind {
                ConsoleSlot::STDOUT => output.stdout(self.guest, bytes)?,
                ConsoleSlot::STDERR => output.stderr(self.guest, bytes)?,
                ConsoleSlot::EXIT => return Ok(State::Exited(slot.bytes[0])),
                ConsoleSlot::FRAME => self.frames.extend(Frame::read_from_bytes(bytes).ok()),
                _ => {}
            }
        }
        Ok(State::Running)
    }
}
