//! Exercises the runtime's threads. Each argument names a check, which panics if it fails.

#![no_std]
#![no_main]

extern crate alloc;

mod failures;
mod lifetime;
mod locks;
mod scheduling;
mod verbs;

use hermit_app::{println, thread};

hermit_app::entry!(main);

fn main() -> kernel_verbs::Result<()> {
    for check in hermit_app::args() {
        match check {
            "count" => println!("{} processors", thread::available_parallelism()),
            "join" => lifetime::join_gives_results(),
            "locals" => lifetime::each_thread_has_its_own_values(),
            "reuse" => lifetime::stacks_are_reused(),
            "limits" => lifetime::limits_give_errors(),
            "mutex" => locks::mutex_excludes(),
            "condvar" => locks::condvar_passes_turns(),
            "timeouts" => locks::timeouts_end_waits(),
            "heap" => locks::threads_share_the_heap(),
            "print" => locks::print_at_once(),
            "blocked" => locks::block_for_ever(),
            "preemption" => scheduling::threads_that_never_block_take_turns(),
            "registers" => scheduling::registers_survive_preemption(),
            "processors" => scheduling::every_processor_runs_a_thread(),
            "sleepers" => verbs::every_thread_sleeps_for_its_completions()?,
            failure => failures::cause(failure),
        }
        println!("{check} passed");
    }
    Ok(())
}
