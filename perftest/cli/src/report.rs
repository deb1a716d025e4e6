//! Collects the records of each boot, shows each row as it comes, and sums up at the end.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use perftest::report::{Record, Window, bandwidth};
use perftest::{Kind, Settings, Transport};

use crate::flags::Flags;
use crate::machine::{Counters, CpuTimes, Machine, frequency_warning};
use crate::out_json::OutJson;
use crate::results::{Figures, GuestInfo, Line, Placement, Row, Run};
use crate::rules::Benchmark;
use crate::{csv, json, stderr, table};

/// The status of a run that Ctrl-C ended, as a shell would report it.
pub const INTERRUPTED: u8 = 130;
const FOREIGN_IMAGE: &str = "the image does not report as this version's benchmarks do";

/// The report of one command.
pub struct Report<'a> {
    run: Run<'a>,
    boot: Boot,
    /// How many boots have begun, and how many there are to be.
    boots: (usize, usize),
    counters: Counters,
    /// What the guests have written to their standard error.
    diagnostics: Vec<u8>,
    out_json: Option<OutJson>,
    shows_progress: bool,
}

/// What has come from the present boot.
struct Boot {
    settings: Settings,
    /// The index of its first row in the run's.
    first_row: usize,
    connected_at: Option<Instant>,
    undecoded: Vec<u8>,
    samples: Vec<f64>,
    cpu_at_opening: Option<CpuTimes>,
    cpu_percent: Option<f64>,
    /// For each look at the threads, the core that guest and proxy shared.
    shared_cores: Vec<Option<usize>>,
}

impl Boot {
    fn new(settings: Settings, first_row: usize) -> Self {
        let (connected_at, undecoded, samples, cpu_at_opening, cpu_percent, shared_cores) =
            Default::default();
        Self {
            settings,
            first_row,
            connected_at,
            undecoded,
            samples,
            cpu_at_opening,
            cpu_percent,
            shared_cores,
        }
    }
}

/// With `--json`, prints the document of a command that has failed before it had a [`Report`].
pub fn report_failure(kind: Kind, flags: &Flags, error: &anyhow::Error) {
    if flags.json {
        // The failure itself is of more use to the user than one to print it.
        let _ = writeln!(io::stdout(), "{:#}", json::failure(kind, flags, format!("{error:#}")));
    }
}

impl<'a> Report<'a> {
    /// Starts the report of the end that has these `settings` in the first boot.
    pub fn new(
        Benchmark { flags, boots }: &'a Benchmark,
        settings: Settings,
        device: &str,
        guest: GuestInfo,
    ) -> Result<Self> {
        let machine = Machine::read();
        if let Some(warning) = frequency_warning(machine.governor.as_deref(), flags.cpu_freq) {
            stderr::write(warning + "\n");
        }
        let moderations =
            boots.iter().take(flags.sizes.len().max(1)).map(|boot| boot.cq_moderation);
        Ok(Self {
            run: Run {
                flags,
                settings,
                moderations: moderations.collect(),
                device: device.into(),
                guest,
                machine,
                placement: None,
                addresses: Vec::new(),
                connected: None,
                rows: Vec::new(),
            },
            boot: Boot::new(settings, 0),
            boots: (0, boots.len()),
            counters: Counters::open(device, settings.port, &flags.report_counters)?,
            diagnostics: Vec::new(),
            out_json: OutJson::new(flags)?,
            shows_progress: false,
        })
    }

    /// Begins a boot, in which the end that reports has these `settings`.
    pub fn begin_boot(&mut self, settings: Settings) -> Result<()> {
        self.boot = Boot::new(settings, self.run.rows.len());
        self.boots.0 += 1;
        // The counters start here, because the guest begins its traffic without waiting for us.
        self.counters.changes().map(drop)
    }

    /// Ends a boot whose guests have given `status`. It fails if they claim success without all rows.
    pub fn end_boot(&mut self, status: u8) -> Result<()> {
        let Boot { settings, first_row, connected_at, shared_cores, .. } = &self.boot;
        let shared: Vec<_> = shared_cores.iter().flatten().collect();
        if let Some(placement) =
            self.run.placement.as_mut().filter(|_| 2 * shared.len() > shared_cores.len())
        {
            placement.shared_core = Some(*shared[0]);
        }
        let (earlier, rows) = self.run.rows.split_at(*first_row);
        if status == INTERRUPTED
            && let Some(last) = rows.last()
            && earlier.iter().any(|row| row.window.bytes == last.window.bytes)
        {
            // Ctrl-C may have cut this one short, and the others of its size are whole.
            self.run.rows.pop();
        } else if status == 0 {
            ensure!(
                connected_at.is_some(),
                "the guest has ended without measuring: {FOREIGN_IMAGE}"
            );
            check_rows(settings, rows)?;
        }
        Ok(())
    }

