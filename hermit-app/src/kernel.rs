//! What `hermit-app/linux` needs in order to run a program in user mode. It is no part of the
//! public API, and works only in QEMU. An image that calls none of it links none of it.

use core::ops::Range;

pub use crate::file_server::{Call, notices};
use crate::layout;
pub use crate::qemu::{
    Context, Execution, PROXY_INTERRUPTED, Registers, Trap, VECTOR_BYTES, WAKEUPS,
    device_addresses, fence_other_threads, flush_translations, futex_wait, futex_wake, ram_at,
};

/// The addresses that the runtime uses or may come to use: its image, the devices, and its views
/// of RAM.
pub fn reserved_addresses() -> [Range<usize>; 3] {
    use hermit_app_abi::{HIGH_RAM_ADDRESS, IMAGE, LOW_RAM_BYTES};
    [
        IMAGE as usize..layout::sections().writable.end as usize,
        LOW_RAM_BYTES as usize..HIGH_RAM_ADDRESS as usize,
        layout::RAM_BASE as usize..layout::THREAD_STACKS.end,
    ]
}

/// The size of the heap.
pub fn heap_bytes() -> usize {
    layout::heap().len()
}
