//! Exercises the runtime. The first argument says how.

#![no_std]
#![no_main]

extern crate alloc;

mod failures;
mod memory;
mod registration;

use core::time::Duration;

use hermit_app::{eprintln, print, println};
use kernel_verbs::time::{Instant, sleep_until};

hermit_app::entry!(main);

fn main() -> Result<u8, &'static str> {
    let mut arguments = hermit_app::args();
    match arguments.next().ok_or("the first argument must name a check")? {
        "echo" => arguments.for_each(|argument| print!("{argument}\0")),
        "exit" => return arguments.next().and_then(|text| text.parse().ok()).ok_or("no status"),
        "count" => count_on_both_streams(),
        "clock" => print_the_time(),
        "wait-for-stop" => wait_for_stop(),
        "longest-gap" => print_the_longest_gap(),
        "hang" => hang(),
        "copies" => memory::check_copies(),
        "heap" => memory::check_heap(),
        "six-gib" => memory::check_six_gib(),
        "register" => registration::check_every_kind().expect("every verb succeeds"),
        failure => failures::cause(failure)?,
    }
    Ok(0)
}

/// Many times what the console holds.
fn count_on_both_streams() {
    for number in 0..5000 {
        if number % 3 == 0 { eprintln!("{number}") } else { println!("{number}") }
    }
}

fn print_the_time() {
    let start = Instant::now();
    for tick in 1..=150 {
        sleep_until(start + tick * Duration::from_millis(10));
        println!("{}", start.elapsed().as_secs_f64());
    }
}

fn wait_for_stop() {
    println!("ready");
    while !kernel_verbs::stop_requested() {
        sleep_until(Instant::now() + Duration::from_millis(10));
    }
    println!("stopped in order");
}

/// Watches the clock until Ctrl-C, and prints its longest step in whole seconds.
fn print_the_longest_gap() {
    let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
    println!("ready");
    let mut is_stopping = false;
    while !is_stopping {
        is_stopping = kernel_verbs::stop_requested();
        let now = Instant::now();
        assert!(now >= last, "the clock ran backwards");
        (last, longest) = (now, longest.max(now - last));
    }
    println!("{}", longest.as_secs());
}

fn hang() {
    println!("ready");
    loop {
        sleep_until(Instant::now() + Duration::from_secs(3600));
    }
}
