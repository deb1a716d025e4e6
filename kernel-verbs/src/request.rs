//! Requests for a send queue.

use core::marker::PhantomData;
use core::ops::Range;

use kernel_verbs_abi::submission::Head;
use kernel_verbs_abi::verbs::{Access, Opcode, SendFlags};

use crate::address::{AddressHandle, Remote};
use crate::memory::{MemoryWindow, Region, Sink, Source};
use crate::raw::Target;

/// The kinds of [`Request`]. Each transport takes some of them.
pub mod operation {
    /// A SEND to the connected peer: RC and UC.
    pub enum Send {}
    /// A SEND with a destination: UD.
    pub enum Datagram {}
    /// An RDMA WRITE: RC and UC.
    pub enum Write {}
    /// The binding or invalidation of a window: RC and UC.
    pub enum Window {}
    /// A READ, an atomic, or a SEND with invalidation: RC.
    pub enum Reliable {}
}

/// A request for a send queue, holding its local memory `M`. It is signalled unless told otherwise.
#[must_use = "a request does nothing until it is posted"]
#[doc(alias = "ibv_send_wr")]
pub struct Request<'a, Op, M> {
    pub(crate) head: Head,
    pub(crate) target: Target<'a>,
    pub(crate) memory: M,
    operation: PhantomData<Op>,
}

impl<'a, Op, M> Request<'a, Op, M> {
    #[inline(always)]
    fn new(opcode: Opcode, target: Target<'a>, memory: M) -> Self {
        let head = Head { opcode, flags: SendFlags::SIGNALLED, ..Head::default() };
        Self { head, target, memory, operation: PhantomData }
    }

    #[inline(always)]
    fn with_immediate<Next>(self, opcode: Opcode, immediate: u32) -> Request<'a, Next, M> {
        let head = Head { opcode, immediate, ..self.head };
        Request { head, target: self.target, memory: self.memory, operation: PhantomData }
    }

    #[inline(always)]
    fn with_flag(mut self, flag: SendFlags, value: bool) -> Self {
        self.head.flags.set(flag, value);
        self
    }

    /// Sets the identifier that comes back in the completion.
    #[inline(always)]
    #[doc(alias = "wr_id")]
    pub fn id(mut self, id: u64) -> Self {
        self.head.id = id;
        self
    }

    /// Says whether success gives a completion. The buffers of an unsignalled request come back
    /// with the queue's next completion.
    ///
    /// Only a completion makes room in the send queue. So if a request fills the queue, and none of
    /// those in it is signalled, it is signalled whatever this says.
    #[inline(always)]
    #[doc(alias("IBV_SEND_SIGNALED", "signaled"))]
    pub fn signalled(self, signalled: bool) -> Self {
        self.with_flag(SendFlags::SIGNALLED, signalled)
    }

    /// Starts it only after earlier READs and atomics have finished.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fenced(self) -> Self {
        self.with_flag(SendFlags::FENCE, true)
    }

    /// Wakes a receiver that waits for solicited completions.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_SOLICITED")]
    pub fn solicited(self) -> Self {
        self.with_flag(SendFlags::SOLICITED, true)
    }
}

impl<'a, M: Source> Request<'a, operation::Send, M> {
    /// A SEND of `data`.
    #[inline(always)]
    #[doc(alias = "IBV_WR_SEND")]
    pub fn send(data: M) -> Self {
        Self::new(Opcode::SEND, Target::None, data)
    }

    /// Adds immediate data.
    #[inline(always)]
    #[doc(alias = "imm_data")]
    pub fn immediate(self, immediate: u32) -> Self {
        self.with_immediate(Opcode::SEND_WITH_IMMEDIATE, immediate)
    }

    /// Invalidates the peer's window `rkey` on arrival, in place of any immediate data.
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    pub fn invalidating(self, rkey: u32) -> Request<'a, operation::Reliable, M> {
        self.with_immediate(Opcode::SEND_WITH_INVALIDATE, rkey)
    }

    /// Addresses it to the UD queue pair `qpn` at `ah`.
    #[inline(always)]
    pub fn to(
        self,
        ah: &AddressHandle,
        qpn: u32,
        qkey: u32,
    ) -> Request<'_, operation::Datagram, M> {
        let target = Target::Datagram { ah, qpn, qkey };
        Request { head: self.head, target, memory: self.memory, operation: PhantomData }
    }
}

impl<M: Source> Request<'_, operation::Write, M> {
    /// An RDMA WRITE of `data`.
    #[inline(always)]
    #[doc(alias = "IBV_WR_RDMA_WRITE")]
    pub fn write(data: M, to: Remote) -> Self {
        Self::new(Opcode::WRITE, Target::Memory(to), data)
    }

    /// Adds immediate data, which takes one of the peer's receives.
    #[inline(always)]
    #[doc(alias = "imm_data")]
    pub fn immediate(self, immediate: u32) -> Self {
        self.with_immediate(Opcode::WRITE_WITH_IMMEDIATE, immediate)
    }
}

impl<M: Sink> Request<'_, operation::Reliable, M> {
    /// An RDMA READ that fills `into`.
    #[inline(always)]
    #[doc(alias = "IBV_WR_RDMA_READ")]
    pub fn read(into: M, from: Remote) -> Self {
        Self::new(Opcode::READ, Target::Memory(from), into)
    }

    /// Adds to the remote word, and puts its old value in the 8 bytes of `old`.
    #[inline(always)]
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    pub fn fetch_add(old: M, remote: Remote, addend: u64) -> Self {
        Self::new(Opcode::FETCH_ADD, Target::Atomic { remote, compare_add: addend, swap: 0 }, old)
    }

    /// Sets the remote word to `swap` if it equals `compare`, and puts its old value in `old`.
    #[inline(always)]
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    pub fn compare_swap(old: M, remote: Remote, compare: u64, swap: u64) -> Self {
        Self::new(Opcode::COMPARE_SWAP, Target::Atomic { remote, compare_add: compare, swap }, old)
    }
}

impl<'a> Request<'a, operation::Window, ()> {
    /// Binds an unbound `window` to `range` of a `region` that has [`Access::MW_BIND`], for the
    /// peer of the queue pair. Posting it gives the window a new key.
    ///
    /// # Panics
    /// If `range` starts outside the region.
    #[track_caller]
    #[doc(alias = "IBV_WR_BIND_MW")]
    pub fn bind(
        window: &'a MemoryWindow,
        region: &'a Region,
        range: Range<usize>,
        access: Access,
    ) -> Self {
        let start = Remote { rkey: window.0.next_rkey(), ..region.remote(range.start) };
        let length = range.len() as u64;
        let target = Target::Window { window: &window.0, region: &region.0, start, length, access };
        Self::new(Opcode::BIND_WINDOW, target, ())
    }

    /// Takes back the key of a bound window.
    #[doc(alias = "IBV_WR_LOCAL_INV")]
    pub fn invalidate(window: &MemoryWindow) -> Self {
        Self::new(Opcode::LOCAL_INVALIDATE, Target::None, ())
            .with_immediate(Opcode::LOCAL_INVALIDATE, window.rkey())
    }
}
