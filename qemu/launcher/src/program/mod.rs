//! Running a Linux program as a process, on our libibverbs and librdmacm.

mod attach;
mod directory;

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::thread;

use anyhow::{Context, Result};
use rustix::process::Signal;
use signal_hook::consts::signal::*;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::low_level::signal_name;
use univerbs_proxy::Grant;

use self::attach::Attacher;
use self::directory::Directory;
pub use self::directory::library;
use crate::boot::{self, Child};
use crate::host::Host;
use crate::options::Options;
use crate::pin;
use crate::stderr::report;
use crate::usage::Usage;

/// What users and batch systems send to a job.
const FORWARDED: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

/// A program, as the command line gives it.
pub struct Program<'a> {
    pub path: &'a Path,
    /// What it finds as its first argument.
    pub name: &'a Path,
    pub arguments: &'a [OsString],
    /// What is added to the environment that it inherits.
    pub variables: Vec<(String, String)>,
    /// Names for its connection manager. It may use every address anyway, since it is not isolated.
    pub grants: Vec<Grant>,
}

/// Runs `program` to its end, and returns its status as a shell would report it.
pub fn run(options: &Options, host: Host, program: Program<'_>) -> Result<u8> {
    boot::accelerator(options)?;
    let directory = Directory::new().context("cannot set the libraries up: see TMPDIR")?;
    let attacher = Attacher::new(options, pin::proxy(options, || host.start())?, program.grants)?;
    let mut command = Command::new(program.path);
    command.arg0(program.name).args(program.arguments).envs(program.variables.iter().cloned());
    command.envs(directory.environment(&program.variables));

    let mut signals = SignalsInfo::<WithRawSiginfo>::new(FORWARDED.into_iter().chain([SIGCHLD]))?;
    let child = pin::guest(options, 0, 1, || Ok(Child::spawn_in_this_group(command, &[])))?
        .map_err(|error| Usage(format!("cannot run {}: {error}", program.name.display())))?;
    let status = thread::scope(|scope| {
        let _serving = attacher.serve(scope, directory.listener())?;
        wait(&child, &mut signals)
    })?;
    if let Some(signal) = status.signal().filter(|signal| ![SIGINT, SIGPIPE].contains(signal)) {
        let name = signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned);
        report!("{} was killed by {name}", program.name.display());
    }
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// Waits for `child`, and passes on the signals that were sent to the launcher.
fn wait(child: &Child, signals: &mut SignalsInfo<WithRawSiginfo>) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // The terminal's signals have reached the child already, which is in the same group.
        let sent = signals.wait().filter(|info| info.si_signo != SIGCHLD && info.si_code <= 0);
        sent.filter_map(|info| Signal::from_named_raw(info.si_signo))
            .for_each(|signal| child.signal(signal));
    }
}
