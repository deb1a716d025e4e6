//! Where rxe departs from the InfiniBand specification, and why. soft0 follows the specification.

use crate::rig::Rig;

#[derive(Clone, Copy)]
pub enum Quirk {
    /// A message longer than its receive ends as an operation error at both sides, not as a length
    /// error and an invalid request: rxe's copy routine reports both faults alike.
    ShortReceiveIsAnOperationError,
    /// A receive with a bad key ends as a QP operation error, not a protection error, for the same reason.
    BadReceiveKeyIsAnOperationError,
    /// A failed send on UC or UD stops the whole QP. rxe has no send-queue-error state.
    NoSendQueueErrorState,
    /// A UD send over the MTU is dropped and completes successfully, not with a length error.
    LongDatagramSucceeds,
    /// Of the events about a QP, rxe raises only "send queue drained".
    FewQpEvents,
    /// A multicast leaves through the network interface, and does not come back to the sender's port.
    NoMulticastLoopback,
    /// A responder checks its peer's address, but not its QP number.
    AnyQpOfThePeerIsHeard,
}

impl Rig {
    pub fn has(&self, _: Quirk) -> bool {
        self.context.device().name().starts_with("rxe")
    }

    /// `specified`, or what rxe gives in its place.
    pub fn unless<T>(&self, quirk: Quirk, specified: T, on_rxe: T) -> T {
        if self.has(quirk) { on_rxe } else { specified }
    }
}