    /// With `--server`, tells the user that a client can connect now.
    pub fn announce_server(&self) {
        let (flags, port) = (self.run.flags, self.run.settings.server_port);
        if flags.server && self.boots.0 <= 1 {
            stderr::write(format!(
                "Waiting for a client on {} port {port}\n",
                flags.bind_address()
            ));
        }
    }

    /// Takes the next `bytes` of the guest's records. Returns whether they have completed a row.
    pub fn read_records(&mut self, bytes: &[u8]) -> Result<bool> {
        let (rows, mut undecoded) = (self.run.rows.len(), std::mem::take(&mut self.boot.undecoded));
        undecoded.extend(bytes);
        let mut rest = &undecoded[..];
        while let Some((record, length)) = Record::decode(rest) {
            rest = &rest[length..];
            self.take(record.context(FOREIGN_IMAGE)?)?;
        }
        self.boot.undecoded = rest.into();
        Ok(self.run.rows.len() > rows)
    }

    fn take(&mut self, record: Record) -> Result<()> {
        let is_first = self.run.connected.is_none();
        match record {
            Record::Addresses(keys) => self.run.addresses.extend(is_first.then_some(keys)),
            Record::Connected(connected) => {
                self.boot.connected_at = Some(Instant::now());
                if self.boot.settings.transport == Transport::Ud {
                    self.boot.settings.size = self.boot.settings.size.min(connected.mtu);
                }
                // A passive end has no window, and counts from here.
                self.open_window();
                if is_first {
                    self.run.connected = Some(connected);
                    self.show(|run| table::header(run, &connected))?;
                }
            }
            Record::WindowOpens(()) => self.open_window(),
            Record::WindowCloses(()) => {
                self.boot.cpu_percent = self.boot.cpu_at_opening.and_then(CpuTimes::busy_since)
            }
            Record::Listening(()) => self.announce_server(),
            Record::InlineSize(bytes) => self.run.settings.inline_size = bytes,
            Record::LastSize(bytes) => self.boot.settings.size = bytes,
            Record::StockVersion(version) => {
                ordering_note(version, &self.run.settings).filter(|_| is_first).into_iter().for_each(stderr::note)
            }
            Record::Stall(seconds) => self.remark(format!(
                "warning: no message completed for {seconds:.1} s of the measured time, which lowers the figures\n"
            )),
            Record::ClientLeft(()) => self.remark("The client has left.\n"),
            Record::Sample(seconds) => self.boot.samples.push(seconds),
            Record::Latency(row) => self.add(Kind::Latency, row.window, Figures::Latency(row))?,
            Record::Bandwidth(row) => self.add(Kind::Bandwidth, row.window, row.into())?,
        }
        Ok(())
    }

    fn open_window(&mut self) {
        self.boot.cpu_at_opening = self.run.flags.cpu_util.then(CpuTimes::read).flatten();
    }

    fn add(&mut self, kind: Kind, window: Window, figures: Figures) -> Result<()> {
        ensure!(kind == self.run.settings.kind, "the image is for `univerbs {kind}`");
        let (flags, boot) = (self.run.flags, &mut self.boot);
        let cpu_percent = boot.cpu_percent.take().or_else(|| boot.cpu_at_opening?.busy_since());
        let row = Row {
            window,
            figures,
            cq_moderation: boot.settings.cq_moderation,
            samples: std::mem::take(&mut boot.samples),
            cpu_percent: cpu_percent.unwrap_or(f64::NAN),
            counters: self.counters.changes()?,
        };
        let mut line = Line { row, repeats: None };
        if flags.repeat == 1 && flags.prints_text() {
            self.show(|run| table::line(run, &line))?;
            line.row.samples = Vec::new();
        }
        self.run.rows.push(line.row);
        Ok(())
    }

    /// Whether the ends of this boot are connected, so that the place of its threads matters.
    pub fn is_measuring(&self) -> bool {
        self.boot.connected_at.is_some()
    }

    /// Takes one look at the place of the threads.
    pub fn observe(&mut self, placement: Placement) {
        // A passive end sleeps through the traffic.
        if !self.boot.settings.is_passive() {
            self.boot.shared_cores.push(placement.shared_core);
        }
        self.run.placement.get_or_insert(Placement { shared_core: None, ..placement });
    }

