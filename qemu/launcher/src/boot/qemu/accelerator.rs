//! Choosing between KVM and TCG.

use std::fs::{self, File};

use anyhow::{Context, Result, bail};

use crate::options::Accel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accelerator {
    Kvm,
    Tcg,
}

impl Accelerator {
    pub fn choose(wanted: Accel) -> Result<Self> {
        match wanted {
            Accel::Tcg => Ok(Self::Tcg),
            Accel::Auto => Ok(check_kvm().map_or(Self::Tcg, |()| Self::Kvm)),
            Accel::Kvm => match open_kvm() {
                Ok(()) => Ok(Self::Kvm),
                Err(error) => {
                    bail!("--accel kvm: {error:#}; use --accel tcg, or see `univerbs doctor`")
                }
            },
        }
    }
}

fn open_kvm() -> Result<()> {
    File::options().read(true).write(true).open("/dev/kvm").context("cannot open /dev/kvm")?;
    Ok(())
}

/// Some clouds offer a software KVM that opens, and then stops at the first SSE instruction.
pub fn cpu_can_virtualise() -> bool {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpus.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
}

/// Says why guests do not run under KVM by default, if they do not.
pub fn check_kvm() -> Result<()> {
    open_kvm()?;
    if cpu_can_virtualise() { Ok(()) } else { bail!("the CPU has neither vmx nor svm") }
}
