//! What a future or a wait set can wait for.

use alloc::boxed::Box;
use core::future::poll_fn;
use core::task::{Poll, Waker};

use crate::Result;
use crate::clock::Instant;
use crate::link::{Link, stop_requested};
use crate::reactor::{STOP_BIT, Subscription, Trigger};

/// A source of events, which a [`WaitSet`](crate::WaitSet) or a future can wait for.
///
/// | source | is ready when |
/// |---|---|
/// | a completion queue | a poll would give a completion or an error |
/// | a [`Context`](crate::Context) | it has an asynchronous event |
/// | a listener, handshake or channel of [`cm`](crate::cm) | it has a request, an answer or an end |
/// | a [`Stream`](crate::Stream) | a read would not wait |
/// | a [`StreamListener`](crate::StreamListener) | a peer is waiting |
/// | an [`Instant`] | it has passed |
/// | [`StopRequest`] | the user has pressed Ctrl-C |
///
/// The proxy keeps the events of contexts, connections and streams. Such a source counts as ready
/// from the time that it may have changed until a call finds it empty, so make that call with a
/// deadline of zero. Only this crate implements the trait.
pub trait Pollable {
    #[doc(hidden)]
    fn probe(&self) -> Result<Probe>;

    /// Ends when the source is ready, and takes nothing from it. It fails if the device is lost.
    fn ready(&self) -> impl Future<Output = Result<()>> + Send + use<Self>
    where
        Self: Sized,
    {
        let probe = self.probe();
        async move {
            let Probe { trigger, look } = probe?;
            when(trigger, move || (look() != Some(false)).then_some(())).await
        }
    }
}

/// A way to look at a source without borrowing it. It is public only so that the trait can name it.
pub struct Probe {
    pub(crate) trigger: Trigger,
    pub(crate) look: Box<dyn Fn() -> Option<bool> + Send + Sync>,
}

impl Probe {
    /// `look` says whether the source is ready, without a hypercall, or gives `None` once the source
    /// has been dropped. Whatever makes it ready must cause `trigger`.
    pub(crate) fn new(
        trigger: Trigger,
        look: impl Fn() -> Option<bool> + Send + Sync + 'static,
    ) -> Self {
        Self { trigger, look: Box::new(look) }
    }
}

/// The user's Ctrl-C, as a source of events. See also [`stop_requested`].
#[derive(Clone, Copy, Debug)]
pub struct StopRequest;

impl Pollable for StopRequest {
    fn probe(&self) -> Result<Probe> {
        Ok(Probe::new(Trigger::Bit(STOP_BIT), || Some(stop_requested())))
    }
}

impl Pollable for Instant {
    fn probe(&self) -> Result<Probe> {
        let due = *self;
        Ok(Probe::new(Trigger::Time(due), move || Some(Instant::now() >= due)))
    }
}

/// Calls `look` after each `trigger` until it finds something, or the device is lost.
pub(crate) async fn when<T>(trigger: Trigger, mut look: impl FnMut() -> Option<T>) -> Result<T> {
    let link = Link::get()?;
    let mut subscription = Subscription::new(&link.reactor, trigger);
    poll_fn(|task| poll_source(link, &mut subscription, task.waker(), &mut look)).await
}

/// One poll of a future: if `look` finds nothing, `waker` is called at the next trigger.
pub(crate) fn poll_source<T>(
    link: &Link,
    subscription: &mut Subscription<'_>,
    waker: &Waker,
    mut look: impl FnMut() -> Option<T>,
) -> Poll<Result<T>> {
    let found = look().or_else(|| {
        link.subscribe(subscription, waker);
        look()
    });
    match found {
        Some(found) => Poll::Ready(Ok(found)),
        None if link.is_lost() => Poll::Ready(Err(link.lost())),
        None => Poll::Pending,
    }
}
