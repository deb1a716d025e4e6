//! A line on standard error for each system call, if the user asks for it.

use alloc::format;
use alloc::string::String;

use hermit_app::{env, eprintln};
use hermit_app_abi::linux as ours;
use linux_raw_sys::general as linux;
use spin::Once;
use syscalls::Sysno;

use crate::errno::Result;
use crate::user;

/// `--trace` sets it.
const VARIABLE: &str = "UNIVERBS_TRACE";

/// Notes a call that `thread` has made.
pub fn note(thread: u32, number: u32, arguments: [usize; 6], outcome: Result) {
    static IS_WANTED: Once<bool> = Once::new();

    if *IS_WANTED.call_once(|| env::var(VARIABLE).is_some()) {
        let [a, b, c, d, ..] = arguments;
        let outcome = outcome.map_or_else(|errno| format!("{errno}"), |it| format!("{it:#x}"));
        let path = path_of(number, arguments).unwrap_or_default();
        let name = name_of(number).map_or_else(|| format!("call_{number}"), String::from);
        eprintln!(
            "trace: thread {thread}: {name}({a:#x}, {b:#x}, {c:#x}, {d:#x}) = {outcome}{path}"
        );
    }
}

fn name_of(number: u32) -> Option<&'static str> {
    match number {
        ours::SLEEP => Some("univerbs_sleep"),
        ours::END_SLEEP => Some("univerbs_end_sleep"),
        ours::PHYSICAL_ADDRESS => Some("univerbs_physical_address"),
        ours::PIN => Some("univerbs_pin"),
        ours::UNPIN => Some("univerbs_unpin"),
        _ => Sysno::new(number as usize).map(|call| call.name()),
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
