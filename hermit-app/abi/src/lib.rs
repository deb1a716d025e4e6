//! What a `hermit-app` image and its launcher agree on: the layout of guest RAM, the boot
//! information and the console.
//!
//! Both share the file that holds the guest's RAM. By offset in that file:
//!
//! | from | holds |
//! |---|---|
//! | 0 | the firmware |
//! | [`BOOT_INFO`] | [`BootInfo`], written before the boot |
//! | [`CONSOLE`] | 256 [`ConsoleSlot`]s |
//! | [`files::CHANNEL`] | the calls to the [file server](files), and the variables |
//! | [`ARGUMENTS`] | the arguments, each followed by a zero byte |
//! | [`IMAGE`] | the image, and then what [`Layout`] describes |

#![no_std]

pub mod files;
pub mod linux;
pub mod process;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The owner of the ELF note that marks an image. The note's type is [`VERSION`].
pub const NOTE_NAME: &str = "hermit-app";
/// Changes when an older image could no longer boot. Additions leave it alone.
pub const VERSION: u32 = 1;

/// Offset of the [`BootInfo`].
pub const BOOT_INFO: u64 = 0x10_0000;
/// Offset of the console's slots.
pub const CONSOLE: u64 = 0x10_1000;
/// Offset of the arguments.
pub const ARGUMENTS: u64 = 0x18_0000;
/// Offset, physical address and virtual address of the image.
pub const IMAGE: u64 = 0x20_0000;

/// Room for the arguments and their terminators.
pub const MAX_ARGUMENT_BYTES: u64 = IMAGE - ARGUMENTS;
/// RAM, and each part of a [`Layout`], is a multiple of this size.
pub const LARGE_PAGE_BYTES: u64 = 2 << 20;
/// The most RAM whose page tables fit their part of the [`Layout`].
pub const MAX_RAM_BYTES: u64 = 256 << 30;
/// The most processors of a guest.
pub const MAX_CPUS: u8 = 64;
/// RAM up to this offset starts at physical address 0. The PCI hole follows it.
pub const LOW_RAM_BYTES: u64 = 3 << 30;
/// The physical address of the rest of RAM.
pub const HIGH_RAM_ADDRESS: u64 = 4 << 30;

/// The I/O port to which a QEMU guest writes the number of a filled [`ConsoleSlot`]. A process
/// guest writes it to its standard output.
pub const CONSOLE_PORT: u16 = 0xe9;
/// The ivshmem peer whose vector 0 is the proxy's doorbell.
pub const PROXY_PEER: u16 = 0;

/// The physical address of the byte at `offset` in the RAM file.
pub const fn physical_address(offset: u64) -> u64 {
    if offset < LOW_RAM_BYTES { offset } else { offset - LOW_RAM_BYTES + HIGH_RAM_ADDRESS }
}

/// The offsets of what follows the image. Each part ends where the next begins.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The stack.
    pub stack: u64,
    /// The page tables of a QEMU guest.
    pub page_tables: u64,
    /// The heap, which takes the rest of RAM.
    pub heap: u64,
}

impl Layout {
    /// The layout behind an image that ends at `image_end`.
    pub const fn after(image_end: u64) -> Self {
        let stack = image_end.next_multiple_of(LARGE_PAGE_BYTES);
        Self { stack, page_tables: stack + LARGE_PAGE_BYTES, heap: stack + 2 * LARGE_PAGE_BYTES }
    }
}

/// What the launcher tells a guest.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BootInfo {
    /// [`BootInfo::MAGIC`].
    pub magic: u64,
    /// The size of the RAM file.
    pub ram_bytes: u64,
    /// The length of the arguments, terminators included.
    pub argument_bytes: u32,
    /// A process guest's descriptor of the mailbox. Its RAM file is its standard input.
    pub mailbox_fd: i32,
    /// A process guest's descriptor of the eventfd that wakes the proxy.
    pub doorbell_fd: i32,
    /// A process guest's descriptor of the eventfd that the proxy writes.
    pub interrupt_fd: i32,
    /// The number of processors. Their APIC identifiers count from 0.
    pub cpus: u64,
}

impl BootInfo {
    /// Tells boot information from whatever else an image may find.
    pub const MAGIC: u64 = u64::from_le_bytes(*b"hermit-a");
}

/// One piece of output. The guest waits until a slot is [`FREE`](Self::FREE), fills it and
/// announces its number; the launcher reads it and frees it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConsoleSlot {
    /// What the slot holds.
    pub kind: u8,
    /// How many of `bytes` count.
    pub length: u8,
    /// The text, or the exit status.
    pub bytes: [u8; Self::CAPACITY],
}

impl ConsoleSlot {
    /// The most bytes in one slot.
    pub const CAPACITY: usize = 254;
    /// The guest may fill the slot.
    pub const FREE: u8 = 0;
    /// Text for standard output.
    pub const STDOUT: u8 = 1;
    /// Text for standard error.
    pub const STDERR: u8 = 2;
    /// The guest has ended; the first byte is its status.
    pub const EXIT: u8 = 3;
    /// A [`Frame`], from which the launcher prints a backtrace. The thread's stack must stay as it is.
    pub const FRAME: u8 = 4;

    /// The offset of slot `number` in the RAM file.
    pub const fn offset(number: u8) -> u64 {
        CONSOLE + number as u64 * size_of::<Self>() as u64
    }
}

/// Where a thread is.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Frame {
    /// `rip`.
    pub instruction: u64,
    /// `rsp`.
    pub stack_pointer: u64,
    /// `rbp`.
    pub frame_pointer: u64,
    /// `cr3`, in a QEMU guest.
    pub page_table: u64,
}

/// The signal that makes a thread of a process guest send its [`Frame`] and stand still. It is
/// `SIGURG`, which older images ignore. A QEMU guest does the same on an NMI.
pub const FRAME_SIGNAL: i32 = 23;

const _: () = assert!(ConsoleSlot::offset(u8::MAX) + size_of::<ConsoleSlot>() as u64 <= ARGUMENTS);
