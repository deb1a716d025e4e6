//! Threads that share verbs objects. The first argument is a number of rounds, and each further one
//! names a check, which panics if it fails.

#![no_std]
#![no_main]

extern crate alloc;

mod control;
mod setup;
mod traffic;

use hermit_app::println;

use crate::setup::Setup;

hermit_app::entry!(main);

fn main() -> kernel_verbs::Result<()> {
    let mut arguments = hermit_app::args();
    let rounds = arguments.next().and_then(|rounds| rounds.parse().ok()).expect("a number");
    for check in arguments {
        let setup = &Setup::new(rounds)?;
        match check {
            "own-queues" => traffic::each_thread_has_its_own_queues(setup),
            "post-and-poll" => traffic::one_thread_posts_and_another_polls(setup),
            "one-qp" => traffic::threads_share_a_qp_and_a_cq(setup),
            "take-turns" => traffic::a_qp_keeps_its_order_as_threads_take_turns(setup),
            "one-srq" => traffic::workers_share_an_srq(setup),
            "futures" => traffic::each_thread_awaits_its_own_requests(setup),
            "rings" => control::each_thread_opens_one_ring(setup),
            "resize" => control::a_cq_is_resized_under_its_pollers(setup),
            "reset" => control::a_qp_is_reset_under_its_posters(setup),
            "drop" => control::regions_are_dropped_while_another_thread_polls(setup),
            "slow-call" => control::posts_and_polls_go_on_during_a_hypercall(setup),
            other => panic!("unknown check {other}"),
        }?;
        println!("{check} passed");
    }
    Ok(())
}
