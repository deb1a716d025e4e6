//! Booting guests, and watching them to their end.

mod backtrace;
mod child;
mod console;
mod exit_trailer;
mod guest;
mod image;
mod job_control;
mod output;
pub mod qemu;
mod ram;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use self::child::{Child, trap_at_start};
pub use self::guest::Plan;
use self::guest::{Attached, Guest};
pub use self::image::Image;
use self::image::Kernel;
use self::job_control::Job;
pub use self::output::OutputSink;
use self::qemu::Accelerator;
pub use self::ram::ram_file;
use crate::host::Host;
use crate::options::{Accel, GuestKind, Options};
use crate::stderr::report;
use crate::usage::refuse;
use crate::{gdb, pin, signals};

/// The status after Ctrl-C, as a shell would report it.
pub const INTERRUPTED: u8 = 130;
/// How long guests have to report what they measured after Ctrl-C.
const GRACE: Duration = Duration::from_secs(5);
/// How long after Ctrl-C a command ends at the latest. That leaves time for backtraces.
pub const LONGEST_STOP: Duration = Duration::from_secs(8);
const TICK: Duration = Duration::from_secs(1);

/// The accelerator that the options choose. A process guest has none.
pub fn accelerator(options: &Options) -> Result<Option<Accelerator>> {
    match options.guest {
        GuestKind::Qemu => Accelerator::choose(options.accel).map(Some),
        GuestKind::Process if options.accel == Accel::Auto => Ok(None),
        GuestKind::Process => refuse!("--accel is for QEMU, and --guest process runs without it"),
    }
}

/// Runs `image` once for each plan, and returns the first status that is not zero.
pub fn run(
    options: &Options,
    host: Host,
    image: &Image,
    plans: Vec<Plan>,
    output: &mut dyn OutputSink,
) -> Result<u8> {
    let (accelerator, sources) = (accelerator(options)?, options.preload.sources()?);
    let (proxy, count) = (pin::proxy(options, || host.start())?, plans.len());
    let tick = if plans.iter().any(|plan| plan.gdb.is_some()) { gdb::LOOK_PERIOD } else { TICK };
    let attach = |plan| Attached::new(options, image, plan, proxy.connect()?);
    let attached = plans.into_iter().map(attach).collect::<Result<Vec<_>>>()?;
    sources.fill(&attached.iter().map(|guest| &guest.attachment).collect::<Vec<_>>())?;

    let (signal, job) = (signals::watch(LONGEST_STOP)?, Job::new()?);
    let boot = |(index, guest): (_, Attached)| {
        pin::guest(options, index, count, || guest.boot(index, accelerator, image, &job))
    };
    let mut guests = attached.into_iter().enumerate().map(boot).collect::<Result<Vec<_>>>()?;
    guests.iter().for_each(|guest| output.started(guest.process_id()));
    let (mut status, mut grace_end) = (0, None::<Instant>);
    while !guests.is_empty() {
        let timeout = grace_end.map_or(tick, |end| tick.min(end - Instant::now()));
        if !wait(&guests, grace_end.is_none().then(|| signal.as_fd()), timeout)? {
            output.tick();
        }
        if grace_end.is_none() && signals::has_come() {
            grace_end = Some(Instant::now() + GRACE);
            guests.iter().for_each(Guest::request_stop);
        }
        for index in (0..guests.len()).rev() {
            if let Some(ended_with) = guests[index].poll(image, output)? {
                // Dropping it closes its streams, so that its peer does not wait in vain.
                guests.remove(index);
                status = if status == 0 { ended_with } else { status };
            }
        }
        if !guests.is_empty() && grace_end.is_some_and(|end| end <= Instant::now()) {
            report!("The guest has not stopped within {GRACE:?}, and is killed.");
            if image.kernel == Kernel::HermitApp {
                let _ = print_backtraces(&mut guests, image, output);
            }
            guests.clear();
            signals::die();
        }
    }
    Ok(if grace_end.is_some() && status == 0 { INTERRUPTED } else { status })
}

/// Waits until a guest needs a poll, or `other` is readable. Returns false after `timeout`.
fn wait(guests: &[Guest], other: Option<BorrowedFd<'_>>, timeout: Duration) -> Result<bool> {
    let sources = guests.iter().flat_map(Guest::sources).chain(other);
    let mut sources: Vec<_> =
        sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let timeout = Timespec::try_from(timeout)?;
    Ok(rustix::io::retry_on_intr(|| poll(&mut sources, Some(&timeout)))? > 0)
}

/// Shows where each thread of the guests hangs. Nothing tells how many there are, so it ends when
/// they fall silent.
fn print_backtraces(
    guests: &mut [Guest],
    image: &Image,
    output: &mut dyn OutputSink,
) -> Result<()> {
    guests.iter().for_each(Guest::request_backtraces);
    while wait(guests, None, TICK)? {
        guests.iter_mut().try_for_each(|guest| guest.poll(image, output).map(drop))?;
    }
    Ok(())
}
