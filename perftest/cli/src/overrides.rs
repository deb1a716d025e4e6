//! The flags that have no effect beside others, or on this port. Like perftest, univerbs runs
//! without them. Unlike it, univerbs always says so.

use perftest::{Kind, Transport};
use univerbs_device::{DeviceFeatures, LinkLayer, Mtu, PortAttr};

use crate::flags::Flags;
use crate::target::Target;
use crate::values::{Limiter, RateUnit};

/// One line for each flag that is not used as it was given.
#[derive(Default)]
pub struct Notes(pub Vec<String>);

impl Notes {
    pub fn add(&mut self, note: String) {
        if !self.0.contains(&note) {
            self.0.push(note);
        }
    }

    /// Takes `value` away, if it was given.
    fn ignore<T: Default + PartialEq>(&mut self, flag: &str, value: &mut T, reason: &str) {
        if std::mem::take(value) != T::default() {
            self.add(format!("{flag} is ignored: {reason}"));
        }
    }
}

/// `ignore!(notes, flags, CONDITION => REASON: field "flag", ...; ...)`
macro_rules! ignore {
    ($notes:ident, $flags:ident, $($condition:expr => $reason:literal: $($field:ident $flag:literal),+;)+) => {$(
        if $condition {
            $($notes.ignore($flag, &mut $flags.$field, $reason);)+
        }
    )+};
}

/// Leaves in `flags` only what takes effect.
pub fn apply(kind: Kind, flags: &mut Flags, target: &Target<'_>, port: &PortAttr) -> Notes {
    let mut notes = Notes(flags.unused.notes.clone());
    override_work(kind, flags, &mut notes);
    override_roles(flags, &mut notes);
    override_path(flags, target, port, &mut notes);
    override_rate(kind, flags, target, &mut notes);
    override_report(kind, flags, target, &mut notes);
    notes
}

fn override_work(kind: Kind, flags: &mut Flags, notes: &mut Notes) {
    ignore! { notes, flags,
        flags.run_infinitely => "--run_infinitely measures one size, all the time": all "-a", margin "-f";
        flags.all => "-a runs every size": size "-s";
        flags.is_timed() => "the run is timed, and not counted": iters "-n";
        !flags.is_timed() => "only -D has a margin": margin "-f";
        kind == Kind::Latency => "it is only for `univerbs bw`":
            cq_mod "-Q", mr_per_qp "--mr_per_qp", perform_warm_up "--perform_warm_up";
        flags.is_two_sided() => "each message would need a receive": perform_warm_up "--perform_warm_up";
        !flags.is_two_sided() && flags.rx_depth > Some(1) => "a WRITE takes no receive without --write_with_imm":
            rx_depth "-r";
        flags.post_list == Some(0) => "a list has at least one request": post_list "-l 0";
        flags.recv_post_list > Some(1) => "the receives of each poll are posted again as one list":
            recv_post_list "--recv_post_list";
        true => "a guest has one interrupt": vector "-X";
        !flags.mcg => "only -g has a group": mgid "-M";
    }
    if flags.mcg && flags.connection.is_some_and(|transport| transport != Transport::Ud) {
        notes.add("-c is changed to UD: only that has multicast".into());
    }
    if flags.data_validation {
        flags.verify = true;
        notes.add(
            "--data_validation is changed to --verify, which needs univerbs at both ends".into(),
        );
    }
}

fn override_roles(flags: &mut Flags, notes: &mut Notes) {
    let is_one_guest = !flags.has_remote_peer() && flags.guests != Some(2);
    flags.comm_rdma_cm &= !flags.rdma_cm;
    ignore! { notes, flags,
        is_one_guest => "both ends are in one guest, so no keys travel": comm_rdma_cm "-z";
        !flags.has_remote_peer() && !flags.rdma_cm && !flags.comm_rdma_cm => "both ends are in this command":
            port "-p", bind_source_ip "--bind_source_ip", ipv6_addr "--ipv6-addr";
        flags.bind.is_some() => "--bind gives the address": bind_source_ip "--bind_source_ip";
    }
    if flags.host.is_none() && flags.bind.is_none() {
        flags.bind = flags.bind_source_ip.take().map(|address| address.to_string());
    }
}

