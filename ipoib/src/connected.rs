//! A neighbour's RC connection. The two sides send each other [`Offer`]s over UD until each knows
//! that the other is connected. Offers may be lost or cross, and either side may restart.

use kernel_verbs::state::Init;
use kernel_verbs::{AddressAttr, Connection, Port, QueuePair, RC, Result};

use crate::config::CONNECTED_MTU;
use crate::wire::{NodeAddress, Offer};

/// 7 retries of 0.27 s.
const ACK_TIMEOUT: u8 = 16;
/// 6 retries of 123 ms: a peer that has stopped polling must not keep the buffers for ever.
const RNR_RETRY: u8 = 6;
const RNR_TIMER: u8 = 27;

pub enum Link {
    /// Our queue pair exists, and the peer's is not known yet.
    Offered(QueuePair<RC, Init>),
    /// It carries packets once `confirmed`, that is, once the peer is known to be connected too.
    Connected { qp: QueuePair<RC>, peer_qpn: u32, peer_mtu: usize, confirmed: bool },
}

impl Link {
    pub fn qpn(&self) -> u32 {
        match self {
            Self::Offered(qp) => qp.number(),
            Self::Connected { qp, .. } => qp.number(),
        }
    }

    pub fn is_confirmed(&self) -> bool {
        matches!(self, Self::Connected { confirmed: true, .. })
    }

    /// The queue pair, if it can carry a packet of `length` bytes.
    pub fn qp_for(&self, length: usize) -> Option<&QueuePair<RC>> {
        match self {
            Self::Connected { qp, peer_mtu, confirmed: true, .. } if length <= *peer_mtu => {
                Some(qp)
            }
            _ => None,
        }
    }

    pub fn offer(&self, sender: NodeAddress) -> Offer {
        let peer_qpn = if let Self::Connected { peer_qpn, .. } = self { *peer_qpn } else { 0 };
        let [mtu, qpn, peer_qpn, confirmed] =
            [CONNECTED_MTU as u32, self.qpn(), peer_qpn, self.is_confirmed().into()]
                .map(Into::into);
        Offer { sender, mtu, qpn, peer_qpn, confirmed }
    }

    /// Whether the peer has restarted.
    pub fn is_outdated_by(&self, offer: &Offer) -> bool {
        match *self {
            Self::Offered(_) => false,
            Self::Connected { peer_qpn, confirmed, .. } => {
                offer.qpn != peer_qpn || confirmed && offer.peer_qpn == 0
            }
        }
    }

    /// Advances the connection by the peer's `offer`, which must not outdate it.
    pub fn apply_offer(self, offer: &Offer, port: &Port, address: AddressAttr) -> Result<Self> {
        let confirms = offer.peer_qpn == self.qpn();
        Ok(match self {
            Self::Offered(qp) if confirms || offer.peer_qpn == 0 => {
                let mut connection = Connection::new(port, address, offer.qpn.get());
                (connection.timeout, connection.rnr_retry, connection.min_rnr_timer) =
                    (ACK_TIMEOUT, RNR_RETRY, RNR_TIMER);
                let (peer_qpn, peer_mtu) = (offer.qpn.get(), offer.mtu.get() as usize);
                Self::Connected {
                    qp: qp.connect(&connection)?,
                    peer_qpn,
                    peer_mtu,
                    confirmed: confirms,
                }
            }
            Self::Connected { qp, peer_qpn, peer_mtu, confirmed } => {
                Self::Connected { qp, peer_qpn, peer_mtu, confirmed: confirmed || confirms }
            }
            // The peer is connected to a queue pair that has gone. Our answer makes it restart.
            offered => offered,
        })
    }
}
