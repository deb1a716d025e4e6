//! Where devices depart from the InfiniBand specification, and why. soft0 follows it. A quirk is
//! rxe's unless it says otherwise.

use kernel_verbs::{LinkLayer, WcStatus};

use crate::rig::Rig;

/// The vendor of the devices of the provider hns.
const HUAWEI: u32 = 0x19e5;

#[derive(Clone, Copy)]
pub enum Quirk {
    /// A message longer than its receive ends as an operation error at both sides, not as a length
    /// error and an invalid request: rxe's copy routine reports both faults alike.
    ShortReceiveIsAnOperationError,
    /// A bad local key ends as a QP operation error, not a protection error, for the same reason.
    BadLocalKeyIsAnOperationError,
    /// Posting a receive, or leaving the drained state, does not wake rxe. A receive on a failed QP
    /// is flushed at its next move to the error state, and held sends start with the next post.
    WorksOnlyWhenWoken,
    /// The top bit of a Q_Key has no meaning, so a datagram that asks for its QP's own is dropped.
    NoControlledQkey,
    /// hns acknowledges a small message before its provider delivers it, so the sender does not hear
    /// that the receive had a bad key.
    SmallMessagesAreAcknowledgedEarly,
    /// On any RoCE device, Linux replaces a path's hop limit with that of the IP route.
    HopLimitOfTheRoute,
    /// A failed send on UC or UD stops the whole QP. rxe has no send-queue-error state.
    NoSendQueueErrorState,
    /// A UD send over the MTU is dropped and completes successfully, not with a length error.
    LongDatagramSucceeds,
    /// Of the events about a QP, rxe raises only "send queue drained".
    FewQpEvents,
    /// A multicast leaves through the network interface, and does not come back to the sender's port.
    NoMulticastLoopback,
    /// A responder checks its peer's address but not its QP number, so a stranger's WRITE lands.
    /// The acknowledgement goes to the true peer.
    AnyQpOfThePeerIsHeard,
    /// A window's key reaches the whole region under it: rxe checks the range against the region.
    WindowRangeIsNotChecked,
    /// A receive does not say that its sender has invalidated a key: rxe passes on the kernel's flag,
    /// which is another bit than that of libibverbs.
    InvalidationIsNotFlagged,
    /// A QP cannot be destroyed while a window is bound through it, as for type 2A. The proxy frees
    /// such windows first, and they cannot be bound again.
    WindowsGoWithTheirQp,
    /// librdmacm gives the P_Key 0 for the identifier of a connection request.
    RequestsLackTheirPkey,
    /// Linux finds a listener by its port alone. If that takes only IPv6, an IPv4 client is rejected,
    /// and is not told that nothing listens.
    ListenerOfAnotherFamilyRejects,
}

impl Rig {
    pub fn has(&self, quirk: Quirk) -> bool {
        use Quirk::*;
        let device = self.context.device();
        match quirk {
            SmallMessagesAreAcknowledgedEarly => device.vendor_id == HUAWEI,
            HopLimitOfTheRoute => self.port.attr.link_layer == LinkLayer::ETHERNET,
            ShortReceiveIsAnOperationError
            | BadLocalKeyIsAnOperationError
            | WorksOnlyWhenWoken
            | NoControlledQkey
            | NoSendQueueErrorState
            | LongDatagramSucceeds
            | FewQpEvents
            | NoMulticastLoopback
            | AnyQpOfThePeerIsHeard
            | WindowRangeIsNotChecked
            | InvalidationIsNotFlagged
            | RequestsLackTheirPkey
            | ListenerOfAnotherFamilyRejects
            | WindowsGoWithTheirQp => device.name().starts_with("rxe"),
        }
    }

    /// The status of a request whose local key is bad.
    pub fn bad_local_key(&self) -> WcStatus {
        let quirk = Quirk::BadLocalKeyIsAnOperationError;
        self.unless(quirk, WcStatus::LOCAL_PROTECTION_ERROR, WcStatus::LOCAL_QP_OPERATION_ERROR)
    }

    /// `specified`, or what a device with the quirk gives in its place.
    pub fn unless<T>(&self, quirk: Quirk, specified: T, otherwise: T) -> T {
        if self.has(quirk) { otherwise } else { specified }
    }
}