    fn show(&mut self, text: impl FnOnce(&Run<'_>) -> String) -> Result<()> {
        self.clear_progress();
        if self.run.flags.prints_text() {
            io::stdout().write_all(text(&self.run).as_bytes())?;
        }
        Ok(())
    }

    fn remark(&mut self, text: impl AsRef<[u8]>) {
        self.clear_progress();
        stderr::write(text);
    }

    /// Shows a guest's diagnostics, and keeps them for the `error` of the JSON document.
    pub fn relay_stderr(&mut self, bytes: &[u8]) {
        self.diagnostics.extend(bytes);
        self.remark(bytes);
    }

    /// Shows on a terminal how far the run has come. Call it about once a second.
    pub fn show_progress(&mut self) {
        let Boot { settings, first_row, connected_at, .. } = &self.boot;
        let Some(began) = connected_at.filter(|_| io::stderr().is_terminal()) else { return };
        let (row, sizes) = (self.run.rows.len() - first_row + 1, settings.sizes().count());
        let extent = match settings.duration {
            _ if settings.endless => "; Ctrl-C ends it".into(),
            0 => format!(", size {} of {sizes}", row.min(sizes)),
            duration => format!(" of {duration}"),
        };
        let boot = match self.boots {
            (_, 1) => String::new(),
            (boot, boots) => format!(", boot {boot} of {boots}"),
        };
        stderr::write(format!("\r\x1b[K running: {} s{extent}{boot}", began.elapsed().as_secs()));
        self.shows_progress = true;
    }

    fn clear_progress(&mut self) {
        if std::mem::take(&mut self.shows_progress) {
            stderr::write("\r\x1b[K");
        }
    }

    /// Ends the report of a command with this `outcome`. Returns its exit status.
    pub fn finish(mut self, outcome: Result<u8>) -> Result<u8> {
        self.clear_progress();
        let (run, mut stdout) = (&self.run, io::stdout());
        let lines = run.lines();
        if run.flags.prints_text() {
            let held_back = lines.iter().filter(|line| line.repeats.is_some());
            let text: String = held_back.map(|line| table::line(run, line)).collect();
            stdout.write_all((text + &table::footer(run)).as_bytes())?;
        }
        if let Some(core) = run.placement.as_ref().and_then(|placement| placement.shared_core) {
            stderr::note(format!(
                "guest and proxy shared core {core}, so each had to wait for the other; --pin keeps them apart"
            ));
        }
        let saved = self.out_json.iter().try_for_each(|file| file.save(run, &lines));
        let outcome =
            outcome.and_then(|status| saved.and(check_limits(run.flags, &lines)).map(|()| status));

        let diagnostics = String::from_utf8_lossy(&self.diagnostics);
        let error = match &outcome {
            Ok(0 | INTERRUPTED) => None,
            Ok(_) => Some(diagnostics.trim().trim_start_matches("error: ").into()),
            Err(error) => Some(format!("{error:#}")),
        };
        let document = || json::document(run, &lines, matches!(outcome, Ok(INTERRUPTED)), error);
        if run.flags.json {
            writeln!(stdout, "{:#}", document())?;
        } else if run.flags.csv {
            stdout.write_all(&csv::table(&document())?)?;
        }
        outcome
    }
}

/// Fails unless a boot has given every row that it owes, over as many messages as were asked for.
fn check_rows(settings: &Settings, rows: &[Row]) -> Result<()> {
    if settings.endless {
        return Ok(());
    } else if settings.is_passive() {
        ensure!(settings.kind == Kind::Latency || rows.len() == 1, "the peer's result is missing");
        return Ok(());
    }
    let (mut rows, messages) = (rows.iter(), settings.iterations * u64::from(settings.qps));
    for size in settings.sizes() {
        match rows.next().map(|row| row.window).filter(|window| window.bytes == size as u64) {
            None => bail!("the guest has ended without a result for {size} bytes"),
            Some(Window { iterations, .. }) if messages > 0 && iterations != messages => {
                bail!(
                    "the result for {size} bytes covers {iterations} messages, and not {messages}"
                )
            }
            Some(_) => {}
        }
    }
    Ok(())
}

fn check_limits(flags: &Flags, lines: &[Line<'_>]) -> Result<()> {
    for Line { row, .. } in lines {
        let Figures::Bandwidth { total, .. } = row.figures else { continue };
        let (rate, bytes) = (total.average, row.window.bytes);
        let figures = [
            ("bandwidth", bandwidth(rate, bytes, flags.report_gbits), "--limit_bw", flags.limit_bw),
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

/// From 25.01 on, perftest makes RC QPs out-of-order on the mlx5 cards that can be, which works only
/// if both ends do. Version 26.01 learns from us that we do not.
fn ordering_note(version: u32, settings: &Settings) -> Option<String> {
    let flag = match version {
        _ if settings.transport != Transport::Rc || settings.no_enhanced_reorder => return None,
        ..=623 | 628 => return None,
        624..=626 => "--no_ddp",
        _ => "--no_enhanced_reorder",
    };
    Some(format!(
        "if the stock peer has a recent mlx5 card, give both ends {flag}: this end takes messages only in order"
    ))
}
