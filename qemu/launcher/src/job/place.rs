//! Which rank of which job this command is.

use std::env;

use anyhow::Result;
use univerbs_proxy::Rank;

use crate::usage::refuse;

const MAX_RANKS: u32 = 1 << 20;
/// The name becomes part of a socket's address.
const MAX_NAME_BYTES: usize = 64;

/// Each launcher's variables: the rank, the size, and those that tell one job from another. An
/// `mpirun` may run inside a step of Slurm, so it comes first.
const LAUNCHERS: [(&str, &str, &[&str]); 3] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["PMIX_NAMESPACE"]),
    ("PMI_RANK", "PMI_SIZE", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
];

#[derive(Clone)]
pub struct Place {
    pub rank: Rank,
    /// The same for all ranks on one host.
    pub name: String,
}

impl Place {
    pub fn new(number: u32, size: u32, name: &str) -> Result<Self> {
        if size > MAX_RANKS {
            refuse!("the job has {size} ranks; the limit is {MAX_RANKS}");
        } else if number >= size {
            refuse!("this is rank {number} of a job that has only {size}");
        }
        let name = name[..name.floor_char_boundary(MAX_NAME_BYTES)].into();
        Ok(Self { rank: Rank { number, size }, name })
    }

    /// The place that `mpirun` or `srun` has given.
    pub fn from_cluster() -> Result<Option<Self>> {
        let number = |variable| env::var(variable).ok()?.parse::<u32>().ok();
        let found = |&(rank, size, names)| Some((number(rank)?, number(size)?, names));
        let Some((rank, size, names)) = LAUNCHERS.iter().find_map(found) else { return Ok(None) };
        let names: &[&str] = names;
        let mut name: Vec<_> = names.iter().filter_map(|name| env::var(name).ok()).collect();
        if name.is_empty() {
            name.push(std::os::unix::process::parent_id().to_string());
        }
        Self::new(rank, size, &name.join(".")).map(Some)
    }
}
