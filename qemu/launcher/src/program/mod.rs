//! Running a Linux program as a process, on our libibverbs and librdmacm.

mod attach;
mod directory;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::thread;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGPIPE};
use signal_hook::low_level::signal_name;
use univerbs_proxy::{Grant, Rank};

use self::attach::Attacher;
use self::directory::Directory;
pub use self::directory::library;
use crate::boot::{self, Child};
use crate::gdb::Gdb;
use crate::host::Host;
use crate::options::Options;
use crate::pin;
use crate::signals::{Forwarded, shell_status};
use crate::stderr::report;
use crate::usage::Usage;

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
    /// Its place in a job, and the stream to that job's meetings.
    pub job: Option<(Rank, OwnedFd)>,
    pub gdb: Option<Gdb>,
}

/// Runs `program` to its end, and returns its status as a shell would report it.
pub fn run(options: &Options, host: Host, program: Program<'_>) -> Result<u8> {
    boot::accelerator(options)?;
    let directory = Directory::new().context("cannot set the libraries up")?;
    let proxy = pin::proxy(options, || host.start())?;
    let attacher = Attacher::new(options, proxy, program.grants, program.job)?;
    let mut command = Command::new(program.path);
    command.arg0(program.name).args(program.arguments).envs(program.variables.iter().cloned());
    command.envs(directory.environment(&program.variables));
    if program.gdb.is_some() {
        boot::trap_at_start(&mut command);
    }

    let mut signals = Forwarded::new()?;
    let child = pin::guest(options, 0, 1, || Ok(Child::spawn_in_this_group(command, &[])))?
        .map_err(|error| Usage(format!("cannot run {}: {error}", program.name.display())))?;
    if let Some(gdb) = &program.gdb {
        child.hand_over_to_debugger()?;
        gdb.invite_to_process(child.id())?;
    }
    let status = thread::scope(|scope| {
        let _serving = attacher.serve(scope, directory.listener())?;
        wait(&child, &mut signals)
    })?;
    if let Some(signal) = status.signal().filter(|signal| ![SIGINT, SIGPIPE].contains(signal)) {
        let name = signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned);
        report!("{} was killed by {name}", program.name.display());
    }
    Ok(shell_status(status))
}

/// Waits for `child`, and passes on the signals that were sent to the launcher.
fn wait(child: &Child, signals: &mut Forwarded) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        signals.wait().for_each(|signal| child.signal(signal));
    }
}
