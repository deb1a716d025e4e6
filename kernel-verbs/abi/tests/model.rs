//! The real ring and sleep code on loom's atomics, which try the orders that a machine may produce.

use std::sync::atomic::Ordering;

use kernel_verbs_abi::shared::{LINE_WORDS, Lines, Word};
use kernel_verbs_abi::sleep::{Activity, Sleeper, Waker};
use kernel_verbs_abi::submission::{self, Head};
use kernel_verbs_abi::verbs::{SendFlags, WorkCompletion};
use kernel_verbs_abi::{RingMemory, completion};
use loom::thread;

/// Without `ORDERED` it drops every ordering and fence, to show that the checks can fail.
#[derive(Debug, Default)]
struct Modelled<const ORDERED: bool>(loom::sync::atomic::AtomicU64);

impl<const ORDERED: bool> Word for Modelled<ORDERED> {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(if ORDERED { order } else { Ordering::Relaxed })
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, if ORDERED { order } else { Ordering::Relaxed });
    }

    fn full_fence() {
        if ORDERED {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Memory<const ORDERED: bool>(&'static [[Modelled<ORDERED>; LINE_WORDS]]);

impl<const ORDERED: bool> Lines for Memory<ORDERED> {
    type Word = Modelled<ORDERED>;
    type Control = Self;

    fn order(&self) -> u32 {
        self.0.len().ilog2()
    }

    fn line(&self, index: u64) -> &[Self::Word; LINE_WORDS] {
        &self.0[index as usize % self.0.len()]
    }
}

fn memory<const ORDERED: bool>(lines: usize) -> Memory<ORDERED> {
    Memory((0..lines).map(|_| Default::default()).collect::<Vec<_>>().leak())
}

fn ring<const ORDERED: bool>(lines: usize) -> RingMemory<Memory<ORDERED>> {
    RingMemory { control: memory(4), slots: memory(lines) }
}

fn check(model: fn()) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(model);
}

fn wait<T>(mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => thread::yield_now(),
        }
    }
}

/// Two requests go as one batch, and a third wraps around and fills two slots.
fn requests_arrive_whole<const ORDERED: bool>() {
    const WORDS: [u64; 3] = [1, 1, 5];
    let head = |id: usize| Head {
        id: id as u64 + 1,
        flags: SendFlags::INLINE,
        count: 8 * WORDS[id] as u32,
        ..Head::default()
    };
    let payload = |id: usize| (0..WORDS[id]).map(move |word| 10 * id as u64 + word + 1);
    let memory = ring::<ORDERED>(2);
    let guest = thread::spawn(move || {
        let producer = submission::Producer::new(memory);
        for id in 0..3 {
            wait(|| producer.has_room(head(id).slots()).then_some(()));
            producer.write(&head(id), |slot| payload(id).for_each(|word| slot.word(word)), id > 0);
        }
    });
    let (mut consumer, mut words) = (submission::Consumer::new(memory), [0; _]);
    for id in 0..3 {
        let form = wait(|| consumer.next_form().unwrap());
        assert_eq!(consumer.take(&form, &mut words), Some(head(id)));
        assert!(payload(id).eq(words[..WORDS[id] as usize].iter().copied()));
        consumer.release();
    }
    guest.join().unwrap();
}

/// Three completions go through two slots.
fn completions_arrive_whole<const ORDERED: bool>() {
    let entry = |id: u32| {
        completion::Entry::new(&WorkCompletion {
            id: id.into(),
            byte_len: id,
            qp_number: id,
            source_qp: id,
            ..Default::default()
        })
    };
    let memory = ring::<ORDERED>(1);
    let proxy = thread::spawn(move || {
        let mut producer = completion::Producer::new(memory);
        for id in 1..=3 {
            wait(|| (producer.room().unwrap() > 0).then_some(()));
            producer.push(entry(id));
        }
    });
    let consumer = completion::Consumer::new(memory);
    (1..=3).for_each(|id| assert_eq!(wait(|| consumer.take()), entry(id)));
    proxy.join().unwrap();
}

/// The guest posts twice, and the proxy tries to sleep before each. A doorbell is a count, as an
/// eventfd is; the proxy that waits for one after the guest has finished would wait for ever.
fn no_wake_up_is_lost<const ORDERED: bool>() {
    let (memory, mailbox) = (ring::<ORDERED>(2), memory::<ORDERED>(1));
    // Doorbells, and whether the guest has finished.
    let eventfd =
        &*Box::leak(Box::new((loom::sync::Mutex::new((0, false)), loom::sync::Condvar::new())));
    let signal = move |rings, finished| {
        let mut state = eventfd.0.lock().unwrap();
        *state = (state.0 + rings, finished);
        eventfd.1.notify_one();
    };
    let guest = thread::spawn(move || {
        let (producer, waker) = (submission::Producer::new(memory), Waker::default());
        for _ in 0..2 {
            producer.write(&Head::default(), |_| {}, true);
            if waker.must_wake(&mailbox.0[0][0], Activity::CALL) {
                signal(1, false);
            }
        }
        signal(0, true);
    });

    let (mut consumer, mut sleeper, mut taken) =
        (submission::Consumer::new(memory), Sleeper::new(), 0);
    let mut is_lost = false;
    while taken < 2 && !is_lost {
        sleeper.announce(&mailbox.0[0][0], Activity::CALL);
        if let Some(form) = consumer.next_form().unwrap() {
            consumer.take(&form, &mut [0; _]).unwrap();
            taken += 1;
        } else {
            let mut state = eventfd.0.lock().unwrap();
            while *state == (0, false) {
                state = eventfd.1.wait(state).unwrap();
            }
            is_lost = std::mem::take(&mut state.0) == 0;
        }
        sleeper.retract(&mailbox.0[0][0]);
    }
    guest.join().unwrap();
    assert!(!is_lost, "the proxy sleeps on a request");
}

macro_rules! models {
    ($($name:ident)*) => {$(
        mod $name {
            #[test]
            fn holds() {
                super::check(super::$name::<true>);
            }

            #[test]
            #[should_panic]
            fn fails_without_the_orderings() {
                super::check(super::$name::<false>);
            }
        }
    )*};
}

models!(requests_arrive_whole completions_arrive_whole no_wake_up_is_lost);
