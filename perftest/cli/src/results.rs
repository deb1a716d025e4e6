//! What a run has measured so far, and under which conditions. Tables, JSON and CSV are made from this.

use perftest::report::{BandwidthRow, Connected, LatencyRow, Rates, Window};
use perftest::{Key, Settings};

use crate::flags::Flags;
use crate::machine::Machine;

/// What runs the benchmark, in the words that the report shows.
pub struct GuestInfo {
    /// The value of `--guest`.
    pub kind: String,
    /// The accelerator in effect, if the guest is a virtual machine.
    pub accelerator: Option<String>,
    /// The value of `--data-path`.
    pub data_path: String,
    /// All of these, for the table's header.
    pub summary: String,
    /// QEMU's version, if the guest is a virtual machine.
    pub qemu: Option<String>,
    /// The proxy's `--spin`, in microseconds. Without one, it adapts.
    pub spin: Option<u64>,
    /// Whether the command has placed the threads.
    pub is_pinned: bool,
}

/// Where the threads are at one moment.
#[derive(Clone)]
pub struct Placement {
    /// The cores that the guests may use, as a list such as `0-3,6`.
    pub guest_cores: String,
    /// The cores that the proxy may use.
    pub proxy_cores: String,
    /// The core on which a guest and the proxy have both run last, if there is one.
    pub shared_core: Option<usize>,
}

/// A run, as far as it has come.
pub struct Run<'a> {
    pub flags: &'a Flags,
    /// Those of its first boot.
    pub settings: Settings,
    /// The CQ moderation of each size of `--sizes`, which is the only setting that depends on it.
    pub moderations: Vec<u32>,
    pub device: String,
    pub guest: GuestInfo,
    pub machine: Machine,
    /// It has a shared core if any boot had one for most of its time.
    pub placement: Option<Placement>,
    pub addresses: Vec<[Key; 2]>,
    pub connected: Option<Connected>,
    /// Those of all boots, in the order in which they came.
    pub rows: Vec<Row>,
}

#[derive(Clone)]
pub struct Row {
    pub window: Window,
    pub figures: Figures,
    pub cq_moderation: u32,
    /// In seconds, with -H or -U.
    pub samples: Vec<f64>,
    pub cpu_percent: f64,
    /// The change in each counter of -W.
    pub counters: Vec<f64>,
}

#[derive(Clone, Copy)]
pub enum Figures {
    Latency(LatencyRow),
    /// `total` is the sum of the directions.
    Bandwidth {
        total: Rates,
        local: Rates,
        remote: Rates,
    },
}

impl From<BandwidthRow> for Figures {
    fn from(BandwidthRow { local, remote, .. }: BandwidthRow) -> Self {
        let total =
            Rates { peak: local.peak + remote.peak, average: local.average + remote.average };
        Self::Bandwidth { total, local, remote }
    }
}

/// One line of the report.
pub struct Line<'a> {
    /// With `--repeat`, each figure is the median of that figure, and the samples are those of all boots.
    pub row: Row,
    pub repeats: Option<Repeats<'a>>,
}

pub struct Repeats<'a> {
    pub lowest: Row,
    pub highest: Row,
    pub rows: Vec<&'a Row>,
}

impl Run<'_> {
    pub fn lines(&self) -> Vec<Line<'_>> {
        if self.flags.repeat == 1 {
            return self.rows.iter().map(|row| Line { row: row.clone(), repeats: None }).collect();
        }
        let mut sizes: Vec<Vec<&Row>> = Vec::new();
        for row in &self.rows {
            match sizes.iter_mut().find(|rows| rows[0].window.bytes == row.window.bytes) {
                Some(rows) => rows.push(row),
                None => sizes.push(vec![row]),
            }
        }
        let line = |rows: Vec<_>| {
            let mut row = Row::combine(&rows, median);
            row.samples = rows.iter().flat_map(|row| &row.samples).copied().collect();
            if !self.settings.unsorted {
                row.samples.sort_by(f64::total_cmp);
            }
            let lowest = Row::combine(&rows, |sorted| sorted[0]);
            let highest = Row::combine(&rows, |sorted| sorted[sorted.len() - 1]);
            Line { row, repeats: Some(Repeats { lowest, highest, rows }) }
        };
        sizes.into_iter().map(line).collect()
    }
}

/// The middle one of `sorted`, or the mean of the middle two.
pub fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

impl Row {
    /// A row in which each figure is what `pick` makes of that figure's sorted values in `rows`.
    fn combine(rows: &[&Self], pick: fn(&[f64]) -> f64) -> Self {
        let without_samples =
            |row: &&Self| Self { samples: Vec::new(), counters: row.counters.clone(), ..**row };
        let numbers: Vec<Vec<f64>> = (rows.iter().map(without_samples))
            .map(|mut row| row.numbers().into_iter().map(|number| *number).collect())
            .collect();
        let picked = |mut values: Vec<f64>| {
            values.sort_by(f64::total_cmp);
            pick(&values)
        };
        let mut combined = without_samples(&rows[0]);
        for (index, number) in combined.numbers().into_iter().enumerate() {
            *number = picked(numbers.iter().map(|row| row[index]).collect());
        }
        combined.window.iterations =
            picked(rows.iter().map(|row| row.window.iterations as f64).collect()) as u64;
        combined
    }

    fn numbers(&mut self) -> Vec<&mut f64> {
        let Window { seconds, hypercalls, doorbells, .. } = &mut self.window;
        let mut numbers = vec![seconds, hypercalls, doorbells, &mut self.cpu_percent];
        numbers.extend(&mut self.counters);
        match &mut self.figures {
            Figures::Latency(LatencyRow {
                min,
                max,
                typical,
                average,
                deviation,
                p99,
                p999,
                ..
            }) => numbers.extend([min, max, typical, average, deviation, p99, p999]),
            Figures::Bandwidth { total, local, remote } => numbers.extend(
                [total, local, remote]
                    .into_iter()
                    .flat_map(|rates| [&mut rates.peak, &mut rates.average]),
            ),
        }
        numbers
    }
}
