//! Collects a guest's records, shows each row as it comes, and sums up at the end.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use perftest::report::{Record, bandwidth};
use perftest::{LAST_SIZE, Settings};

use crate::flags::Flags;
use crate::results::{Figures, GuestInfo, Row, Run};
use crate::{json, stderr, table};

/// The status of a run that Ctrl-C ended, as a shell would report it.
pub const INTERRUPTED: u8 = 130;

/// The report of one run.
pub struct Report<'a> {
    run: Run<'a>,
    undecoded: Vec<u8>,
    samples: Vec<f64>,
    cpu_at_opening: Option<CpuTimes>,
    cpu_percent: Option<f64>,
    /// What the guests have written to their standard error.
    diagnostics: Vec<u8>,
    out_json: Option<File>,
    began: Instant,
    shows_progress: bool,
}

#[derive(Clone, Copy)]
struct CpuTimes {
    idle: f64,
    all: f64,
}

impl CpuTimes {
    fn read() -> Option<Self> {
        let text = std::fs::read_to_string("/proc/stat").ok()?;
        let times: Vec<f64> =
            text.split_whitespace().skip(1).take(8).map_while(|field| field.parse().ok()).collect();
        Some(Self { idle: times.get(3)? + times.get(4)?, all: times.iter().sum() })
    }
}

