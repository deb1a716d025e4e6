//! The thread that turns timers and Ctrl-C into signals.

use core::sync::atomic::Ordering::SeqCst;

use hermit_app::thread::Builder;
use kernel_verbs::stop_requested;
use linux_raw_sys::general::{SI_KERNEL, SIGINT};

use crate::signals::{self, Info, Target};
use crate::{timers, wait};

/// Starts it. As the runtime's first spawned thread, it also starts the scheduler.
pub fn start() {
    Builder::new().stack_size(16 << 10).spawn(run).expect("too little memory: raise --memory");
}

fn run() {
    let mut has_stopped = false;
    loop {
        let next_timer = timers::expire();
        let stop_is_new = || stop_requested() && !has_stopped;
        let has_news = || (timers::HAVE_CHANGED.swap(false, SeqCst) || stop_is_new()).then_some(());
        let _ = wait::without_signals(next_timer, has_news);
        if stop_is_new() {
            has_stopped = true;
            let _ = signals::send(Target::Process, Info::new(SIGINT, SI_KERNEL as i32));
        }
    }
}
