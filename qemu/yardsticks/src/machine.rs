//! The bare guest of `bare.s`, booted under QEMU or started as a process, and timing beside it.
#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use harness::{binary, run, workspace};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::{Pid, Signal, kill_process};

use crate::statistics::median;

/// The launcher's machine, accelerator and processor.
const QEMU: &str = "-nodefaults -no-user-config -no-reboot -display none -bios qboot.rom \
    -machine microvm,pcie=on,pic=off,pit=off,rtc=off,isa-serial=off,ioapic2=off,x-option-roms=off,memory-backend=ram \
    -accel tcg,thread=multi,tb-size=32 -cpu qemu64 -smp 1,maxcpus=2 -m 1G";
const MODE_ADDRESS: u64 = 0x10_0000;
pub const MEASURING_TIME: Duration = Duration::from_millis(150);

/// What runs a guest, bare or ours.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Guest {
    Process,
    Qemu,
}

impl Guest {
    /// The flags of `univerbs` that choose it.
    pub fn flags(self) -> &'static str {
        self.pick("--guest process", "--accel tcg")
    }

    pub fn pick<T>(self, for_process: T, for_qemu: T) -> T {
        if self == Self::Process { for_process } else { for_qemu }
    }
}

impl fmt::Display for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.pick("process", "QEMU"))
    }
}

/// What the bare guest does, numbered as in `bare.s`.
#[derive(Clone, Copy)]
pub enum Mode {
    Exit,
    Bounce,
    Doorbell,
    WriteLatency,
    ReadLatency,
    SendLatency,
    WriteRate,
    SendRate,
}

fn assemble(name: &str, definitions: &[&str]) -> String {
    let output = binary().with_file_name(name);
    let flags = "-nostdlib -static -no-pie -Wa,--fatal-warnings \
        -Wl,-Ttext-segment=0x200000,--build-id=none -o";
    let source = workspace().join("qemu/yardsticks/src/bare.s");
    let mut cc = Command::new("cc");
    run(cc.args(definitions).args(flags.split_whitespace()).args([&output, &source])).success();
    output.display().to_string()
}

/// A shared mapping of a new file.
pub struct Shared {
    pub file: File,
    start: *mut u8,
    length: usize,
}

impl Shared {
    pub fn new(length: usize) -> Self {
        let file = File::from(memfd_create("yardstick", MemfdFlags::empty()).unwrap());
        file.set_len(length as u64).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start = unsafe { mmap(ptr::null_mut(), length, access, MapFlags::SHARED, &file, 0) };
        Self { start: start.unwrap().cast(), file, length }
    }

    pub fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the mapping has this length and outlives the borrow, and atomics allow the guest
        // to write to it meanwhile.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.length) }
    }

    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: as in `bytes`, and a mapping starts on a page. Only one thread of this process
        // uses it, so accesses of the two sizes cannot race.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.length / 4) }
    }

    /// Overwrites this mapping with `source`, by the C library's `memcpy`.
    pub fn copy_from(&mut self, source: &Self) {
        assert_eq!(self.length, source.length);
        // SAFETY: they are two different mappings of this length, and no guest has either.
        unsafe { ptr::copy(source.start, std::hint::black_box(self.start), self.length) };
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: `new` made this mapping, and every view of it borrows `self`.
        unsafe { munmap(self.start.cast(), self.length) }.unwrap();
    }
}

/// The command that starts the bare guest, and its RAM.
pub fn machine(guest: Guest, mode: Mode) -> (Command, Shared) {
    static KERNEL: LazyLock<String> = LazyLock::new(|| assemble("bare-guest", &[]));
    static PROGRAM: LazyLock<String> =
        LazyLock::new(|| assemble("bare-process", &["-Wa,--defsym,PROCESS=1"]));

    let ram = Shared::new(1 << 30);
    ram.file.write_all_at(&[mode as u8], MODE_ADDRESS).unwrap();
    let mut command;
    if guest == Guest::Process {
        command = Command::new(&*PROGRAM);
        command.stdin(ram.file.try_clone().unwrap());
    } else {
        let path = format!("/proc/self/fd/{}", ram.file.as_raw_fd());
        command = Command::new("qemu-system-x86_64");
        command.args(QEMU.split_whitespace()).args(["-kernel", &KERNEL, "-object"]);
        command.arg(format!("memory-backend-file,id=ram,share=on,size=1G,mem-path={path}"));
    }
    (command, ram)
}

/// The median time of a call in µs. It times `batch` calls at once, so that the clock costs nothing.
pub fn microseconds(measuring_time: Duration, batch: u32, mut call: impl FnMut()) -> f64 {
    call();
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || began.elapsed() < measuring_time {
        let start = Instant::now();
        (0..batch).for_each(|_| call());
        times.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(batch));
    }
    median(times)
}

/// Runs `measure` beside the guest. A guest that ended meanwhile would leave it waiting for ever, so
/// that ends this program.
pub fn beside(mut command: Command, measure: impl FnOnce() -> f64) -> f64 {
    /// Ends the guest even if `measure` panics.
    struct Killer(Pid);

    impl Drop for Killer {
        fn drop(&mut self) {
            kill_process(self.0, Signal::KILL).unwrap();
        }
    }

    let mut guest = command.spawn().unwrap();
    let killer = Killer(Pid::from_child(&guest));
    let watcher = std::thread::spawn(move || {
        let status = guest.wait().unwrap();
        if status.signal() != Some(Signal::KILL.as_raw()) {
            eprintln!("the bare guest ended early ({status})");
            std::process::exit(1);
        }
    });
    let measured = measure();
    drop(killer);
    watcher.join().unwrap();
    measured
}
