//! What QEMU and the host can do with no univerbs in between.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::machine::{Guest, MEASURING_TIME, Mode, Shared, beside, machine, microseconds};

/// The index of the word at `WORD_ADDRESS` in `bare.s`.
const WORD: usize = 0x10_1000 / 4;

/// One word to the guest and back, with both sides polling, in µs.
pub fn floor() -> f64 {
    bounce(Guest::Qemu, MEASURING_TIME)
}

/// A quick reading of the floor, which boots no QEMU.
pub fn probe_floor() -> f64 {
    bounce(Guest::Process, Duration::from_millis(15))
}

fn bounce(guest: Guest, measuring_time: Duration) -> f64 {
    let (command, ram) = machine(guest, Mode::Bounce);
    let (word, mut odd) = (&ram.words()[WORD], 1_u32);
    beside(command, || {
        microseconds(measuring_time, 100, || {
            while word.load(Acquire) != odd {}
            word.store(odd + 1, Release);
            odd += 2;
        })
    })
}

/// A doorbell that wakes a host thread, and its answer in a word that the guest polls, in µs.
pub fn doorbell() -> f64 {
    let ((mut qemu, ram), memory) = (machine(Guest::Qemu, Mode::Doorbell), Shared::new(4096));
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
        microseconds(MEASURING_TIME, 20, || {
            epoll::wait(&poller, &mut [MaybeUninit::uninit(); 1], None).unwrap();
            ram.words()[WORD].fetch_add(1, Release);
        })
    })
}

/// From the start of QEMU to its exit, in ms.
pub fn empty_image() -> f64 {
    let (mut qemu, _ram) = machine(Guest::Qemu, Mode::Exit);
    let began = Instant::now();
    let status = qemu.args(["-device", "isa-debug-exit,iobase=0xf4"]).status().unwrap();
    assert!(status.code().is_some_and(|code| code % 2 == 1), "{status}");
    began.elapsed().as_secs_f64() * 1e3
}

/// 2 MiB from one shared mapping to another, in MiB/s. It is a mean, as the benchmarks' figure is.
pub fn memcpy(copies: u32) -> f64 {
    const BYTES: usize = 2 << 20;
    let [from, mut to] = [(); 2].map(|()| Shared::new(BYTES));
    from.file.write_all_at(&vec![1; BYTES], 0).unwrap();
    2e6 / microseconds(Duration::ZERO, copies, || to.copy_from(&from))
}
