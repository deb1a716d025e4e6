//! The future of a single request.

use alloc::boxed::Box;
use core::fmt;
use core::pin::Pin;
use core::task::{self, Poll};

use crate::cq::Completion;
use crate::error::Result;
use crate::memory::Buffers;
use crate::raw::AwaitedRequest;

/// A request that has been posted, as a future of its [`Completion`].
///
/// ```no_run
/// use kernel_verbs::{Buffer, QueuePair, RC, Remote, Request, Result};
///
/// async fn fetch(qp: &QueuePair<RC>, into: Buffer, from: Remote) -> Result<Option<Buffer>> {
///     Ok(qp.post_async(Request::read(into, from))?.await?.check()?.take_buffer())
/// }
/// ```
///
/// Nobody needs to poll the completion queue for it, and no poll gives this completion. The queue's
/// other completions still go to its polls, in their order. Dropping the future does not stop the
/// request: a poll then gives its completion, with its buffers.
///
/// It fails with `ENOENT` if the queue pair is reset or destroyed first, and as a poll does if the
/// queue has overrun or the device is lost. It also fails with [`Overrun`](crate::Error::Overrun) if
/// more completions wait for a poll than the queue's depth. Polls then still give them all.
///
/// Each completion of a queue wakes all of its futures. So with hundreds of outstanding requests,
/// one task that calls [`next`](crate::CompletionQueue::next) is faster.
#[must_use = "if the future is dropped, a poll of the completion queue gives the completion"]
pub struct PendingRequest(Pin<Box<dyn Future<Output = Result<Completion>> + Send>>);

impl PendingRequest {
    pub(crate) fn new(request: AwaitedRequest) -> Self {
        Self(Box::pin(async move {
            let (wc, segments) = request.completion().await?;
            Ok(Completion::new(wc, Buffers(segments)))
        }))
    }
}

impl Future for PendingRequest {
    type Output = Result<Completion>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(task)
    }
}

impl fmt::Debug for PendingRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PendingRequest")
    }
}
