//! The ranges of attributes. Providers index tables with some, and shift others into a descriptor
//! without a mask.

use univerbs_device::{AddressAttr, Error, Mtu, QpAttr, QpAttrMask, QpState, Result};

/// QP numbers and packet sequence numbers have 24 bits.
const MAX_24_BITS: u32 = 0xff_ffff;
/// `IBV_RATE_1200_GBPS`
const MAX_RATE: u32 = 24;

#[derive(Default)]
pub struct Limits {
    /// From port 1 on.
    pub ports: Vec<PortLimits>,
    pub max_qp_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
}

/// What does not change while a port exists.
pub struct PortLimits {
    pub gid_table_len: u32,
    pub pkey_table_len: u32,
    pub requires_grh: bool,
}

pub fn at_most(name: &str, value: impl Into<u32>, most: u32) -> Result<()> {
    match value.into() {
        value if value <= most => Ok(()),
        value => Err(Error::invalid(format!("{name} is {value}, and at most {most}"))),
    }
}

pub fn in_table(name: &str, index: impl Into<u32>, length: u32) -> Result<()> {
    match index.into() {
        index if index < length => Ok(()),
        index => {
            Err(Error::invalid(format!("{name} is {index}, and the table has {length} entries")))
        }
    }
}

impl Limits {
    pub fn port(&self, port: u8) -> Result<&PortLimits> {
        self.ports.get(usize::from(port).wrapping_sub(1)).ok_or_else(|| {
            let count = self.ports.len();
            Error::invalid(format!("the device has no port {port}: its ports are 1 to {count}"))
        })
    }

    /// `address`, with zeros in the fields that have a range but do not apply.
    pub fn check_address(&self, address: &AddressAttr) -> Result<AddressAttr> {
        let AddressAttr { sl, src_path_bits, static_rate, port, .. } = *address;
        let limits = self.port(port)?;
        at_most("sl", sl, 15)?;
        at_most("src_path_bits", src_path_bits, 127)?;
        at_most("static_rate", static_rate, MAX_RATE)?;
        if address.is_global != 0 {
            in_table("sgid_index", address.sgid_index, limits.gid_table_len)?;
            at_most("flow_label", address.flow_label, 0xf_ffff)?;
            Ok(*address)
        } else if limits.requires_grh {
            let hint = format!("port {port} requires a GRH: set is_global, and the peer's GID");
            Err(Error::invalid(hint))
        } else {
            Ok(AddressAttr { sgid_index: 0, flow_label: 0, ..*address })
        }
    }

    /// The fields of `attr` that `mask` names, with zeros in the others.
    pub fn check_qp(&self, attr: &QpAttr, mask: QpAttrMask) -> Result<QpAttr> {
        // A QP's own port need not be in `attr`. The ports of a device have tables of one size.
        let pkeys = self.ports.iter().map(|port| port.pkey_table_len).min().unwrap_or(0);
        let last_state = QpState::ERROR.0.into();
        let mut checked = QpAttr::default();
        macro_rules! take {
            ($($flag:ident => $field:ident $(if $check:expr)?;)*) => {$(
                if mask.contains(QpAttrMask::$flag) {
                    $($check?;)?
                    checked.$field = attr.$field;
                }
            )*};
        }
        take! {
            STATE => state if at_most("the state", attr.state.0, last_state);
            CURRENT_STATE => current_state if at_most("current_state", attr.current_state.0, last_state);
            NOTIFY_SQ_DRAINED => notify_sq_drained;
            ACCESS => access;
            PKEY_INDEX => pkey_index if in_table("pkey_index", attr.pkey_index, pkeys);
            PORT => port if self.port(attr.port);
            QKEY => qkey;
            PATH_MTU => path_mtu if check_mtu(attr.path_mtu);
            TIMEOUT => timeout if at_most("timeout", attr.timeout, 31);
            RETRY_COUNT => retry_count if at_most("retry_count", attr.retry_count, 7);
            RNR_RETRY => rnr_retry if at_most("rnr_retry", attr.rnr_retry, 7);
            RQ_PSN => rq_psn;
            MAX_RD_ATOMIC => max_rd_atomic
                if at_most("max_rd_atomic", attr.max_rd_atomic, self.max_qp_init_rd_atom);
            MIN_RNR_TIMER => min_rnr_timer if at_most("min_rnr_timer", attr.min_rnr_timer, 31);
            SQ_PSN => sq_psn;
            MAX_DEST_RD_ATOMIC => max_dest_rd_atomic
                if at_most("max_dest_rd_atomic", attr.max_dest_rd_atomic, self.max_qp_rd_atom);
            DEST_QPN => dest_qpn if at_most("dest_qpn", attr.dest_qpn, MAX_24_BITS);
        }
        if mask.contains(QpAttrMask::ADDRESS) {
            checked.address = self.check_address(&attr.address)?;
        }
        // Linux cuts sequence numbers too, and programs count on that.
        checked.rq_psn &= MAX_24_BITS;
        checked.sq_psn &= MAX_24_BITS;
        checked.notify_sq_drained = checked.notify_sq_drained.min(1);
        Ok(checked)
    }
}

fn check_mtu(mtu: Mtu) -> Result<()> {
    if mtu.bytes() == 0 {
        return Err(Error::invalid(format!(
            "path_mtu is code {}, and the codes are 1 to 5",
            mtu.0
        )));
    }
    Ok(())
}
