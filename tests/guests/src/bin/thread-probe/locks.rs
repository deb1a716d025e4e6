//! Mutexes, condition variables and parking, and the runtime's own uses of them.

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use hermit_app::sync::{Condvar, Mutex};
use hermit_app::{println, thread};
use kernel_verbs::time::Instant;

const THREADS: usize = 8;

fn on_all_threads(act: impl Fn(usize) + Sync) {
    let act = &act;
    thread::scope(|scope| (0..THREADS).for_each(|index| drop(scope.spawn(move || act(index)))));
}

pub fn mutex_excludes() {
    let total = Mutex::new(0);
    on_all_threads(|_| {
        for round in 0..2000 {
            let mut total = total.lock();
            let before = *total;
            if round % 500 == 0 {
                thread::sleep(Duration::from_millis(1));
            }
            *total = core::hint::black_box(before) + 1;
        }
    });
    assert_eq!(total.into_inner(), THREADS * 2000);
}

/// One lost wake-up would stop all of them.
pub fn condvar_passes_turns() {
    let (turn, changed) = (Mutex::new(0), Condvar::new());
    on_all_threads(|index| {
        for _ in 0..25 {
            *changed.wait_while(turn.lock(), |turn| *turn % THREADS != index) += 1;
            changed.notify_all();
        }
    });
    assert_eq!(turn.into_inner(), THREADS * 25);
}

pub fn timeouts_end_waits() {
    on_all_threads(|index| {
        let timeout = Duration::from_millis(5 * index as u64);
        let (start, lock, never) = (Instant::now(), Mutex::new(()), Condvar::new());
        thread::sleep(timeout);
        thread::park_timeout(timeout);
        while !never.wait_timeout(lock.lock(), timeout).1 {}
        assert!(start.elapsed() >= 3 * timeout);
    });

    thread::current().unpark();
    thread::park();
    let parked = thread::spawn(thread::park);
    thread::sleep(Duration::from_millis(20));
    assert!(!parked.is_finished());
    parked.thread().unpark();
    parked.join();
}

pub fn threads_share_the_heap() {
    on_all_threads(|index| {
        let mut live = vec![Vec::new(); 32];
        for round in 0..3000 {
            let old = core::mem::replace(&mut live[round % 32], vec![index; round * 37 % 600]);
            assert!(old.iter().all(|&mark| mark == index));
        }
    });
}

/// Each line is longer than a slot of the console.
pub fn print_at_once() {
    on_all_threads(|index| (0..50).for_each(|_| println!("{index:-<300}{index:->300}")));
}

pub fn block_for_ever() {
    let lock = Mutex::new(());
    on_all_threads(|_| {
        let _held = lock.lock();
        println!("ready");
        thread::park();
    });
}
