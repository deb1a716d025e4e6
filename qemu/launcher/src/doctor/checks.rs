//! What `univerbs doctor` finds out without running a guest.

use std::io::{self, Write};

use anyhow::Result;
use univerbs_device::{Description, Device, PortAttr, PortState};
use univerbs_host_hca::{HostHca, OpenError, Provider};
use univerbs_soft_hca::SoftHca;

use crate::boot::qemu;

/// Two ends of the largest benchmark, and as much again for their queues.
const ENOUGH_LOCKED_MEMORY: u64 = 16 << 20;
const HOW_TO_GET_ACCESS: &str = "get read and write access to /dev/infiniband/*";

enum Finding {
    Fine(String),
    /// Guests run, but could do better. With the remedy.
    Warning(String, String),
    /// Something cannot run. With the remedy.
    Fault(String, String),
}
use Finding::{Fault, Fine, Warning};

/// Prints the findings, and returns whether none is a fault.
pub fn report() -> Result<bool> {
    let mut findings = vec![
        ("QEMU", check_qemu()),
        ("accelerator", check_accelerator()),
        ("libibverbs", check_library()),
    ];
    findings.extend(check_devices().into_iter().map(|finding| ("device", finding)));
    findings.extend([("locked memory", check_locked_memory()), ("cores", check_cores())]);
    let mut out = io::stdout().lock();
    for (subject, finding) in &findings {
        match finding {
            Fine(state) => writeln!(out, "ok       {subject}: {state}")?,
            Warning(state, remedy) => {
                writeln!(out, "warning  {subject}: {state}\n         remedy: {remedy}")?
            }
            Fault(state, remedy) => {
                writeln!(out, "FAULT    {subject}: {state}\n         remedy: {remedy}")?
            }
        }
    }
    Ok(!findings.iter().any(|(_, finding)| matches!(finding, Fault(..))))
}

fn check_qemu() -> Finding {
    match qemu::check_installation() {
        Ok(version) => Fine(version),
        Err(cause) => Fault(format!("{cause:#}"), qemu::HOW_TO_INSTALL.into()),
    }
}

fn check_accelerator() -> Finding {
    let Err(cause) = qemu::check_kvm() else { return Fine("KVM".into()) };
    let remedy = if qemu::cpu_can_virtualise() {
        "load the kvm module, and join the group that owns /dev/kvm"
    } else {
        "enable virtualisation in the firmware, or nested virtualisation in the hypervisor"
    };
    Warning(format!("guests run under TCG, since {cause:#}"), remedy.into())
}

fn check_library() -> Finding {
    let remedy = "install libibverbs1 and ibverbs-providers".into();
    match univerbs_host_hca::check_library() {
        Ok(()) => Fine("it loads".into()),
        Err(cause) if univerbs_host_hca::kernel_has_devices() => Fault(cause, remedy),
        Err(cause) => Warning(format!("{cause}; soft0 does without it"), remedy),
    }
}

fn check_ports(name: &str, device: &mut dyn Device) -> Vec<Finding> {
    let ports = match Description::of(device) {
        Ok(description) => description.ports,
        Err(error) => return vec![Fault(format!("{name}: {error}"), HOW_TO_GET_ACCESS.into())],
    };
    let remedy =
        "check the cable and the subnet manager, or on RoCE bring the network interface up";
    let finding = |(number, port): (u32, PortAttr)| {
        let state = format!("{name} port {number} is {}", port.state);
        if port.state == PortState::ACTIVE { Fine(state) } else { Warning(state, remedy.into()) }
    };
    (1..).zip(ports).map(finding).collect()
}

fn describe_provider(name: &str, provider: &Provider) -> Finding {
    let state = format!("{name} has the provider {}", provider.name());
    Fine(match provider.takes_host_addresses() {
        true => format!("{state}, on which memory that peers can reach is locked twice"),
        false => state,
    })
}

fn check_devices() -> Vec<Finding> {
    let (mut findings, mut has_hca) = (Vec::new(), false);
    // `check_library` reports why there is no list.
    for name in univerbs_host_hca::device_names().unwrap_or_default() {
        match HostHca::open(&name) {
            Ok(mut device) => {
                findings.push(describe_provider(&name, device.provider()));
                findings.extend(check_ports(&name, &mut device));
                has_hca = true;
            }
            Err(OpenError::Refused(reason)) => findings.push(Warning(
                format!("{name} is refused: {reason}"),
                "use an InfiniBand or RoCE device, or soft0".into(),
            )),
            Err(error) => findings
                .push(Fault(format!("cannot open {name}: {error}"), HOW_TO_GET_ACCESS.into())),
        }
    }
    findings.extend(check_ports(univerbs_soft_hca::NAME, &mut SoftHca::default()));
    if !has_hca {
        let remedy = "for a real fabric, install the HCA's driver and ibverbs-providers, or add Soft-RoCE with `rdma link add`";
        findings.push(Warning(
            "no host HCA is usable, so guests reach only each other".into(),
            remedy.into(),
        ));
    }
    findings
}

fn check_locked_memory() -> Finding {
    match crate::host::locked_memory_limit() {
        Some(limit) if limit < ENOUGH_LOCKED_MEMORY => Warning(
            format!("a host HCA can register {} KiB; soft0 is not affected", limit >> 10),
            crate::host::HOW_TO_LOCK_MORE.into(),
        ),
        Some(limit) => Fine(format!("{} MiB", limit >> 20)),
        None => Fine("unlimited".into()),
    }
}

fn check_cores() -> Finding {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => Warning(
            "one, so every post leaves the guest".into(),
            "give each guest a core, and the proxy one more".into(),
        ),
        cores => Fine(format!(
            "{cores}, for the proxy and {} at full speed",
            if cores == 2 { "one guest".into() } else { format!("{} guests", cores - 1) }
        )),
    }
}
