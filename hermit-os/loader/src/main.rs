//! Starts a Hermit OS application. QEMU boots this image by PVH, with the application as initrd.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

extern crate alloc;

mod pvh;

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::arch::{asm, global_asm};
use core::fmt::{self, Write};
use core::num::NonZero;

use hermit_entry::boot_info::{BootInfo, HardwareInfo, PlatformInfo, RawBootInfo};
use hermit_entry::elf::KernelObject;
use linked_list_allocator::LockedHeap;
use vm_fdt::FdtWriter;
use x86_64::instructions::port::Port;

use self::pvh::StartInfo;

/// The kernel leaves alone all that lies below it, and so the loader's memory.
const KERNEL_ADDRESS: u64 = 2 << 20;
const KERNEL_STACK_BYTES: usize = 32 << 10;
const HEAP_BYTES: usize = 128 << 10;
const SERIAL_PORT: u16 = 0x3f8;
const EXIT_PORT: u16 = 0xf4;

global_asm!(include_str!("entry.s"), load = sym load, options(att_syntax));
global_asm!(include_str!("../../../hermit-app/src/builtins.s"));

#[global_allocator]
static ALLOCATOR: LockedHeap = LockedHeap::empty();
static mut HEAP: [u8; HEAP_BYTES] = [0; _];

extern "C" fn load(start: &StartInfo) -> ! {
    // SAFETY: this runs once, and nothing else names the static.
    unsafe { ALLOCATOR.lock().init((&raw mut HEAP).cast(), HEAP_BYTES) };
    let device_tree = describe_machine(start).expect("the device tree is well formed").leak();

    let file = start.first_module().expect("no application was given as the initrd");
    let kernel = KernelObject::parse(file).unwrap_or_else(|error| panic!("{error}"));
    assert!(kernel.start_addr().is_none(), "the application is not position-independent");
    let end = KERNEL_ADDRESS + kernel.mem_size() as u64;
    assert!(end <= file.as_ptr().addr() as u64, "the application does not fit: raise --memory");
    // SAFETY: between the loader and the initrd lies only unused RAM.
    let memory =
        unsafe { core::slice::from_raw_parts_mut(KERNEL_ADDRESS as *mut _, kernel.mem_size()) };
    let loaded = kernel.load_kernel(memory, KERNEL_ADDRESS);

    let hardware_info = HardwareInfo {
        phys_addr_range: 0..start.ram().map(|range| range.end).max().unwrap_or(0),
        serial_port_base: NonZero::new(SERIAL_PORT),
        device_tree: NonZero::new(device_tree.as_ptr().expose_provenance() as u64),
    };
    let info =
        BootInfo { hardware_info, load_info: loaded.load_info, platform_info: PlatformInfo::Fdt };
    let info = Box::into_raw(Box::new(RawBootInfo::from(info)));
    let stack =
        Box::into_raw(Box::<[u128]>::new_uninit_slice(KERNEL_STACK_BYTES / 16)).cast::<u8>();
    // SAFETY: this is the kernel's entry convention. It takes the bottom of its stack.
    unsafe {
        asm!(
            "mov rsp, {}",
            "jmp {}",
            in(reg) stack,
            in(reg) loaded.entry_point,
            in("rdi") info,
            in("rsi") 0_u64,
            options(noreturn),
        )
    }
}

fn describe_machine(start: &StartInfo) -> Result<Vec<u8>, vm_fdt::Error> {
    let mut tree = FdtWriter::new()?;
    let root = tree.begin_node("")?;
    tree.property_string("compatible", "hermit,pvh")?;
    tree.property_u32("#address-cells", 2)?;
    tree.property_u32("#size-cells", 2)?;
    let memory = start.ram().map(|range| ("memory", range.start, range.end - range.start));
    for (name, address, length) in memory.chain([("hermit,rsdp", start.rsdp, 1)]) {
        let node = tree.begin_node(&format!("{name}@{address:x}"))?;
        tree.property_array_u64("reg", &[address, length])?;
        tree.end_node(node)?;
    }
    let chosen = tree.begin_node("chosen")?;
    tree.property_string("bootargs", start.command_line())?;
    tree.end_node(chosen)?;
    tree.end_node(root)?;
    tree.finish()
}

struct Serial;

impl Write for Serial {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: the port only passes the byte to the launcher.
        text.bytes().for_each(|byte| unsafe { Port::new(SERIAL_PORT).write(byte) });
        Ok(())
    }
}

/// Ends as the kernel would.
#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let _ = writeln!(Serial, "cannot load Hermit OS: {}\nexit status 1", info.message());
    loop {
        // SAFETY: the port ends QEMU.
        unsafe { Port::new(EXIT_PORT).write(0_u32) };
    }
}
