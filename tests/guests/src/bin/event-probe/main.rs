//! The event loop, for the end-to-end tests. The first argument says what to do.

#![no_std]
#![no_main]

extern crate alloc;

mod connections;
mod futures;
mod loopback;
mod streams;
mod threads;
mod wait_sets;

use alloc::vec::Vec;

use kernel_verbs::{Context, Result};

hermit_app::entry!(main);

fn main() -> Result<()> {
    let context = Context::open()?;
    let number = |text: &str| text.parse::<u16>().expect("a number");
    match hermit_app::args().collect::<Vec<_>>()[..] {
        ["futures"] => futures::check_all(&context),
        ["wait-sets"] => wait_sets::check_all(&context),
        ["threads", rounds] => threads::pass_around(&context, number(rounds).into()),
        ["take-turns"] => threads::take_turns(&context),
        ["until-lost"] => futures::wait_until_lost(&context),
        ["echo", "tasks"] => streams::echo_with_futures(&context),
        ["echo", "wait-set"] => streams::echo_with_wait_set(),
        ["serve", style, host, count] => {
            connections::serve(&context, style, host, number(count).into())
        }
        [mode @ ("hold" | "drop-one"), host, port, count] => connections::hold(
            &context,
            host,
            number(port),
            number(count).into(),
            mode == "drop-one",
        ),
        ["stall", host, port] => connections::stall(&context, host, number(port)),
        ref other => panic!("unknown arguments {other:?}"),
    }
}
