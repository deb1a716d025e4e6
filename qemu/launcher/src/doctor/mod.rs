//! `univerbs doctor`. `checks` looks at the machine, and `trial` runs guests on one device.

mod checks;
mod trial;

use anyhow::Result;
use clap::Args;

use crate::options::GuestKind;

#[derive(Args)]
pub struct Flags {
    /// Also run the conformance suite and verified benchmarks on a device, and print a report
    #[arg(long)]
    test: bool,

    /// The device to test [default: the first active host HCA, else soft0]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME", requires = "test")]
    device: Option<String>,

    /// What runs the tests
    #[arg(long, value_enum, default_value = "qemu", requires = "test")]
    guest: GuestKind,
}

pub fn main(flags: &Flags) -> Result<u8> {
    let mut is_well = checks::report()?;
    if flags.test {
        is_well &= trial::report(flags.device.as_deref(), flags.guest)?;
    }
    Ok((!is_well).into())
}
