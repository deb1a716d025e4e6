//! A unikernel runtime for `kernel-verbs` applications, on stable Rust.
//!
//! An image built on it is one ELF file that `univerbs run` boots under QEMU or starts as a Linux
//! process. Before `main` runs it has a heap, a console, its arguments and an attached proxy.
//!
//! ```ignore
//! #![no_std]
//! #![no_main]
//!
//! hermit_app::entry!(main);
//!
//! fn main() {
//!     for name in hermit_app::args() {
//!         hermit_app::println!("Hello, {name}");
//!     }
//! }
//! ```
//!
//! The package's `build.rs` calls `hermit_app_build::link_images()`, and its profiles set
//! `panic = "abort"`.
//!
//! `main` has a stack of 2 MiB, and can start more [threads](thread). On any of them, a panic, a
//! CPU fault, a stack overflow or an exhausted heap prints its cause and a backtrace, and ends the
//! run with status 1.

#![no_std]

extern crate alloc;

mod alias;
mod backtrace;
mod builtins;
mod console;
mod constructors;
pub mod env;
mod exit;
mod file_server;
pub mod fs;
mod heap;
#[doc(hidden)]
pub mod kernel;
mod layout;
mod machine;
pub mod memory;
mod platform;
mod process;
mod qemu;
mod start;
pub mod sync;
pub mod thread;
mod tls;
mod types;

pub use console::{Console, stderr, stdout};
pub use exit::{Termination, exit, panic};
pub use fs::stdin;
pub use layout::args;

/// Names the function that the image runs. It takes no arguments and returns a [`Termination`].
#[macro_export]
macro_rules! entry {
    ($main:path) => {
        const _: () = {
            #[allow(unsafe_code)]
            #[unsafe(export_name = "hermit_app_main")]
            fn __hermit_app_main() -> u8 {
                $crate::Termination::report($main())
            }

            #[panic_handler]
            fn __hermit_app_panic(info: &::core::panic::PanicInfo<'_>) -> ! {
                $crate::panic(info)
            }
        };
    };
}

/// Prints to standard output.
#[macro_export]
macro_rules! print {
    ($($argument:tt)*) => { $crate::stdout().print(::core::format_args!($($argument)*)) };
}

/// Prints a line to standard output.
#[macro_export]
macro_rules! println {
    () => { $crate::print!("\n") };
    ($($argument:tt)*) => { $crate::print!("{}\n", ::core::format_args!($($argument)*)) };
}

/// Prints to standard error.
#[macro_export]
macro_rules! eprint {
    ($($argument:tt)*) => { $crate::stderr().print(::core::format_args!($($argument)*)) };
}

/// Prints a line to standard error.
#[macro_export]
macro_rules! eprintln {
    () => { $crate::eprint!("\n") };
    ($($argument:tt)*) => { $crate::eprint!("{}\n", ::core::format_args!($($argument)*)) };
}
