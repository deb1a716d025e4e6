//! Booting guests, and watching them to their end.

mod child;
mod console;
mod exit_trailer;
mod guest;
mod image;
mod job_control;
mod output;
pub mod qemu;
mod ram;

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use self::child::Child;
pub use self::guest::Plan;
use self::guest::{Attached, Guest};
pub use self::image::Image;
use self::job_control::Job;
pub use self::output::OutputSink;
use self::qemu::Accelerator;
pub use self::ram::ram_file;
use crate::host::Host;
use crate::options::{Accel, GuestKind, Options};
use crate::usage::refuse;
use crate::{pin, signals};

/// The status after Ctrl-C, as a shell would report it.
pub const INTERRUPTED: u8 = 130;
/// How long guests have to report what they measured after Ctrl-C.
const GRACE: Duration = Duration::from_secs(5);
const TICK: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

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
    let attach = |plan| Attached::new(options, image, plan, proxy.connect()?);
    let attached = plans.into_iter().map(attach).collect::<Result<Vec<_>>>()?;
    sources.fill(&attached.iter().map(|guest| &guest.attachment).collect::<Vec<_>>())?;

    let (signal, job) = (signals::watch(GRACE)?, Job::new()?);
    let boot = |(index, guest): (_, Attached)| {
        pin::guest(options, index, count, || guest.boot(index, accelerator, image, &job))
    };
    let mut guests = attached.into_iter().enumerate().map(boot).collect::<Result<Vec<_>>>()?;
    guests.iter().for_each(|guest| output.started(guest.process_id()));
    let (mut status, mut interrupted) = (0, false);
    while !guests.is_empty() {
        let sources =
            guests.iter().flat_map(Guest::sources).chain((!interrupted).then(|| signal.as_fd()));
        let mut sources: Vec<_> =
            sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        if rustix::io::retry_on_intr(|| poll(&mut sources, Some(&TICK)))? == 0 {
            output.tick();
        }
        if !interrupted && sources.last().is_some_and(|signal| !signal.revents().is_empty()) {
            interrupted = true;
            guests.iter().for_each(Guest::request_stop);
        }
        for index in (0..guests.len()).rev() {
            if let Some(ended_with) = guests[index].poll(output)? {
                // Dropping it closes its streams, so that its peer does not wait in vain.
                guests.remove(index);
                status = if status == 0 { ended_with } else { status };
            }
        }
    }
    Ok(if interrupted && status == 0 { INTERRUPTED } else { status })
}