fn override_path(flags: &mut Flags, target: &Target<'_>, port: &PortAttr, notes: &mut Notes) {
    let (device, is_infiniband) =
        (&target.description.device, port.link_layer == LinkLayer::INFINIBAND);
    let always_has_grh = !is_infiniband || device.features.contains(DeviceFeatures::GRH_REQUIRED);
    ignore! { notes, flags,
        flags.rdma_cm => "with -R the route gives the path":
            gid_index "-x", mtu "-m", sl "-S", pkey_index "--pkey_index", dlid "--dlid",
            flow_label "--flow_label", ipv6 "--ipv6";
        flags.rdma_cm => "with -R, -T gives the traffic class": tclass "--tclass";
        flags.transport() != Transport::Rc => "only RC is acknowledged, and sent again":
            qp_timeout "-u", retry_count "--retry_count";
        !always_has_grh && flags.gid_index.is_none() && !flags.mcg =>
            "it is a field of the GRH, which InfiniBand sends only with -x":
            tclass "--tclass", flow_label "--flow_label";
        !is_infiniband || flags.mcg => "the peer is not addressed by its LID": dlid "--dlid";
        is_infiniband || flags.gid_index.is_some() => "it only guides the choice of a GID on RoCE": ipv6 "--ipv6";
    }
    let (name, most) = (device.name(), port.active_mtu.bytes());
    if let Some(mtu) = flags.mtu.take_if(|mtu| Mtu::from_bytes(*mtu).is_none()) {
        notes.add(format!("-m {mtu} is ignored: an MTU is 256, 512, 1024, 2048 or 4096"));
    } else if let Some(mtu) = flags.mtu.filter(|&mtu| mtu > most) {
        flags.mtu = Some(most);
        notes.add(format!("-m {mtu} is lowered to {most}, the MTU of {name}"));
    }
    let entries = port.pkey_table_len;
    if let Some(index) = flags.pkey_index.take_if(|index| *index >= entries) {
        notes.add(format!(
            "--pkey_index {index} is changed to 0: the P_Key table of {name} has {entries} entries"
        ));
    }
}

fn override_rate(kind: Kind, flags: &mut Flags, target: &Target<'_>, notes: &mut Notes) {
    let in_hardware = flags.limiter() == Some(Limiter::Hw);
    ignore! { notes, flags,
        flags.rate_limit.is_none() => "there is no --rate_limit":
            rate_limit_type "--rate_limit_type", rate_units "--rate_units", burst_size "--burst_size";
        in_hardware && flags.rate_units == Some(RateUnit::Mebibytes) => "a hardware limit is in Gbit/s":
            rate_units "--rate_units M";
        in_hardware && target.has_rate_limiter() => "only the SW limiter has bursts": burst_size "--burst_size";
        kind == Kind::Latency && !target.has_rate_limiter() => "the device has no rate limiter":
            rate_limit "--rate_limit", burst_size "--burst_size";
    }
    if in_hardware && flags.rate_limit.is_some() && !target.has_rate_limiter() {
        flags.rate_limit_type = Some(Limiter::Sw);
        let device = target.description.device.name();
        notes.add(format!("--rate_limit_type is changed to SW: {device} has no hardware limiter"));
    }
}

fn override_report(kind: Kind, flags: &mut Flags, target: &Target<'_>, notes: &mut Notes) {
    ignore! { notes, flags,
        kind == Kind::Latency => "it is only for `univerbs bw`":
            limit_bw "--limit_bw", limit_msgrate "--limit_msgrate";
        !flags.bidirectional => "only -b has two directions": report_both "--report-both";
        flags.is_timed() => "samples are listed only with -n, and not with -D":
            report_histogram "-H", report_unsorted "-U";
        !flags.is_timed() => "the use of the processors is measured only with -D": cpu_util "--cpu_util";
        flags.output.is_some() => "--output prints one figure":
            report_both "--report-both", cpu_util "--cpu_util", report_histogram "-H", report_unsorted "-U";
        flags.csv => "--csv has no place for samples; use --json": report_histogram "-H", report_unsorted "-U";
        !flags.prints_text() => "the fields of --json and --csv are in microseconds": report_cycles "-C";
        target.is_soft => "soft0 has no counters": report_counters "-W";
    }
    // It stays set, because a stock peer of 26.01 compares it, and -w and --out_json follow it.
    if flags.report_gbits && kind == Kind::Latency {
        notes.add("--report_gbits is ignored: it is only for `univerbs bw`".into());
    } else if flags.report_gbits && !flags.prints_text() {
        notes.add(
            "--report_gbits does not change the fields of --json and --csv, which are in MiB/s"
                .into(),
        );
    }
}
