//! What QEMU and the host can do with no univerbs in between.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use harness::{binary, run, workspace};
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::report::median;

/// The launcher's machine, accelerator and processor.
const QEMU: &str = "-nodefaults -no-user-config -no-reboot -display none -bios qboot.rom \
    -machine microvm,pcie=on,pic=off,pit=off,rtc=off,isa-serial=off,ioapic2=off,x-option-roms=off,memory-backend=ram \
    -accel tcg,thread=multi,tb-size=32 -cpu qemu64 -smp 1,maxcpus=2 -m 1G";
const MODE: u64 = 0x10_0000;
const BALL: usize = 0x10_1000;
const MEASURING_TIME: Duration = Duration::from_millis(300);

static GUEST: LazyLock<String> = LazyLock::new(|| {
    let output = binary().with_file_name("bare-guest");
    let flags = "-nostdlib -static -no-pie -Wl,-Ttext-segment=0x200000,--build-id=none -o";
    let source = workspace().join("qemu/yardsticks/src/bare.s");
    run(Command::new("cc").args(flags.split(' ')).args([&output, &source])).success();
    output.display().to_string()
});

/// A shared mapping of a new file.
struct Shared {
    file: File,
    start: *mut u8,
    bytes: usize,
}

impl Shared {
    fn new(bytes: usize) -> Self {
        let file = File::from(memfd_create("yardstick", MemfdFlags::empty()).unwrap());
        file.set_len(bytes as u64).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address.
        let start = unsafe { mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, &file, 0) };
        Self { start: start.unwrap().cast(), file, bytes }
    }

    fn word(&self) -> &AtomicU32 {
        assert!(BALL < self.bytes);
        // SAFETY: the word is mapped and aligned, and this process uses it only as an atomic.
        unsafe { AtomicU32::from_ptr(self.start.add(BALL).cast()) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { munmap(self.start.cast(), self.bytes) }.unwrap();
    }
}

fn machine(mode: u32) -> (Command, Shared) {
    let (mut qemu, ram) = (Command::new("qemu-system-x86_64"), Shared::new(1 << 30));
    ram.file.write_all_at(&mode.to_le_bytes(), MODE).unwrap();
    let path = format!("/proc/self/fd/{}", ram.file.as_raw_fd());
    qemu.args(QEMU.split_whitespace()).args(["-kernel", &GUEST, "-object"]);
    qemu.arg(format!("memory-backend-file,id=ram,share=on,size=1G,mem-path={path}"));
    (qemu, ram)
}

/// The median time of a call in µs, timed `batch` calls at a time so that the clock costs nothing.
fn microseconds(batch: u32, mut call: impl FnMut()) -> f64 {
    call();
    let (began, mut times) = (Instant::now(), Vec::new());
    while began.elapsed() < MEASURING_TIME {
        let start = Instant::now();
        (0..batch).for_each(|_| call());
        times.push(start.elapsed().as_secs_f64() * 1e6 / f64::from(batch));
    }
    median(times)
}

/// Runs `measure` beside the guest. A QEMU that ends meanwhile would leave it waiting for ever.
fn beside(mut qemu: Command, measure: impl FnOnce() -> f64) -> f64 {
    let mut guest = qemu.spawn().unwrap();
    let process = rustix::process::Pid::from_child(&guest);
    let watcher = std::thread::spawn(move || {
        let status = guest.wait().unwrap();
        if status.code().is_some() {
            eprintln!("the bare guest ended early ({status})");
            std::process::exit(1);
        }
    });
    let measured = measure();
    rustix::process::kill_process(process, rustix::process::Signal::KILL).unwrap();
    watcher.join().unwrap();
    measured
}

/// One word to the guest and back, with both sides polling, in µs.
pub fn floor() -> f64 {
    let (qemu, ram) = machine(1);
    let (word, mut odd) = (ram.word(), 1_u32);
    beside(qemu, || {
        microseconds(200, || {
            while word.load(Acquire) != odd {}
            word.store(odd + 1, Release);
            odd += 2;
        })
    })
}

/// A doorbell that wakes a host thread, and its answer in a word that the guest polls, in µs.
pub fn doorbell() -> f64 {
    let ((mut qemu, ram), memory) = (machine(2), Shared::new(4096));
    let bell = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
    let (server, client) = UnixStream::pair().unwrap();
    let ivshmem: [(i64, &[BorrowedFd<'_>]); 4] =
        [(0, &[]), (1, &[]), (0, &[bell.as_fd()]), (-1, &[memory.file.as_fd()])];
    for (value, fds) in ivshmem {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(fds));
        sendmsg(&server, &[IoSlice::new(&value.to_le_bytes())], &mut rights, SendFlags::empty())
            .unwrap();
    }
    qemu.stdin(Stdio::from(OwnedFd::from(client)));
    qemu.args("-chardev socket,id=bell,fd=0 -device ivshmem-doorbell,chardev=bell".split(' '));
    // QEMU makes the descriptor non-blocking, so the wait is an edge-triggered poll.
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    let edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
    epoll::add(&poller, &bell, epoll::EventData::new_u64(0), edge).unwrap();
    beside(qemu, || {
        microseconds(20, || {
            epoll::wait(&poller, &mut [MaybeUninit::uninit(); 1], None).unwrap();
            ram.word().fetch_add(1, Release);
        })
    })
}

/// From the start of QEMU to its exit, in ms.
pub fn empty_image() -> f64 {
    let (mut qemu, _ram) = machine(0);
    let began = Instant::now();
    let status = qemu.args(["-device", "isa-debug-exit,iobase=0xf4"]).status().unwrap();
    assert!(status.code().is_some_and(|code| code % 2 == 1), "{status}");
    began.elapsed().as_secs_f64() * 1e3
}

/// 2 MiB from one shared mapping to another, in MiB/s.
pub fn memcpy() -> f64 {
    const BYTES: usize = 2 << 20;
    let [from, to] = [(); 2].map(|()| Shared::new(BYTES));
    from.file.write_all_at(&vec![1; BYTES], 0).unwrap();
    // SAFETY: both mappings have that many bytes, and nothing else uses them.
    2e6 / microseconds(10, || unsafe {
        ptr::copy(from.start, std::hint::black_box(to.start), BYTES)
    })
}
