//! The program's address space.
//!
//! A *region* says what a range of addresses shows. A page gets a *frame* of RAM only when it is
//! first used, so a reservation costs nothing.

mod frames;
mod page_table;
mod pins;
mod regions;
mod space;

use alloc::string::String;

use hermit_app::sync::Mutex;

pub use self::frames::total_bytes;
pub use self::page_table::{PAGE_BYTES, Protection, show_device_page};
pub use self::regions::{Backing, Contents, END, Region};
pub use self::space::{Fault, Space};

pub static SPACE: Mutex<Space> = Mutex::new(Space::new());

/// The RAM that the program can still use.
pub fn free_bytes() -> u64 {
    SPACE.lock().free_bytes()
}

/// The text of `/proc/self/maps`.
pub fn maps() -> String {
    alloc::format!("{}", SPACE.lock().regions())
}