impl<'a> Report<'a> {
    /// Starts the report of the end that has these `settings`, and warns of what may surprise.
    pub fn new(
        flags: &'a Flags,
        settings: Settings,
        device: &str,
        guest: GuestInfo,
    ) -> Result<Self> {
        let path = flags
            .out_json_file
            .clone()
            .or_else(|| flags.out_json.then(|| "perftest_out.json".into()));
        let out_json = path.map(|path| {
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))
        });
        let out_json = out_json.transpose()?;
        if flags.all && settings.size < LAST_SIZE {
            let mtu = settings.size;
            stderr::write(format!(
                "note: -a stops at the MTU, {mtu} bytes, since a UD message is one packet\n"
            ));
        }
        let governor =
            std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor");
        if let Some(warning) = frequency_warning(governor.ok().as_deref(), flags.cpu_freq) {
            stderr::write(warning + "\n");
        }
        Ok(Self {
            run: Run {
                flags,
                settings,
                device: device.into(),
                guest,
                addresses: Vec::new(),
                connected: None,
                rows: Vec::new(),
            },
            undecoded: Vec::new(),
            samples: Vec::new(),
            cpu_at_opening: None,
            cpu_percent: None,
            diagnostics: Vec::new(),
            out_json,
            began: Instant::now(),
            shows_progress: false,
        })
    }

    /// With `--server`, tells the user that a client can connect now.
    pub fn announce_server(&self) {
        let (flags, port) = (self.run.flags, self.run.settings.server_port);
        if flags.server {
            stderr::write(format!(
                "Waiting for a client on {} port {port}\n",
                flags.bind_address()
            ));
        }
    }

    fn take(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Addresses(keys) => self.run.addresses.push(keys),
            Record::Connected(connected) => {
                (self.run.connected, self.began) = (Some(connected), Instant::now());
                self.show(|run| table::header(run, &connected))?;
            }
            Record::WindowOpens(()) => {
                self.cpu_at_opening = CpuTimes::read().filter(|_| self.run.flags.cpu_util)
            }
            Record::WindowCloses(()) => {
                let times = self.cpu_at_opening.zip(CpuTimes::read());
                self.cpu_percent = times.map(|(then, now)| {
                    100.0 - 100.0 * (now.idle - then.idle) / (now.all - then.all)
                });
            }
            Record::Listening(()) => self.announce_server(),
            Record::InlineSize(bytes) => self.run.settings.inline_size = bytes,
            Record::LastSize(_) | Record::StockVersion(_) | Record::Stall(_) => {}
            Record::ClientLeft(()) => stderr::write("The client has left.\n"),
            Record::Sample(seconds) => self.samples.push(seconds),
            Record::Latency(row) => self.add(Figures::Latency(row))?,
            Record::Bandwidth(row) => self.add(Figures::Bandwidth(row))?,
        }
        Ok(())
    }

    fn add(&mut self, figures: Figures) -> Result<()> {
        let mut row = Row {
            figures,
            samples: std::mem::take(&mut self.samples),
            cpu_percent: self.cpu_percent.take(),
        };
        self.show(|run| table::row(run, &row))?;
        if !self.run.flags.json {
            row.samples = Vec::new();
        }
        self.run.rows.push(row);
        Ok(())
    }

    fn show(&mut self, text: impl FnOnce(&Run<'_>) -> String) -> Result<()> {
        self.clear_progress();
        if !self.run.flags.json {
            io::stdout().write_all(text(&self.run).as_bytes())?;
        }
        Ok(())
    }

    fn clear_progress(&mut self) {
        if std::mem::take(&mut self.shows_progress) {
            stderr::write("\r\x1b[K");
        }
    }

    /// Ends the report of a run with this `outcome`. Returns the command's exit status.
    pub fn finish(mut self, outcome: Result<u8>) -> Result<u8> {
        self.show(table::footer)?;
        let outcome = outcome.and_then(|status| self.check_limits().map(|()| status));
        if let Some(file) = &mut self.out_json {
            writeln!(file, "{:#}", json::perftest_layout(&self.run))
                .context("cannot write the --out_json file")?;
        }
        if self.run.flags.json {
            let diagnostics = String::from_utf8_lossy(&self.diagnostics);
            let error = match &outcome {
                Ok(0 | INTERRUPTED) => None,
                Ok(_) => Some(diagnostics.trim().trim_start_matches("error: ").into()),
                Err(error) => Some(format!("{error:#}")),
            };
            let interrupted = matches!(outcome, Ok(INTERRUPTED));
            writeln!(io::stdout(), "{:#}", json::document(&self.run, interrupted, error))?;
        }
        outcome
    }

    fn check_limits(&self) -> Result<()> {
        let flags = self.run.flags;
        for row in &self.run.rows {
            let Figures::Bandwidth(row) = row.figures else { continue };
            let (rate, bytes) = (row.local.average + row.remote.average, row.window.bytes);
            let figures = [
                (
                    "bandwidth",
                    bandwidth(rate, bytes, flags.report_gbits),
                    "--limit_bw",
                    flags.limit_bw,
                ),
                ("message rate", rate / 1e6, "--limit_msgrate", flags.limit_msgrate),
            ];
            for (name, value, flag, limit) in figures {
                if let Some(limit) = limit.filter(|&limit| value < limit) {
                    bail!("the {name} at {bytes} bytes is {value:.6}, below {flag} {limit}");
                }
            }
        }
        Ok(())
    }

    /// Takes the next `bytes` of the guest's records.
    pub fn read_records(&mut self, bytes: &[u8]) -> Result<()> {
        self.undecoded.extend(bytes);
        while let Some((record, length)) = Record::decode(&self.undecoded) {
            self.undecoded.drain(..length);
            self.take(
                record.context("the image does not report as this version's benchmarks do")?,
            )?;
        }
        Ok(())
    }

    /// Shows a guest's diagnostics, and keeps them for the `error` of the JSON document.
    pub fn relay_stderr(&mut self, bytes: &[u8]) {
        self.clear_progress();
        self.diagnostics.extend(bytes);
        stderr::write(bytes);
    }

    /// Shows on a terminal how far the run has come. Call it about once a second.
    pub fn show_progress(&mut self) {
        if self.run.connected.is_some() && io::stderr().is_terminal() {
            let (settings, seconds) = (&self.run.settings, self.began.elapsed().as_secs());
            let extent = match settings.duration {
                _ if settings.endless => "; Ctrl-C ends it".into(),
                0 => format!(", size {} of {}", self.run.rows.len() + 1, settings.sizes().count()),
                duration => format!(" of {duration}"),
            };
            stderr::write(format!("\r\x1b[K running: {seconds} s{extent}"));
            self.shows_progress = true;
        }
    }
}

/// The guest's clock does not depend on the processor's frequency, but the results do.
fn frequency_warning(governor: Option<&str>, silenced: bool) -> Option<String> {
    let governor =
        governor.map(str::trim).filter(|&governor| !silenced && governor != "performance")?;
    Some(format!("warning: the CPU governor is {governor}, so results may vary; -F silences this"))
}

#[cfg(test)]
mod tests {
    use super::frequency_warning;

    #[test]
    fn a_changing_frequency_is_mentioned_unless_silenced() {
        assert!(frequency_warning(Some("ondemand\n"), false).unwrap().contains("is ondemand,"));
        let quiet = [(Some("ondemand\n"), true), (Some("performance\n"), false), (None, false)];
        assert_eq!(
            quiet.map(|(governor, silenced)| frequency_warning(governor, silenced)),
            [None, None, None]
        );
    }
}
