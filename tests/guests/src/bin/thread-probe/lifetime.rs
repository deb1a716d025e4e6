//! How threads start and end, and what each has for itself.

use alloc::collections::BTreeSet;
use alloc::string::ToString;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::hint::black_box;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use hermit_app::sync::Mutex;
use hermit_app::thread::{self, Builder, SpawnError};

pub fn join_gives_results() {
    let nested =
        |number| move || (thread::current().id(), thread::spawn(move || number * 2).join());
    let threads: Vec<_> = (0..10).map(|number| thread::spawn(nested(number))).collect();
    let mut ids = BTreeSet::from([thread::current().id()]);
    for (number, thread) in (0..).zip(threads) {
        let id = thread.thread().id();
        assert_eq!(thread.join(), (id, number * 2));
        assert!(ids.insert(id));
    }

    let mut borrowed = [0; 5];
    thread::scope(|scope| {
        for (number, element) in (1..).zip(&mut borrowed) {
            scope.spawn(move || {
                thread::sleep(Duration::from_millis(20));
                *element = number;
            });
        }
    });
    assert_eq!(borrowed, [1, 2, 3, 4, 5]);

    let use_much_stack = || black_box(&mut [7_u8; 3 << 20])[0];
    assert_eq!(Builder::new().stack_size(8 << 20).spawn(use_much_stack).unwrap().join(), 7);
}

pub fn each_thread_has_its_own_values() {
    static DROPPED: AtomicUsize = AtomicUsize::new(0);

    struct AddsWhenDropped(usize);

    impl Drop for AddsWhenDropped {
        fn drop(&mut self) {
            // A scope that did not wait for the destructors would end meanwhile.
            thread::sleep(Duration::from_millis(20));
            DROPPED.fetch_add(self.0, SeqCst);
        }
    }

    hermit_app::thread_local! {
        static NUMBER: Cell<usize> = Cell::new(1000);
        static OWNED: RefCell<Option<AddsWhenDropped>> = RefCell::new(None);
    }

    NUMBER.set(77);
    let use_both = |number| {
        assert_eq!(NUMBER.get(), 1000);
        NUMBER.set(number);
        OWNED.with_borrow_mut(|owned| *owned = Some(AddsWhenDropped(number)));
        for _ in 0..10 {
            thread::sleep(Duration::from_millis(1));
            assert_eq!(NUMBER.get(), number);
        }
    };
    // The second round gets the stacks of the first.
    for round in 1..=2 {
        thread::scope(|scope| (1..=10).for_each(|n| drop(scope.spawn(move || use_both(n)))));
        assert_eq!((NUMBER.get(), DROPPED.load(SeqCst)), (77, round * 55));
    }
}

/// Together the stacks are larger than the guest.
pub fn stacks_are_reused() {
    for number in 0..300 {
        let thread = Builder::new().stack_size(8 << 20).spawn(move || number);
        assert_eq!(thread.unwrap().join(), number);
    }
}

pub fn limits_give_errors() {
    for bytes in [1 << 40, usize::MAX] {
        let error = Builder::new().stack_size(bytes).spawn(|| ()).unwrap_err();
        assert_eq!(error, SpawnError::OutOfMemory(bytes));
    }

    let gate = Mutex::new(());
    thread::scope(|scope| {
        let _closed = gate.lock();
        let spawn = || Builder::new().stack_size(0).spawn_scoped(scope, || drop(gate.lock()));
        assert_eq!(core::iter::from_fn(|| spawn().ok()).count(), 4096);
        assert!(spawn().unwrap_err().to_string().starts_with("4096 threads are running"));
    });
    thread::spawn(|| ()).join();
}
