//! A SEND on UD, to one queue pair or to a multicast group.

use univerbs_device::{
    AddressAttr, Data, GRH_BYTES, GuestId, MULTICAST_QPN, PdId, QpId, QpType, Target, WcFlags,
    WcStatus, WorkCompletion,
};

use crate::SoftHca;
use crate::attempt::{Attempt, REQUEST_COST, Work, describe_in};
use crate::copy::{Source, Spans, copy};
use crate::port;
use crate::queues::Receive;

/// A request with this bit in its Q_Key uses that of its own QP.
const OWN_QKEY: u32 = 1 << 31;
/// The transport headers and the checksum, which a GRH's length includes.
const HEADER_BYTES: usize = 24;
const NEXT_HEADER_IS_INFINIBAND: u8 = 0x1b;

struct Datagram<'a> {
    work: &'a Work<'a>,
    address: AddressAttr,
    qkey: u32,
    sender: QpId,
    source_qp: u32,
    guest: GuestId,
    pd: PdId,
    pkey_index: u16,
}

impl SoftHca {
    #[inline(never)]
    pub(crate) fn send_datagram(
        &mut self,
        id: QpId,
        work: &Work<'_>,
        budget: &mut usize,
    ) -> Attempt {
        let qp = self.qps.get(id.index()).expect("the QP exists");
        let Target::Datagram { ah, qpn, qkey } = work.request.target else {
            return Attempt::Finished(WcStatus::LOCAL_QP_OPERATION_ERROR);
        };
        let Some(&(_, address)) = self.ahs.get(ah.index()).filter(|(pd, _)| *pd == qp.pd) else {
            return Attempt::Finished(WcStatus::LOCAL_QP_OPERATION_ERROR);
        };
        if work.length > port::MTU.bytes() as usize {
            return Attempt::Finished(WcStatus::LOCAL_LENGTH_ERROR);
        } else if self.keys.gather(qp.pd, work.data, &mut Spans::new()).is_none() {
            return Attempt::Finished(WcStatus::LOCAL_PROTECTION_ERROR);
        }
        let datagram = Datagram {
            work,
            address,
            qkey: if qkey & OWN_QKEY == 0 { qkey } else { qp.attr.qkey },
            sender: id,
            source_qp: qp.number,
            guest: qp.guest,
            pd: qp.pd,
            pkey_index: qp.attr.pkey_index,
        };

        if qpn != MULTICAST_QPN {
            if let Some(receiver) = self.find_qp(id, qpn)
                && port::guest_at(&address) == Some(self.qp(receiver).guest)
            {
                let is_ready = self.qps[receiver.index()].next_receive(&self.srqs).is_some();
                if !is_ready && self.qp(id).head.rnr_naks == 0 {
                    return Attempt::Early;
                }
                self.deliver(&datagram, receiver);
            } else {
                let dlid = address.dlid;
                self.note_drop(id, |_| {
                    format!("there is no QP {qpn:#x} at LID {dlid:#x}, or its GID differs")
                });
            }
        } else if *budget == 0 {
            return Attempt::Unfinished(0);
        } else if address.is_global != 0 {
            for member in self.groups.members((address.dgid, address.dlid)) {
                *budget = budget.saturating_sub(work.length + REQUEST_COST);
                self.deliver(&datagram, member);
            }
        }
        Attempt::Finished(WcStatus::SUCCESS)
    }

    /// What a receiver cannot take is dropped, and no sender can stop its QP.
    #[inline(always)]
    fn deliver(&mut self, datagram: &Datagram<'_>, id: QpId) {
        let Datagram { work, address, .. } = datagram;
        let Some(qp) = self.qps.get_mut(id.index()) else { return };
        let listens = qp.init.transport == QpType::UD && qp.is_receiving();
        let fits =
            listens && qp.attr.qkey == datagram.qkey && qp.attr.pkey_index == datagram.pkey_index;
        let events = &mut self.completions.progress.events;
        let Some(receive) = fits.then(|| qp.take_receive(&mut self.srqs, events)).flatten() else {
            return self.note_datagram_drop(id, datagram.qkey, datagram.pkey_index);
        };

        let (mut from, mut to) = (Spans::new(), Spans::new());
        if Data::Registered(&receive.sges).length() < (GRH_BYTES + work.length) as u64 {
            drop((from, to));
            return self.fail_receive(id, &receive, work, WcStatus::LOCAL_LENGTH_ERROR);
        } else if self.keys.local(receive.pd, &receive.sges, &mut to).is_none() {
            drop((from, to));
            self.fail_receive(id, &receive, work, WcStatus::LOCAL_PROTECTION_ERROR);
            return self.fail_responder(id, datagram.sender);
        }
        let mut wc = WorkCompletion {
            byte_len: (GRH_BYTES + work.length) as u32,
            source_qp: datagram.source_qp,
            slid: port::lid(datagram.guest) | u16::from(address.src_path_bits),
            sl: address.sl,
            pkey_index: datagram.pkey_index,
            dlid_path_bits: if address.dlid < port::FIRST_MULTICAST_LID {
                port::path_bits(address.dlid)
            } else {
                0
            },
            ..describe_in(qp.received(receive.id), work.request, work.length)
        };
        if address.is_global != 0 {
            wc.flags |= WcFlags::GRH;
            copy(&[Source::of(&datagram.grh())], &to, 0..GRH_BYTES, 0);
        }
        self.keys.gather(datagram.pd, work.data, &mut from);
        copy(&from, &to, 0..work.length, GRH_BYTES);
        self.completions.push(qp.init.recv_cq, wc);
    }

    #[cold]
    fn fail_receive(&mut self, id: QpId, receive: &Receive, work: &Work<'_>, status: WcStatus) {
        self.diagnose_datagram(id, receive, GRH_BYTES + work.length);
        let qp = &mut self.qps[id.index()];
        self.completions.push(qp.init.recv_cq, qp.failure(receive.summary(), status));
    }
}

impl Datagram<'_> {
    fn grh(&self) -> [u8; GRH_BYTES] {
        let AddressAttr { traffic_class, flow_label, hop_limit, dgid, .. } = self.address;
        let length = (HEADER_BYTES + self.work.length.next_multiple_of(4)) as u16;
        let mut grh = [0; GRH_BYTES];
        grh[..4].copy_from_slice(
            &(6 << 28 | u32::from(traffic_class) << 20 | flow_label & 0xf_ffff).to_be_bytes(),
        );
        grh[4..6].copy_from_slice(&length.to_be_bytes());
        grh[6..8].copy_from_slice(&[NEXT_HEADER_IS_INFINIBAND, hop_limit]);
        grh[8..24].copy_from_slice(&port::gid(self.guest).0);
        grh[24..].copy_from_slice(&dgid.0);
        grh
    }
}
