//! Jobs: guests that are started together, and know each other.
//!
//! Every rank is one `univerbs run`. Either a cluster's launcher starts those, or `launch` does for
//! `--guests`. Each learns its `place`, and joins the `meeting` that rank 0 holds. There it also
//! learns the `addresses` that its guest may connect to.

mod addresses;
mod launch;
mod meeting;
mod output;
mod place;

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use clap::{Args, value_parser};
use univerbs_proxy::{Grant, MAX_GUESTS, Rank};

pub use self::launch::launch;
use self::meeting::Meeting;
use self::place::Place;
use crate::options::Options;
use crate::stderr::report;
use crate::usage::refuse;

#[derive(Args)]
#[group(id = "job")]
pub struct Flags {
    /// Start a job of this many guests on one proxy, up to 256
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_GUESTS as i64))]
    guests: Option<u32>,

    /// Under srun or mpirun on several hosts: where the ranks meet, on the host of rank 0
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "guests")]
    rendezvous: Option<String>,

    /// Be this rank of `--guests`. Only `launch` says so.
    #[arg(long, hide = true, requires = "guests", requires = "job_name")]
    job_rank: Option<u32>,
    #[arg(long, hide = true)]
    job_name: Option<String>,
    #[arg(long, hide = true, requires = "job_rank")]
    job_proxy: Option<PathBuf>,
}

/// What a guest gets as a rank of a job.
pub struct Membership {
    pub rank: Rank,
    pub name: String,
    /// Leads to the job's meetings.
    pub stream: OwnedFd,
    pub grants: Vec<Grant>,
}

impl Flags {
    /// The size of the job that this command has to launch.
    pub fn guests_to_launch(&self) -> Option<u32> {
        self.guests.filter(|_| self.job_rank.is_none())
    }

    /// Whether this command is a rank of `--guests` other than the first.
    pub fn is_later_rank(&self) -> bool {
        self.job_rank.is_some_and(|rank| rank > 0)
    }

    /// For a rank of `--guests`: leads to the job's proxy, and leaves this rank's share of `--pin`.
    pub fn adjust(&self, options: &mut Options) {
        if let (Some(rank), Some(size)) = (self.job_rank, self.guests) {
            options.proxy = self.job_proxy.clone().or(options.proxy.take());
            options.pin = options.pin.take().map(|pin| pin.of_guest(rank as usize, size as usize));
        }
    }

    /// Joins the job that this command is a rank of, if it is one.
    pub fn join(&self, device: &str) -> Result<Option<Membership>> {
        let place = match (self.job_rank, self.guests, &self.job_name) {
            (Some(number), Some(size), Some(name)) => Some(Place::new(number, size, name)?),
            _ => Place::from_cluster()?,
        };
        let Some(place) = place else {
            if self.rendezvous.is_some() {
                refuse!("--rendezvous needs a rank: start this command with srun or mpirun");
            }
            return Ok(None);
        };
        let (Place { rank, name }, address) = (place.clone(), addresses::of_device(device));
        let (ours, stream) = UnixStream::pair()?;
        let meeting = Meeting::new(place, self.rendezvous.as_deref(), address)?;
        let addresses: Vec<Option<IpAddr>> = if self.guests.is_some() || self.rendezvous.is_some() {
            meeting.join(ours)?
        } else {
            // The other ranks may be other programs, or on other hosts. That matters only to a guest
            // that wants to meet them, so it starts at once.
            thread::Builder::new().name("meeting".into()).spawn(move || {
                let copy = ours.try_clone();
                if let (Err(error), Ok(guest)) = (meeting.join(ours), copy)
                    && meeting::has_waiting_guest(&guest)
                {
                    report!("univerbs: {error:#}");
                }
            })?;
            let is_known = |other| other == rank.number || device == univerbs_soft_hca::NAME;
            (0..rank.size).map(|other| address.filter(|_| is_known(other))).collect()
        };
        let grants = addresses::grants(rank.number, &addresses);
        Ok(Some(Membership { rank, name, stream: stream.into(), grants }))
    }
}

impl Membership {
    /// What a Linux program finds in its environment.
    pub fn variables(&self) -> [(String, String); 2] {
        [("UNIVERBS_RANK", self.rank.number), ("UNIVERBS_SIZE", self.rank.size)]
            .map(|(name, value)| (name.into(), value.to_string()))
    }
}
