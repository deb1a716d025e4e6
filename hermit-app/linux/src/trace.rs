//! A line on standard error for each system call, if the user asks for it.

use alloc::format;
use alloc::string::String;

use hermit_app::{env, eprintln};
use linux_raw_sys::general as linux;
use spin::Once;

use crate::errno::Result;
use crate::user;

const VARIABLE: &str = "UNIVERBS_TRACE";

/// Notes a call that `thread` has made.
pub fn note(thread: u32, number: u32, arguments: [usize; 6], outcome: Result) {
    static IS_WANTED: Once<bool> = Once::new();

    if *IS_WANTED.call_once(|| env::var(VARIABLE).is_some()) {
        let [a, b, c, d, ..] = arguments;
        let outcome = outcome.map_or_else(|errno| format!("{errno}"), |it| format!("{it:#x}"));
        let path = path_of(number, arguments).unwrap_or_default();
        eprintln!(
            "thread {thread}: call {number}({a:#x}, {b:#x}, {c:#x}, {d:#x}) = {outcome}{path}"
        );
    }
}

/// The path of a call that looks for a file. A missing file is the commonest reason for a failure.
fn path_of(number: u32, [first, second, ..]: [usize; 6]) -> Option<String> {
    let address = match number {
        linux::__NR_open | linux::__NR_stat | linux::__NR_access | linux::__NR_readlink => first,
        linux::__NR_openat | linux::__NR_newfstatat | linux::__NR_faccessat2 => second,
        _ => return None,
    };
    Some(format!(" \"{}\"", user::read_path(address).ok()?.escape_ascii()))
}
