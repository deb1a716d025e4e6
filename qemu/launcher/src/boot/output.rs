//! Where the output of guests goes.

use std::io::{self, Write};

use anyhow::Result;

/// Takes the guests' output. `guest` is the index of the guest's plan. An error ends the run.
pub trait OutputSink {
    fn stdout(&mut self, guest: usize, bytes: &[u8]) -> Result<()>;

    fn stderr(&mut self, _guest: usize, bytes: &[u8]) -> Result<()> {
        // Lost messages are no reason to end the guest, or to hide its status.
        let _ = io::stderr().write_all(bytes);
        Ok(())
    }

    /// Text from Hermit OS, which mixes both streams on one serial port.
    fn text(&mut self, guest: usize, bytes: &[u8]) -> Result<()> {
        self.stdout(guest, bytes)
    }

    /// Called with the id of each guest's process, once that has started.
    fn started(&mut self, _process: u32) {}

    /// Called after each second in which nothing has happened.
    fn tick(&mut self) {}
}
