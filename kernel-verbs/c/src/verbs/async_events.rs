//! A context's asynchronous events, on their way from the proxy to `async_fd`.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::ptr;

use kernel_verbs::internal::Mutex;
use kernel_verbs::{AsyncEvent, Error, EventKind, Subject};

use crate::event_queue::EventQueue;
use crate::failure::{Failure, Result};
use crate::sys::ibv_async_event;
use crate::unacknowledged::Unacknowledged;

/// How the proxy names a queue in an event.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Queue {
    Cq(u32),
    Qp(u32),
    Srq(u32),
}

/// What an event tells the program about its subject.
#[derive(Clone, Default)]
struct Element {
    /// The address of a queue's C struct, or a port's number.
    value: usize,
    unacknowledged: Option<Arc<Unacknowledged>>,
}

pub(super) struct AsyncEvents {
    queue: EventQueue<(EventKind, Element)>,
    /// It is locked before `queue`, so that no event of a forgotten queue is added.
    elements: Mutex<BTreeMap<Queue, Element>>,
}

impl AsyncEvents {
    pub fn new() -> Result<Self> {
        Ok(Self { queue: EventQueue::new()?, elements: Mutex::default() })
    }

    pub fn fd(&self) -> core::ffi::c_int {
        self.queue.fd()
    }

    /// Moves the events of `context` here, until the device is lost.
    pub async fn fetch(self: Arc<Self>, context: kernel_verbs::Context) {
        let error: Error = loop {
            match context.next_event_async().await {
                Ok(event) => self.add(event),
                Err(error) => break error,
            }
        };
        let _ = Failure::from(error);
        self.queue.push((EventKind::DEVICE_FATAL, Element::default()));
    }

    fn add(&self, event: AsyncEvent) {
        let elements = self.elements.lock();
        let element = match event.subject {
            Subject::Cq(handle) => elements.get(&Queue::Cq(handle)).cloned(),
            Subject::Qp(number) => elements.get(&Queue::Qp(number)).cloned(),
            Subject::Srq(handle) => elements.get(&Queue::Srq(handle)).cloned(),
            Subject::Port(port) => Some(Element { value: port.into(), unacknowledged: None }),
            _ => Some(Element::default()),
        };
        if let Some(element) = element {
            self.queue.push((event.kind, element));
        }
    }

    /// Waits for an event, as [`EventQueue::pop`] does.
    pub fn get(&self) -> Result<ibv_async_event> {
        self.queue.pop(|(kind, element)| {
            element.unacknowledged.inspect(|events| events.add());
            let element = ptr::with_exposed_provenance_mut(element.value);
            ibv_async_event { element, event_type: kind.0 }
        })
    }

    /// Reports the events of `queue` with the pointer `c`, and counts them in `unacknowledged`.
    pub fn watch<C>(&self, queue: Queue, c: *mut C, unacknowledged: Arc<Unacknowledged>) {
        let element =
            Element { value: c.expose_provenance(), unacknowledged: Some(unacknowledged) };
        self.elements.lock().insert(queue, element);
    }

    /// Discards the events of `queue` that the program has not got, and all later ones.
    pub fn forget(&self, queue: Queue) {
        let mut elements = self.elements.lock();
        if let Some(gone) = elements.remove(&queue) {
            self.queue.edit(|events| events.retain(|(_, element)| element.value != gone.value));
        }
    }
}
