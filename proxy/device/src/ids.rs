//! The numbers by which the proxy and a device name objects to each other.

macro_rules! ids {
    ($($(#[$meta:meta])* $name:ident)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl $name {
            /// The number, as an index into a table.
            #[inline(always)]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    /// A guest, as the proxy numbers them: small, and reused once all its contexts are closed.
    GuestId
    /// A device's name for a context.
    ContextId
    /// A device's name for a protection domain.
    PdId
    /// A device's name for a memory region.
    MrId
    /// A device's name for a memory window.
    MwId
    /// A device's name for a completion queue.
    CqId
    /// A device's name for a queue pair.
    QpId
    /// A device's name for a shared receive queue.
    SrqId
    /// A device's name for an address handle.
    AhId
    /// A device's name for a connection or a listener.
    CmId
    /// The proxy's name for a CQ, QP, SRQ or connection, by which a device reports on it.
    Cookie
}
