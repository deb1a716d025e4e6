//! `--guests N`: one proxy, and this same command once for each rank.

use std::io::{self, PipeReader};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::output;
use crate::boot::{self, Child};
use crate::host::Host;
use crate::options::Options;
use crate::private_directory::PrivateDirectory;
use crate::signals::{self, Forwarded, shell_status};
use crate::stderr::report;
use crate::{limits, pin};

/// How long the other ranks have to end after one has failed.
const HANGUP_TIMEOUT: Duration = Duration::from_secs(2);
const REAP_PERIOD: Duration = Duration::from_millis(2);

/// Runs the job to its end, and returns the first status that is not zero.
pub fn launch(size: u32, options: &Options) -> Result<u8> {
    boot::accelerator(options)?;
    limits::allow_all_descriptors();
    let (host, directory) = (Host::find(options)?, PrivateDirectory::new()?);
    let socket = options.proxy.is_none().then(|| directory.short_path("proxy"));
    let _proxy = pin::proxy(options, || host.start_at(socket.as_deref()))?;
    // The directory's name is random, and no other job has it.
    let name = directory.path().file_name().unwrap_or_default().to_string_lossy();
    let mut flags = vec![format!("--job-name={}-{name}", process::id())];
    flags.extend(socket.map(|socket| format!("--job-proxy={socket}")));

    // The ranks end by themselves after a signal. This is for a reader that holds up their output.
    signals::watch(boot::LONGEST_STOP + HANGUP_TIMEOUT)?;
    let (mut forwarded, (ended, running)) = (Forwarded::new()?, io::pipe()?);
    thread::scope(|scope| {
        let (running, ended, mut ranks, mut relays) = (running, &ended, Vec::new(), Vec::new());
        for rank in 0..size {
            let (child, stdout, stderr) =
                start(rank, &flags).with_context(|| format!("cannot start rank {rank}"))?;
            ranks.push((rank, child));
            let thread = || thread::Builder::new().name("output".into());
            let relay = move || output::relay(rank, stdout, ended, io::stdout());
            relays.push(thread().spawn_scoped(scope, relay)?);
            thread()
                .spawn_scoped(scope, move || output::relay(rank, stderr, ended, io::stderr()))?;
        }
        let status = watch(ranks, &mut forwarded);
        drop(running);
        relays.into_iter().flat_map(|relay| relay.join()).collect::<io::Result<()>>()?;
        Ok(status)
    })
}

/// Returns the rank's process, and its standard output and error.
fn start(rank: u32, flags: &[String]) -> io::Result<(Child, PipeReader, PipeReader)> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("univerbs").arg("run").arg(format!("--job-rank={rank}")).args(flags);
    command.args(env::args_os().skip(2));
    let ((stdout, stdout_writer), (stderr, stderr_writer)) = (io::pipe()?, io::pipe()?);
    command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
    command.stdout(stdout_writer).stderr(stderr_writer);
    Ok((Child::spawn_in_this_group(command, &[])?, stdout, stderr))
}

fn watch(mut ranks: Vec<(u32, Child)>, forwarded: &mut Forwarded) -> u8 {
    let mut first_failure = 0;
    while !ranks.is_empty() {
        forwarded.wait().for_each(|signal| ranks.iter().for_each(|(_, it)| it.signal(signal)));
        for (rank, status) in reap(&mut ranks) {
            // After Ctrl-C every rank has its time to stop, and to say where it hangs.
            if status != 0 && first_failure == 0 && !signals::has_come() {
                hang_up(&mut ranks);
                report!("Rank {rank} has ended the job with status {status}.");
                return status;
            }
            first_failure = if first_failure == 0 { status } else { first_failure };
        }
    }
    first_failure
}

/// Takes out the ranks that have ended, and gives their statuses.
fn reap(ranks: &mut Vec<(u32, Child)>) -> Vec<(u32, u8)> {
    let mut ended = Vec::new();
    ranks.retain(|(rank, child)| {
        let status = child.try_wait().ok().flatten();
        ended.extend(status.map(|status| (*rank, shell_status(status))));
        status.is_none()
    });
    ended
}

fn hang_up(ranks: &mut Vec<(u32, Child)>) {
    ranks.iter().for_each(|(_, child)| child.signal(Signal::HUP));
    let end = Instant::now() + HANGUP_TIMEOUT;
    while !ranks.is_empty() && Instant::now() < end {
        thread::sleep(REAP_PERIOD);
        reap(ranks);
    }
    ranks.clear();
}
