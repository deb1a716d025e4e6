//! What the report says of the host: its make, how busy it is, and the counters of its HCA.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

/// The host at the start of a run. What cannot be read is `None`.
pub struct Machine {
    /// In UTC, as RFC 3339 writes it.
    pub date: String,
    pub cpu: Option<String>,
    pub cores: Option<usize>,
    pub kernel: Option<String>,
    pub governor: Option<String>,
}

impl Machine {
    pub fn read() -> Self {
        let text = |path| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        let processors = text("/proc/cpuinfo").unwrap_or_default();
        let mut models = processors.lines().filter(|line| line.starts_with("model name"));
        Self {
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            cores: Some(models.clone().count()).filter(|&count| count > 0),
            cpu: models
                .next()
                .and_then(|line| line.split_once(':'))
                .map(|(_, name)| name.trim().into()),
            kernel: text("/proc/sys/kernel/osrelease"),
            governor: text("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        }
    }
}

/// The guest's clock does not depend on the processor's frequency, but the results do.
pub fn frequency_warning(governor: Option<&str>, silenced: bool) -> Option<String> {
    let governor = governor.filter(|&governor| !silenced && governor != "performance")?;
    Some(format!("warning: the CPU governor is {governor}, so results may vary; -F silences this"))
}

#[derive(Clone, Copy)]
pub struct CpuTimes {
    idle: f64,
    all: f64,
}

impl CpuTimes {
    pub fn read() -> Option<Self> {
        let text = fs::read_to_string("/proc/stat").ok()?;
        let times: Vec<f64> =
            text.split_whitespace().skip(1).take(8).map_while(|field| field.parse().ok()).collect();
        Some(Self { idle: times.get(3)? + times.get(4)?, all: times.iter().sum() })
    }

    /// How busy the processors have been since, in percent.
    pub fn busy_since(self) -> Option<f64> {
        let now = Self::read()?;
        Some(100.0 - 100.0 * (now.idle - self.idle) / (now.all - self.all))
    }
}

/// Linux caches a port's `hw_counters` for 10 ms, and up to a tick of its clock longer.
const COUNTER_LIFESPAN: Duration = Duration::from_millis(25);

/// The counters of `-W`, which are files in the port's directory in sysfs.
pub struct Counters(Vec<(PathBuf, u64)>);

impl Counters {
    pub fn open(device: &str, port: u8, names: &[String]) -> Result<Self> {
        let directory = PathBuf::from(format!("/sys/class/infiniband/{device}/ports/{port}"));
        for name in names {
            let is_inside =
                Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_inside, "-W {name}: a counter is a file under {}", directory.display());
        }
        let mut counters = Self(names.iter().map(|name| (directory.join(name), 0)).collect());
        counters.changes().map(|_| counters)
    }

    /// How much each has risen since the last call.
    pub fn changes(&mut self) -> Result<Vec<f64>> {
        if !self.0.is_empty() {
            thread::sleep(COUNTER_LIFESPAN);
        }
        let change = |(path, last): &mut (PathBuf, u64)| {
            let read = || anyhow::Ok(fs::read_to_string(&*path)?.trim().parse::<u64>()?);
            let now = read()
                .with_context(|| format!("-W: cannot read the counter {}", path.display()))?;
            Ok(now.saturating_sub(std::mem::replace(last, now)) as f64)
        };
        self.0.iter_mut().map(change).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::frequency_warning;

    #[test]
    fn a_changing_frequency_is_mentioned_unless_silenced() {
        assert!(frequency_warning(Some("ondemand"), false).unwrap().contains("is ondemand,"));
        let quiet = [(Some("ondemand"), true), (Some("performance"), false), (None, false)];
        assert_eq!(
            quiet.map(|(governor, silenced)| frequency_warning(governor, silenced)),
            [None, None, None]
        );
    }
}
