//! The models, and for each the faults with which it must fail.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use kernel_verbs_abi::Handle;

use crate::biased_lock::BiasedLock;
use crate::fault::Fault;
use crate::in_use::{Requests, Usage};
use crate::ring_choice::{RingChoice, RingSet};
use crate::segment::SegmentList;
use crate::shared_queue::SharedQueue;
use crate::sync::AtomicU64;
use crate::threads::{self, spawn};
use crate::work_queue::{Size, WorkQueue};

const QP: Handle = Handle { bits: 1 };

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// Uses a guard and drops it. If loom finds a race, the guard is not dropped, because a second panic
/// from its destructor would abort the tests.
fn with<G, T>(guard: G, action: impl FnOnce(&mut G) -> T) -> T {
    let mut guard = ManuallyDrop::new(guard);
    let outcome = action(&mut guard);
    drop(ManuallyDrop::into_inner(guard));
    outcome
}

fn wait<T>(mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => loom::thread::yield_now(),
        }
    }
}

/// The bias starts with the main thread, and moves to whoever has last taken the mutex.
fn a_biased_lock_excludes() {
    let lock = leak(BiasedLock::new(0));
    let add_twice = || (0..2).for_each(|_| with(lock.lock(), |count| **count += 1));
    let other = spawn(2, add_twice);
    add_twice();
    other.join().unwrap();
    assert_eq!(with(lock.lock(), |count| **count), 4);
}

/// A former owner that is slow to notice its loss must not disturb the present one.
fn a_biased_lock_excludes_among_three() {
    let lock = leak(BiasedLock::new(0));
    let add = || with(lock.lock(), |count| **count += 1);
    let others = [spawn(2, move || (0..2).for_each(|_| add())), spawn(3, add)];
    add();
    others.into_iter().for_each(|other| other.join().unwrap());
    assert_eq!(with(lock.lock(), |count| **count), 4);
}

/// # Safety
/// As for [`WorkQueue::begin_post`].
unsafe fn post(queue: &WorkQueue, number: u64, region: Option<&Usage>) -> u64 {
    // SAFETY: the caller is the only poster.
    let request = wait(|| unsafe { queue.begin_post() });
    let id = request.id();
    region.inspect(|region| request.record_use(region));
    request.finish(number, SegmentList(vec![number]));
    id
}

/// Three requests go through two slots, and the first is unsignalled. The poller guesses the
/// identifiers, so only the queue itself orders the two threads.
fn each_request_is_retired_once() {
    let (queue, mut retirer) = WorkQueue::new(QP, 0, Size { depth: 2, objects: 0 });
    let poster = spawn(2, move || {
        // SAFETY: only this thread posts.
        (0..3).for_each(|number| _ = unsafe { post(&queue, number, None) });
    });
    let mut segments = SegmentList::default();
    for id in [1, 2] {
        assert_eq!(wait(|| retirer.retire(id, &mut segments)), id);
        assert_eq!(retirer.retire(id, &mut segments), None);
    }
    poster.join().unwrap();
    assert_eq!(segments.0, [0, 1, 2]);
}

/// A thread drops a region, while another goes on posting other regions to the same queue.
fn a_search_finds_an_outstanding_region() {
    let objects = if Fault::ShortUseLog.is_injected() { 0 } else { 1 };
    let (queue, mut retirer) = WorkQueue::new(QP, 0, Size { depth: 3, objects });
    let (dropped, searched) = (Usage::new(), queue.clone());
    // SAFETY: only this thread posts.
    let id = unsafe { post(&queue, 0, Some(&dropped)) };
    let searcher = spawn(2, move || {
        assert_eq!(searched.find_use(dropped.serial()), Some(0));
        retirer.retire(id, &mut SegmentList::default());
        assert_eq!(searched.find_use(dropped.serial()), None);
    });
    // SAFETY: only this thread posts.
    (1..3).for_each(|number| _ = unsafe { post(&queue, number, Some(&Usage::new())) });
    searcher.join().unwrap();
}

