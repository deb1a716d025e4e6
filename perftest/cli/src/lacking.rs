//! perftest's flags that univerbs lacks. Each is refused by name, with the reason.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

/// Reasons, each with its flags. A short form stands before a colon.
const LACKING: &[(&str, &str)] = &[
    (
        "a guest has no GPU or device memory",
        "use_cuda use_cuda_bus_id use_cuda_dmabuf use_rocm use_neuron use_hl use_mlu use_opencl mmap mmap-offset",
    ),
    (
        "raw Ethernet is unsupported",
        "B:source_mac E:dest_mac J:dest_ip j:source_ip K:dest_port k:source_port Y:ethertype P:client v:mac_fwd \
         G:use_rss L:hop_limit remote_mac local_mac remote_ip local_ip remote_port local_port tcp raw_ipv6 raw_mcast \
         promiscuous flows flows_burst reply_every vlan_en vlan_pcp typical_pkt_size",
    ),
    ("XRC and DC are unsupported", "log_dci_streams log_active_dci_streams"),
    (
        "encryption offload is unsupported",
        "aes_xts encrypt_on_tx sig_before aes_block_size data_enc_keys_number kek_path credentials_path data_enc_key_app_path",
    ),
    ("an end uses one port", "O:dualport report-per-port"),
    ("a guest's memory is pinned, and in large pages already", "odp use_hugepages"),
    (
        "there is one way to post",
        "use_old_post_send recv_post_list inline_recv write_with_imm disable_pcie_relaxed",
    ),
    (
        "univerbs has no such setting",
        "z:comm_rdma_cm com_rdma_cm T:tos X:vector M:MGID W:report-counters dlid dont_xchg_versions force-link \
         ipv6 ipv6-addr flow_label wait_destroy bind_source_ip",
    ),
];

/// The refusal of the first such flag that was given.
#[derive(Clone, Debug)]
pub struct Lacking(pub Option<String>);

fn flags() -> impl Iterator<Item = (&'static str, Option<char>, &'static str)> {
    LACKING.iter().flat_map(|&(reason, flags)| {
        flags.split_whitespace().map(move |flag| match flag.split_once(':') {
            Some((short, long)) => (reason, short.chars().next(), long),
            None => (reason, None, flag),
        })
    })
}

impl Args for Lacking {
    fn augment_args(command: Command) -> Command {
        let declare = |(_, short, long)| {
            Arg::new(long)
                .long(long)
                .short(short)
                .num_args(0..=1)
                .action(ArgAction::Append)
                .hide(true)
        };
        command.args(flags().map(declare))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Lacking {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = flags()
            .find(|(_, _, long)| matches.value_source(long) == Some(ValueSource::CommandLine));
        Ok(Self(given.map(|(reason, short, long)| {
            let short = short.map(|short| format!("-{short}, ")).unwrap_or_default();
            format!("perftest's {short}--{long} is not available: {reason}")
        })))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}
