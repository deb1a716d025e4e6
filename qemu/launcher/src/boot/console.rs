//! A guest's output and exit status, as each kind of kernel gives them.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use hermit_app_abi::ConsoleSlot;

use super::Audience;
use super::ram::Ram;

/// Hermit OS ends with a line of these words and a number.
const FAREWELL: &[u8] = b"exit status ";
/// An unfinished line is passed on once it is this long.
const LONGEST_LINE: usize = 4096;

/// How a guest stands.
pub enum State {
    Running,
    Exited(u8),
    /// Its process is ending, and it has given no status.
    Gone,
}

pub struct Console {
    guest: usize,
    /// The debug port. hermit-app announces its slots there; Hermit OS writes raw output.
    port: UnixStream,
    serial: Option<Serial>,
}

/// The text of Hermit OS.
struct Serial {
    socket: UnixStream,
    /// An unfinished line, or one that would be the farewell if nothing followed.
    withheld: Vec<u8>,
}

/// What has come, or nothing at the end.
fn read<'a>(mut socket: &UnixStream, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    match socket.read(buffer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Some(&[]),
        Ok(0) | Err(_) => None,
        Ok(count) => Some(&buffer[..count]),
    }
}

/// Where the farewell starts, and its status, if `text` ends with one.
fn farewell(text: &[u8]) -> Option<(usize, u8)> {
    let start = text.windows(FAREWELL.len()).rposition(|words| words == FAREWELL)?;
    let number = str::from_utf8(text[start + FAREWELL.len()..].strip_suffix(b"\n")?).ok()?;
    Some((start, number.trim_end().parse::<i32>().ok()? as u8))
}

impl Console {
    pub fn new(guest: usize, port: UnixStream, serial: Option<UnixStream>) -> io::Result<Self> {
        serial.iter().chain([&port]).try_for_each(|socket| socket.set_nonblocking(true))?;
        Ok(Self {
            guest,
            port,
            serial: serial.map(|socket| Serial { socket, withheld: Vec::new() }),
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.serial.iter().map(|serial| serial.socket.as_fd()).chain([self.port.as_fd()])
    }

    /// Passes on what the guest has written.
    pub fn relay(&mut self, ram: &Ram, audience: &mut dyn Audience) -> Result<State> {
        let (guest, mut buffer) = (self.guest, [0; 4096]);
        let from_port = read(&self.port, &mut buffer);
        let Some(serial) = &mut self.serial else {
            return from_port
                .map_or(Ok(State::Gone), |slots| self.relay_slots(slots, ram, audience));
        };
        audience.stdout(guest, from_port.unwrap_or_default())?;
        let (port_has_ended, text) = (from_port.is_none(), &mut serial.withheld);
        let from_serial = read(&serial.socket, &mut buffer);
        text.extend(from_serial.unwrap_or_default());

        let has_ended = port_has_ended && from_serial.is_none();
        let last_words = farewell(text);
        let finished = match last_words {
            Some((start, _)) => start,
            None if has_ended || text.len() > LONGEST_LINE => text.len(),
            None => text.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1),
        };
        audience.text(guest, text.drain(..finished).as_slice())?;
        Ok(match last_words {
            _ if !has_ended => State::Running,
            Some((_, status)) => State::Exited(status),
            None => State::Gone,
        })
    }

    fn relay_slots(&self, numbers: &[u8], ram: &Ram, audience: &mut dyn Audience) -> Result<State> {
        for &number in numbers {
            let slot = ram.take_slot(number)?;
            let bytes = &slot.bytes[..usize::from(slot.length).min(ConsoleSlot::CAPACITY)];
            match slot.kind {
                ConsoleSlot::STDOUT => audience.stdout(self.guest, bytes)?,
                ConsoleSlot::STDERR => audience.stderr(self.guest, bytes)?,
                ConsoleSlot::EXIT => return Ok(State::Exited(slot.bytes[0])),
                _ => {}
            }
        }
        Ok(State::Running)
    }
}
