//! The device's limits, and each guest's port.

use univerbs_device::{
    AddressAttr, DeviceAttr, DeviceFeatures, Error, Gid, GuestId, LinkLayer, Mtu, PortAttr,
    PortState, Result,
};

/// Packet sequence numbers have 24 bits.
pub const PSN_MASK: u32 = 0xff_ffff;
pub const MAX_MESSAGE_BYTES: u64 = 1 << 31;
pub const MAX_SGE: usize = 32;
pub const MAX_OBJECTS: u32 = 1 << 20;
pub const MAX_RD_ATOMIC: u8 = 128;
/// Of one guest. Groups cost only memory, so no guest's take anything from another.
pub const MAX_GROUPS: usize = 8192;
/// A message to a group is delivered in one go, so its size bounds how long others wait.
pub const MAX_GROUP_MEMBERS: usize = 256;
/// What a guest can still add to a group that others have filled.
pub const MEMBERS_OF_EACH_GUEST: usize = 4;
pub const MTU: Mtu = Mtu::B4096;
/// The default partition, and one more.
pub const PKEYS: [u16; 2] = [0xffff, 0x8001];
pub const FIRST_MULTICAST_LID: u16 = 0xc000;
/// Each port answers to four LIDs.
const LMC: u8 = 2;
/// Locally administered, so it is nobody's vendor prefix.
const GUID_BASE: u64 = 0x0275_7662_0000_0000;
const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

pub fn describe() -> DeviceAttr {
    let padded =
        |text: &str| std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0));
    DeviceAttr {
        name: padded(crate::NAME),
        firmware: padded(env!("CARGO_PKG_VERSION")),
        node_guid: GUID_BASE,
        vendor_id: (GUID_BASE >> 40) as u32,
        max_mr_size: u64::MAX,
        features: DeviceFeatures::ATOMICS
            | DeviceFeatures::MEMORY_WINDOWS
            | DeviceFeatures::TYPE_1_WINDOWS
            | DeviceFeatures::WAKES_MEMORY_WATCHERS
            | DeviceFeatures::LAST_BYTE_LAST,
        max_qp: MAX_OBJECTS,
        max_qp_wr: 1 << 15,
        max_sge: MAX_SGE as u32,
        max_sge_rd: MAX_SGE as u32,
        max_cq: MAX_OBJECTS,
        max_cqe: (1 << 22) - 1,
        max_mr: MAX_OBJECTS,
        max_pd: MAX_OBJECTS,
        max_qp_rd_atom: MAX_RD_ATOMIC.into(),
        max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
        max_mw: MAX_OBJECTS,
        max_mcast_grp: MAX_GROUPS as u32,
        max_mcast_qp_attach: MAX_GROUP_MEMBERS as u32,
        max_ah: MAX_OBJECTS,
        max_srq: MAX_OBJECTS,
        max_srq_wr: 1 << 15,
        max_srq_sge: MAX_SGE as u32,
        port_count: 1,
        ..DeviceAttr::default()
    }
}

pub fn attr(guest: GuestId) -> PortAttr {
    PortAttr {
        max_message_size: MAX_MESSAGE_BYTES as u32,
        gid_table_len: 1,
        pkey_table_len: PKEYS.len() as u16,
        lid: lid(guest),
        sm_lid: 1,
        state: PortState::ACTIVE,
        max_mtu: MTU,
        active_mtu: MTU,
        link_layer: LinkLayer::INFINIBAND,
        lmc: LMC,
        subnet_timeout: 18,
        // 4X EDR, and LinkUp.
        active_width: 2,
        active_speed: 32,
        physical_state: 5,
        has_paths: 0,
    }
}

#[inline(always)]
pub fn lid(guest: GuestId) -> u16 {
    (guest.0 as u16 + 1) << LMC
}

#[inline(always)]
pub fn path_bits(lid: u16) -> u8 {
    (lid % (1 << LMC)) as u8
}

pub fn gid(guest: GuestId) -> Gid {
    Gid((LINK_LOCAL_PREFIX | u128::from(GUID_BASE | u64::from(lid(guest)))).to_be_bytes())
}

/// The guest whose port `address` leads to, if it leads to any.
pub fn guest_at(address: &AddressAttr) -> Option<GuestId> {
    let guest = GuestId(u32::from(address.dlid >> LMC).checked_sub(1)?);
    let unicast = address.dlid < FIRST_MULTICAST_LID;
    (unicast && (address.is_global == 0 || address.dgid == gid(guest))).then_some(guest)
}

pub fn check_address(address: &AddressAttr) -> Result<()> {
    check_port(address.port)?;
    if address.is_global != 0 && address.sgid_index != 0 {
        return Err(Error::invalid(format!(
            "sgid_index is {}, and soft0 has only GID 0",
            address.sgid_index
        )));
    }
    check_range("sl", address.sl.into(), 15)?;
    check_range("src_path_bits", address.src_path_bits.into(), (1 << LMC) - 1)
}

pub fn check_port(port: u8) -> Result<()> {
    if port == 1 {
        Ok(())
    } else {
        Err(Error::invalid(format!("soft0 has no port {port}: its port is 1")))
    }
}

pub fn check_range(name: &str, value: u32, most: u32) -> Result<()> {
    if value <= most {
        Ok(())
    } else {
        Err(Error::invalid(format!("{name} is {value}, and at most {most} on soft0")))
    }
}
