//! Finding devices, and `univerbs devices`.

use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};
use univerbs_device::{Description, Device, Gid, GuestId, PortState};
use univerbs_host_hca::{HostHca, OpenError};
use univerbs_soft_hca::{NAME as SOFT, SoftHca};

use crate::usage::refuse;

#[derive(Args)]
pub struct Flags {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

/// The device called `name`, or else the first host HCA that can be driven and has an active port,
/// or else soft0.
pub fn open(name: Option<&str>) -> Result<Box<dyn Device>> {
    match name {
        None => Ok(first_active().unwrap_or_else(|| Box::new(SoftHca::default()))),
        Some(SOFT) => Ok(Box::new(SoftHca::default())),
        Some(name) => {
            let names = names()?;
            if !names.iter().any(|known| known == name) {
                refuse!("there is no device {name:?}: the devices are {}", names.join(", "));
            }
            match HostHca::open(name) {
                Err(OpenError::Refused(reason)) => {
                    refuse!("{name} is refused: {reason}. `univerbs devices` lists the others")
                }
                opened => Ok(Box::new(opened.with_context(|| format!("cannot open {name}"))?)),
            }
        }
    }
}

pub fn names() -> Result<Vec<String>> {
    let mut names = univerbs_host_hca::device_names().context("cannot list the host's devices")?;
    names.push(SOFT.into());
    Ok(names)
}

fn first_active() -> Option<Box<dyn Device>> {
    let names = univerbs_host_hca::device_names()
        .inspect_err(|error| crate::stderr::report!("warning: using {SOFT}: {error}"))
        .ok()?;
    names.iter().find_map(|name| {
        let mut device = match HostHca::open(name) {
            Ok(device) => device,
            Err(OpenError::Refused(_)) => return None,
            Err(error) => {
                crate::stderr::report!("warning: skipping {name}: {error}");
                return None;
            }
        };
        let active = Description::of(&mut device)
            .ok()?
            .ports
            .iter()
            .any(|port| port.state == PortState::ACTIVE);
        active.then(|| Box::new(device) as _)
    })
}

fn describe(device: &mut dyn Device, default: &str) -> Result<Value> {
    let Description { device: attr, ports, .. } = Description::of(device)?;
    let context = device.open(GuestId(0))?;
    let ports = (1..).zip(ports).map(|(number, port)| {
        let entries = (0..port.gid_table_len.min(256)).filter_map(|index| Some((index, device.query_gid(context, number, index).ok()?)));
        let gids: Vec<_> = (entries.filter(|(_, entry)| entry.gid != Gid::default()))
            .map(|(index, entry)| json!({"index": index, "gid": entry.gid.to_string(), "type": entry.kind.phrase()}))
            .collect();
        json!({
            "port": number, "state": port.state.phrase(), "link_layer": port.link_layer.phrase(),
            "mtu": port.active_mtu.bytes(), "lid": port.lid, "gids": gids,
        })
    });
    let described = json!({"name": attr.name(), "default": attr.name() == default, "ports": ports.collect::<Vec<_>>()});
    device.close(context);
    Ok(described)
}

fn describe_by_name(name: &str, default: &str) -> Result<Value> {
    if name == SOFT {
        return describe(&mut SoftHca::default(), default);
    }
    match HostHca::open(name) {
        Ok(mut device) => {
            let mut described = describe(&mut device, default)?;
            described["provider"] = device.provider().name().into();
            Ok(described)
        }
        Err(OpenError::Refused(reason)) => {
            Ok(json!({"name": name, "default": false, "ports": [], "refused": reason}))
        }
        Err(error) => Err(error).with_context(|| format!("cannot open {name}")),
    }
}

pub fn main(flags: &Flags) -> Result<()> {
    let default = open(None)?.describe();
    let devices = names()?.into_iter().map(|name| describe_by_name(&name, default.name()));
    let (devices, mut out) = (devices.collect::<Result<Vec<_>>>()?, io::stdout().lock());
    if flags.json {
        return Ok(writeln!(out, "{:#}", json!({"devices": devices}))?);
    }
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    for device in devices {
        writeln!(
            out,
            "{}{}",
            text(&device["name"]),
            if device["default"] == true { " (default)" } else { "" }
        )?;
        if let Some(reason) = device["refused"].as_str() {
            writeln!(out, "  refused: {reason}")?;
        }
        for port in list(&device["ports"]) {
            let (state, link) = (text(&port["state"]), text(&port["link_layer"]));
            writeln!(
                out,
                "  port {}: {state}, {link}, MTU {}, LID {}",
                port["port"], port["mtu"], port["lid"]
            )?;
            for gid in list(&port["gids"]) {
                writeln!(
                    out,
                    "    GID {}: {} ({})",
                    gid["index"],
                    text(&gid["gid"]),
                    text(&gid["type"])
                )?;
            }
        }
    }
    Ok(())
}
