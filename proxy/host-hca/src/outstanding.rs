//! The requests that a provider holds, where it may copy to their addresses when it is polled.
//!
//! Such a copy looks at no key. So each request keeps its targets mapped until it completes, and a
//! completion that the provider wrongly calls a success is corrected here. A guest's identifiers
//! need not be unique, so the provider gets a serial number in their place.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use univerbs_device::{Errno, QpId, SrqId, WcOpcode, WcStatus, WorkCompletion};

use crate::regions::View;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Queue {
    Send(QpId),
    Receive(QpId),
    Shared(SrqId),
}

/// A scatter entry of a request.
pub struct Destination {
    pub length: u32,
    /// Absent if the entry failed its check.
    pub view: Option<Arc<View>>,
}

struct Request {
    id: u64,
    queue: Queue,
    destinations: Vec<Destination>,
}

struct Posted {
    /// Rising.
    serials: VecDeque<u64>,
    limit: usize,
}

#[derive(Default)]
pub struct Outstanding {
    requests: FxHashMap<u64, Request>,
    queues: FxHashMap<Queue, Posted>,
    next_serial: u64,
}

/// What became of a completion.
#[derive(PartialEq)]
pub enum Settled {
    Valid,
    /// The provider copied where the hardware would have refused to. The QP must fail.
    Corrected,
    /// Its queue has been reset or destroyed since.
    Stale,
}

impl Outstanding {
    /// Some providers free a place before its completion is polled, hence the room to spare.
    pub fn add_queue(&mut self, queue: Queue, depth: u32) {
        self.queues
            .insert(queue, Posted { serials: VecDeque::new(), limit: 2 * depth as usize + 64 });
    }

    pub fn remove_queue(&mut self, queue: Queue) {
        self.clear(queue);
        self.queues.remove(&queue);
    }

    /// Forgets the requests of a queue that has been reset.
    pub fn clear(&mut self, queue: Queue) {
        self.withdraw(queue, usize::MAX);
    }

    /// Returns the identifier that the provider is to get.
    pub fn add(
        &mut self,
        queue: Queue,
        id: u64,
        destinations: Vec<Destination>,
    ) -> Result<u64, Errno> {
        let posted =
            self.queues.get_mut(&queue).filter(|posted| posted.serials.len() < posted.limit);
        self.next_serial += 1;
        posted.ok_or(Errno::ENOMEM)?.serials.push_back(self.next_serial);
        self.requests.insert(self.next_serial, Request { id, queue, destinations });
        Ok(self.next_serial)
    }

    /// Forgets the last `count` requests of a queue, which the provider has refused.
    pub fn withdraw(&mut self, queue: Queue, count: usize) {
        if let Some(Posted { serials, .. }) = self.queues.get_mut(&queue) {
            for serial in serials.drain(serials.len().saturating_sub(count)..) {
                self.requests.remove(&serial);
            }
        }
    }

    /// Retires the request of `wc`, and puts the guest's identifier back.
    pub fn settle(&mut self, wc: &mut WorkCompletion) -> Settled {
        let Some(request) = self.requests.remove(&wc.id) else { return Settled::Stale };
        if let Some(Posted { serials, .. }) = self.queues.get_mut(&request.queue)
            && let Ok(index) = serials.binary_search(&wc.id)
        {
            serials.remove(index);
            // A send's completion also stands for the unsignalled ones before it.
            if let Queue::Send(_) = request.queue {
                serials.drain(..index).for_each(|serial| _ = self.requests.remove(&serial));
            }
        }
        wc.id = request.id;
        let copied = match wc.opcode {
            _ if wc.status != WcStatus::SUCCESS => 0,
            WcOpcode::RECEIVE_WRITE_IMMEDIATE => 0,
            WcOpcode::RECEIVE => wc.byte_len.into(),
            _ => u64::MAX,
        };
        let mut offset = 0;
        for Destination { length, view } in &request.destinations {
            if offset < copied && view.as_ref().is_none_or(|view| view.is_revoked()) {
                let (id, qp_number, status) =
                    (wc.id, wc.qp_number, WcStatus::LOCAL_PROTECTION_ERROR);
                *wc = WorkCompletion { id, qp_number, status, ..Default::default() };
                return Settled::Corrected;
            }
            offset += u64::from(*length);
        }
        Settled::Valid
    }
}
