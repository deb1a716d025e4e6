//! Posting: one request, a list, or a batch.

use kernel_verbs_abi::verbs::SendFlags;

use super::pair::QueuePair;
use super::state::{Rts, TakesReceives};
use super::transport::Supports;
use crate::memory::{Buffers, Sink, Source};
use crate::object::Object;
use crate::pending::PendingRequest;
use crate::raw::{self, PostFlags, Target, UseRecorder};
use crate::refused::Refused;
use crate::request::Request;

/// Returns the request's sequence number.
#[inline(always)]
fn post_send<Op>(
    qp: &raw::QueuePair,
    request: Request<'_, Op, impl Source>,
    flags: PostFlags,
) -> Result<u64, Refused> {
    let Request { head, target, memory, .. } = request;
    let head = match target.encode(qp.context(), head) {
        Ok(head) => head,
        Err(error) => return Err(Refused::new(error, memory)),
    };
    let mut old_region = None;
    let posted = qp.post_one_send(
        head,
        memory,
        flags | PostFlags::SIGNAL_WHEN_FULL,
        #[inline(always)]
        |uses: UseRecorder<'_>| match target {
            Target::Datagram { ah, .. } => uses.record(&ah.0.usage),
            Target::Window { window, region, start, .. } => {
                window.set_rkey(start.rkey);
                uses.record(&window.object.usage);
                uses.record(&region.object.usage);
                // The old region stays until this bind has completed, and so the invalidation too.
                old_region = window.object.replace_region(region.object.clone());
                old_region.iter().for_each(|old| uses.record(&old.usage));
            }
            _ => {}
        },
    );
    if let Some(old) = old_region {
        Object::release_later(old);
    }
    posted.map_err(|(error, memory)| Refused::new(error, memory))
}

/// Returns the receive's sequence number.
#[inline(always)]
fn post_receive(
    qp: &raw::QueuePair,
    id: u64,
    memory: impl Sink,
    flags: PostFlags,
) -> Result<u64, Refused> {
    qp.post_one_receive(id, memory, flags).map_err(|(error, memory)| Refused::new(error, memory))
}

/// Requests that the proxy gets together, at the latest when the batch is dropped.
#[doc(alias("ibv_wr_start", "ibv_wr_complete"))]
pub struct Batch<'a, T, S = Rts> {
    qp: &'a QueuePair<T, S>,
}

impl<T, S: TakesReceives> Batch<'_, T, S> {
    /// Adds a receive into `memory`.
    #[inline(always)]
    pub fn post_receive(&mut self, id: u64, memory: impl Sink) -> Result<(), Refused> {
        post_receive(&self.qp.raw, id, memory, PostFlags::empty()).map(drop)
    }
}

impl<T> Batch<'_, T, Rts> {
    /// Adds a request.
    #[inline(always)]
    pub fn post<Op>(&mut self, request: Request<'_, Op, impl Source>) -> Result<(), Refused>
    where
        T: Supports<Op>,
    {
        post_send(&self.qp.raw, request, PostFlags::empty()).map(drop)
    }
}

impl<T, S> Drop for Batch<'_, T, S> {
    #[inline(always)]
    fn drop(&mut self) {
        self.qp.raw.publish();
    }
}

impl<T, S: TakesReceives> QueuePair<T, S> {
    /// Starts a batch.
    #[inline(always)]
    pub fn batch(&self) -> Batch<'_, T, S> {
        Batch { qp: self }
    }

    /// Posts a receive into `memory`. On UD its first 40 bytes are for the GRH.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub fn post_receive(&self, id: u64, memory: impl Sink) -> Result<(), Refused> {
        post_receive(&self.raw, id, memory, PostFlags::PUBLISH).map(drop)
    }

    /// Posts a receive, and gives a future of its completion.
    pub fn post_receive_async(
        &self,
        id: u64,
        memory: impl Sink,
    ) -> Result<PendingRequest, Refused> {
        let sequence =
            post_receive(&self.raw, id, memory, PostFlags::PUBLISH | PostFlags::AWAITED)?;
        Ok(PendingRequest::new(self.raw.awaited_receive(sequence)))
    }
}

impl<T> QueuePair<T, Rts> {
    /// Posts a request.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post<Op>(&self, request: Request<'_, Op, impl Source>) -> Result<(), Refused>
    where
        T: Supports<Op>,
    {
        post_send(&self.raw, request, PostFlags::PUBLISH).map(drop)
    }

    /// Posts a request, which is always signalled, and gives a future of its completion.
    pub fn post_async<Op>(
        &self,
        mut request: Request<'_, Op, impl Source>,
    ) -> Result<PendingRequest, Refused>
    where
        T: Supports<Op>,
    {
        request.head.flags |= SendFlags::SIGNALLED;
        let sequence = post_send(&self.raw, request, PostFlags::PUBLISH | PostFlags::AWAITED)?;
        Ok(PendingRequest::new(self.raw.awaited_send(sequence)))
    }

    /// Posts a list, which stops at the first request that is refused. Earlier ones run; the
    /// buffers of that one and of later ones come back.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub fn post_all<'a, Op, M: Source>(
        &self,
        requests: impl IntoIterator<Item = Request<'a, Op, M>>,
    ) -> Result<(), Refused>
    where
        T: Supports<Op>,
    {
        let (mut batch, mut requests) = (self.batch(), requests.into_iter().enumerate());
        while let Some((index, request)) = requests.next() {
            if let Err(Refused { error, mut buffers, .. }) = batch.post(request) {
                for (_, later) in requests.by_ref() {
                    buffers.append(Buffers(later.memory.into_segments()));
                }
                return Err(Refused { error, index, buffers });
            }
        }
        Ok(())
    }

    /// How many more requests it takes before a completion is polled.
    #[inline(always)]
    pub fn send_credits(&self) -> u32 {
        self.raw.send_credits()
    }
}
