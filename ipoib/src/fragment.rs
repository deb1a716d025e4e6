//! IPv4 fragmentation. smoltcp knows one MTU, and in connected mode UD has a smaller one.

use smoltcp::wire::Ipv4Packet;

/// Passes on the header and the payload of each fragment of at most `mtu` bytes. smoltcp gives every
/// whole packet the identifier 0, so its fragments get `ident`.
pub fn for_each(packet: &[u8], mtu: usize, ident: u16, mut send: impl FnMut(&[u8], &[u8])) {
    let Ok(whole) = Ipv4Packet::new_checked(packet) else { return };
    let mut header = Ipv4Packet::new_unchecked(packet[..whole.header_len().into()].to_vec());
    if !whole.more_frags() && whole.frag_offset() == 0 {
        header.set_ident(ident);
    }
    header.set_dont_frag(false);
    let (payload, room) = (whole.payload(), (mtu - usize::from(whole.header_len())) & !7);
    for (offset, piece) in (0..).step_by(room).zip(payload.chunks(room)) {
        header.set_total_len(u16::from(whole.header_len()) + piece.len() as u16);
        header.set_frag_offset(whole.frag_offset() + offset as u16);
        header.set_more_frags(whole.more_frags() || offset + piece.len() < payload.len());
        header.fill_checksum();
        send(header.as_ref(), piece);
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn the_fragments_fit_and_add_up_to_the_packet() {
        let mut packet =
            Ipv4Packet::new_unchecked((0..5000).map(|index| index as u8).collect::<Vec<_>>());
        packet.set_header_len(20);
        packet.set_total_len(5000);
        packet.clear_flags();
        packet.set_frag_offset(0);
        let (mut joined, mut found) = (Vec::new(), Vec::new());
        for_each(packet.as_ref(), 2044, 9, |header, piece| {
            let header = Ipv4Packet::new_unchecked(header);
            assert!(header.verify_checksum() && header.ident() == 9);
            found.push((header.frag_offset(), header.total_len(), header.more_frags()));
            joined.extend_from_slice(piece);
        });
        assert_eq!(found, [(0, 2044, true), (2024, 2044, true), (4048, 952, false)]);
        assert_eq!(joined, packet.as_ref()[20..]);
    }
}
