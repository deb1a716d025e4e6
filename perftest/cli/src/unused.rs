//! perftest's flags that have no counterpart here. Those that need hardware are refused by name.
//! The others tune something that univerbs does in only one way, and are ignored with a note.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

/// Reasons, each with its flags. A short form stands before a colon, and `=` means that the flag
/// takes a value.
type Table = &'static [(&'static str, &'static str)];

const REFUSED: Table = &[
    (
        "a guest has no GPU or device memory",
        "use_cuda= use_cuda_bus_id= use_cuda_dmabuf use_cuda_pcie_mapping use_data_direct cuda_mem_type= use_rocm= \
         use_rocm_dmabuf use_neuron= use_neuron_dmabuf use_hl= use_mlu= use_mlu_dmabuf use_opencl= \
         opencl_platform_id= use_ib_dm_dmabuf= gpu_touch= mmap= mmap-offset=",
    ),
    (
        "raw Ethernet is unsupported",
        "B:source_mac= E:dest_mac= J:dest_ip= j:source_ip= K:dest_port= k:source_port= Y:ethertype= P:client \
         v:mac_fwd G:use_rss L:hop_limit= remote_mac= local_mac= remote_ip= local_ip= remote_port= local_port= tcp \
         raw_ipv6 raw_mcast promiscuous sniffer flows= flows_burst= reply_every= vlan_en vlan_pcp= typical_pkt_size=",
    ),
    ("XRC and DC are unsupported", "log_dci_streams= log_active_dci_streams="),
    ("SRD is unsupported", "unsolicited_write"),
    (
        "a guest cannot reach the HCA's encryption and signature engines",
        "aes_xts encrypt_on_tx sig_before aes_block_size= data_enc_keys_number= kek_path= credentials_path= \
         data_enc_key_app_path= sig_offload",
    ),
    ("an end uses one port, so run a command for each", "O:dualport report-per-port"),
    ("a server needs a client, which tells it of the group", "connectionless"),
];

const IGNORED: Table = &[
    ("a guest's registered memory is always pinned", "odp"),
    ("a guest's memory is in large pages already", "use_hugepages"),
    ("memory is registered as usual", "use-null-mr tph_mem= cpu_id= ph="),
    ("relaxed ordering is never asked for", "disable_pcie_relaxed"),
    ("there is one way to post", "use_old_post_send no_lock inline_recv="),
    ("there is one way to poll", "cqe_poll= disable_dynamic_polling"),
    ("QPs are made without the vendor's extensions", "use_ooo congest_type="),
    ("payloads are zeros, or the pattern of --verify", "payload_file_path= data_validation_debug"),
    ("the ends always exchange their versions", "dont_xchg_versions"),
    ("the port tells its link layer", "force-link="),
    ("threads are placed only on request", "disable_numa"),
];

/// What is to be said of the flags that were given.
#[derive(Clone, Debug)]
pub struct Unused {
    pub refusal: Option<String>,
    pub notes: Vec<String>,
}

struct Flag {
    reason: &'static str,
    short: Option<char>,
    long: &'static str,
    takes_value: bool,
}

fn flags(table: Table) -> impl Iterator<Item = Flag> {
    table.iter().flat_map(|&(reason, flags)| {
        flags.split_whitespace().map(move |flag| {
            let (short, long) = flag.split_once(':').unwrap_or(("", flag));
            let (short, takes_value) = (short.chars().next(), long.ends_with('='));
            Flag { reason, short, long: long.trim_end_matches('='), takes_value }
        })
    })
}

impl Args for Unused {
    fn augment_args(command: Command) -> Command {
        let declare = |Flag { short, long, takes_value, .. }| {
            let action = if takes_value { ArgAction::Set } else { ArgAction::SetTrue };
            Arg::new(long).long(long).short(short).action(action).hide(true)
        };
        // A refusal is more use than a complaint that the value is missing.
        let lenient = |flag: Flag| match flag.takes_value {
            true => declare(flag).num_args(0..=1),
            false => declare(flag),
        };
        command.args(flags(REFUSED).map(lenient)).args(flags(IGNORED).map(declare))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Unused {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given =
            |flag: &Flag| matches.value_source(flag.long) == Some(ValueSource::CommandLine);
        let refusal = flags(REFUSED).find(is_given).map(|Flag { reason, short, long, .. }| {
            let short = short.map(|short| format!("-{short}, ")).unwrap_or_default();
            format!("perftest's {short}--{long} is not available: {reason}")
        });
        let note = |Flag { reason, long, .. }| format!("--{long} is ignored: {reason}");
        Ok(Self { refusal, notes: flags(IGNORED).filter(is_given).map(note).collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}