/// Two workers each post a receive and retire it, so that slots pass between them.
fn an_srq_gives_each_receive_back_once() {
    let queue = leak(SharedQueue::new(0, 2, 1));
    let work = |number| {
        let (region, mut segments) = (Usage::new(), SegmentList::default());
        let mut receive = ManuallyDrop::new(queue.begin_post().expect("a slot is free"));
        let id = receive.id;
        receive.record_use(QP, &region);
        ManuallyDrop::into_inner(receive).finish(number, SegmentList(vec![number]));
        assert!(queue.find_use(region.serial()).is_some());
        assert_eq!([0; 2].map(|_| queue.retire(id, &mut segments)), [Some(number), None]);
        assert_eq!((queue.find_use(region.serial()), segments.0), (None, vec![number]));
    };
    let other = spawn(2, move || work(2));
    work(1);
    other.join().unwrap();
}

/// A ring is a list of sequence numbers, which the proxy empties.
struct TwoRings([BiasedLock<Vec<u64>>; 2]);

impl RingSet for TwoRings {
    type Ring = Vec<u64>;

    fn first(&self) -> &BiasedLock<Vec<u64>> {
        &self.0[0]
    }

    fn own(&self) -> Option<&BiasedLock<Vec<u64>>> {
        self.0.get(threads::current()? - 1)
    }
}

/// Two threads post to one queue pair. Whichever ring the proxy then serves first, the requests
/// reach it in their order.
fn a_qp_keeps_its_order_when_it_changes_rings() {
    let rings = leak(Arc::new(TwoRings([Vec::new(), Vec::new()].map(BiasedLock::new))));
    let choice = leak(RingChoice::new(rings.clone()));
    let queue = leak(WorkQueue::new(QP, 0, Size { depth: 4, objects: 0 }).0);
    let taken = leak(AtomicU64::new(0));
    let post_to_ring = move || {
        let may_leave = |old: &Vec<u64>| old.is_empty() || Fault::EarlyMove.is_injected();
        with(choice.lock(may_leave), |ring| {
            // SAFETY: this thread holds the queue pair's ring. That is what the model checks.
            ring.push(unsafe { post(queue, 0, None) });
        });
    };
    let serve = move |index: usize| {
        with(rings.0[index].lock(), |ring| {
            for sequence in ring.drain(..) {
                assert_eq!(sequence, taken.load(Acquire), "a request has overtaken another");
                taken.store(sequence + 1, Release);
            }
        });
    };
    let other = spawn(2, post_to_ring);
    post_to_ring();
    serve(0);
    post_to_ring();
    other.join().unwrap();
    [1, 0].into_iter().for_each(serve);
    assert_eq!(taken.load(Acquire), 3);
}

fn check(preemptions: usize, model: fn()) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(preemptions);
    checker.check(model);
}

macro_rules! models {
    ($($model:ident, $preemptions:literal { $($control:ident: $fault:ident, $message:literal;)* })*) => {$(
        mod $model {
            #[test]
            fn holds() {
                super::check($preemptions, super::$model);
            }

            $(#[test]
            #[should_panic(expected = $message)]
            fn $control() {
                super::Fault::$fault.inject();
                super::check($preemptions, super::$model);
            })*
        }
    )*};
}

models! {
    a_biased_lock_excludes, 3 {
        fails_without_the_fence: NoFence, "Causality violation";
        fails_without_the_orderings: NoOrdering, "Causality violation";
        fails_without_waiting_for_the_owner: NoWaitForOwner, "Causality violation";
    }
    a_biased_lock_excludes_among_three, 2 {
        fails_without_the_fence: NoFence, "Causality violation";
    }
    each_request_is_retired_once, 3 {
        fails_without_the_orderings: NoOrdering, "Causality violation";
    }
    a_search_finds_an_outstanding_region, 3 {
        fails_without_the_orderings: NoOrdering, "left: Some(1)";
        fails_if_entries_are_overwritten_early: ShortUseLog, "Some(0)";
    }
    an_srq_gives_each_receive_back_once, 2 {
        fails_without_the_fence: NoFence, "Causality violation";
    }
    a_qp_keeps_its_order_when_it_changes_rings, 2 {
        fails_without_the_fence: NoFence, "Causality violation";
        fails_if_it_moves_early: EarlyMove, "overtaken";
    }
}
