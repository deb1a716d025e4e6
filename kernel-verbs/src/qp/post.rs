//! Posting: one request, a list, or a batch.

use super::QueuePair;
use super::state::{Rts, TakesReceives};
use super::transport::Supports;
use crate::memory::{Buffers, Sink, Source};
use crate::raw::{self, Holder, Manner, Target};
use crate::refused::Refused;
use crate::request::Request;

/// Requests that are written straight into the ring, and published together when it is dropped.
pub struct Batch<'a, T, S = Rts> {
    qp: &'a QueuePair<T, S>,
}

impl<T, S: TakesReceives> Batch<'_, T, S> {
    /// Adds a receive into `memory`.
    #[inline(always)]
    pub fn post_receive(&mut self, id: u64, memory: impl Sink) -> Result<(), Refused> {
        self.qp
            .raw
            .stage_receive(id, memory, false)
            .map_err(|(error, memory)| Refused::new(error, memory))
    }
}

impl<T> Batch<'_, T, Rts> {
    /// Adds a request.
    #[inline(always)]
    pub fn post<Op>(&mut self, request: Request<'_, Op, impl Source>) -> Result<(), Refused>
    where
        T: Supports<Op>,
    {
        stage(&self.qp.raw, request, false)
    }
}

#[inline(always)]
fn stage<Op>(
    qp: &raw::QueuePair,
    request: Request<'_, Op, impl Source>,
    at_once: bool,
) -> Result<(), Refused> {
    let Request { mut head, target, memory, .. } = request;
    let operands = match target.encode(qp.context(), &mut head) {
        Ok(operands) => operands,
        Err(error) => return Err(Refused::new(error, memory)),
    };
    let manner = Manner { self_signalling: true, at_once };
    qp.stage_send(
        head,
        operands,
        memory,
        manner,
        #[inline(always)]
        |holder| keep_alive(&target, holder),
    )
    .map_err(|(error, memory)| Refused::new(error, memory))
}

#[inline(always)]
fn keep_alive(target: &Target<'_>, holder: &mut Holder<'_>) {
    match *target {
        Target::Datagram { ah, .. } => holder.pin(&ah.0),
        Target::Window { window, region, start, .. } => {
            window.set_rkey(start.rkey);
            holder.pin(&window.object);
            // The old region stays until this bind has completed, and so the invalidation before it.
            if let Some(old) = window.object.bound.replace(Some(region.object.clone())) {
                holder.pin(&old);
            }
        }
        _ => {}
    }
}

impl<T, S> Drop for Batch<'_, T, S> {
    #[inline(always)]
    fn drop(&mut self) {
        self.qp.raw.context().0.submitter.publish();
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
    pub fn post_receive(&self, id: u64, memory: impl Sink) -> Result<(), Refused> {
        self.raw
            .stage_receive(id, memory, true)
            .map_err(|(error, memory)| Refused::new(error, memory))
    }
}

impl<T> QueuePair<T, Rts> {
    /// Posts a request.
    #[inline(always)]
    pub fn post<Op>(&self, request: Request<'_, Op, impl Source>) -> Result<(), Refused>
    where
        T: Supports<Op>,
    {
        stage(&self.raw, request, true)
    }

    /// Posts a list, which stops at the first request that is refused. Earlier ones run; the
    /// buffers of that one and of later ones come back.
    #[inline(always)]
    pub fn post_all<'a, Op, M: Source>(
        &self,
        requests: impl IntoIterator<Item = Request<'a, Op, M>>,
    ) -> Result<(), Refused>
    where
        T: Supports<Op>,
    {
        let (mut batch, mut requests) = (self.batch(), requests.into_iter().enumerate());
        while let Some((index, request)) = requests.next() {
            if let Err(Refused { error, buffers, .. }) = batch.post(request) {
                let mut holder = Holder::for_refusal(buffers.0);
                requests.for_each(|(_, request)| request.memory.hand_over(&mut holder));
                return Err(Refused { error, index, buffers: Buffers(holder.segments) });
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
