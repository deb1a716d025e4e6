//! Giving the child of a `fork` its own copy of the pinned pages.
//!
//! A pinned page is shared with the proxy, and a child would share it too. Nor can the child copy it
//! afterwards: by then glibc has written to the heap and the stack in both processes. So for the
//! length of the fork, the pinned pages are private mappings of a snapshot, which the child inherits
//! as it does any memory. The device goes on using the RAM file. Afterwards the parent writes the bytes
//! that it has changed to the RAM file, and maps that again.
//!
//! The other threads are paused meanwhile, or they would miss what the device writes. But `fork` takes
//! locks, such as `malloc`'s, which a paused thread may hold. So a timer interrupts a fork that takes
//! long, goes back to the RAM file, lets the threads run for a moment, and takes a new snapshot.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{mem, ptr, slice, thread};

use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use rustix::thread::gettid;

use super::maps::{Extent, FileId, Mappings};
use super::pause::{self, Pause, PauseError};
use super::remap::{self, BlockedSignals, PAGE, Scratch, SpareStack};

/// A fork that has taken this long is probably waiting for a paused thread.
const FORK_TIMEOUT: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 5_000_000 };
const NAP: Duration = Duration::from_micros(100);
/// How often the threads may run again, in the hope of catching a lock while it is free.
const ATTEMPTS: u32 = 50;

/// The state of the fork that is under way. Only the forking thread locks it, and only with its
/// signals blocked, so the timer's handler never finds it locked.
static FORK: Mutex<Option<Fork>> = Mutex::new(None);

struct Fork {
    files: Files,
    stack: SpareStack,
    /// Present while the snapshot is mapped.
    pause: Option<Pause>,
    timer: Option<Timer>,
}

/// The snapshot has each page at the same offset as the RAM file.
struct Files {
    ram: OwnedFd,
    snapshot: OwnedFd,
    size: u64,
}

/// Stands for the fork that is under way.
pub(super) struct Snapshot(());

impl Snapshot {
    /// Until the result is ended, the caller must not allocate, nor pin or unpin anything.
    pub fn take(ram: BorrowedFd<'_>) -> Result<Self, PauseError> {
        pause::TIMER_HANDLER.get_or_init(|| on_timer);
        let (ram, size) = (rustix::io::fcntl_dupfd_cloexec(ram, 0)?, fstat(ram)?.st_size as u64);
        let snapshot = new_snapshot_file(size)?;
        let (files, stack) = (Files { ram, snapshot, size }, SpareStack::new()?);
        let mut fork = Fork { files, stack, pause: None, timer: None };

        let blocked = BlockedSignals::new();
        let pause = Pause::begin(&blocked)?;
        fork.timer = pause.holds_threads().then(Timer::new).transpose()?;
        fork.map_snapshot(&blocked, pause)?;
        replace_fork(&blocked, Some(fork));
        Ok(Self(()))
    }

    pub fn end_in_parent(self) {
        let blocked = BlockedSignals::new();
        if let Some(mut fork) = replace_fork(&blocked, None) {
            fork.map_ram(&blocked);
        }
    }

    pub fn end_in_child(self) {
        let blocked = BlockedSignals::new();
        let Some(Fork { files, mut stack, pause, timer }) = replace_fork(&blocked, None) else {
            return;
        };
        // A child inherits no timer.
        mem::forget(timer);
        // If this fails the pages still hold the right bytes. Only `MADV_DONTNEED` would show that
        // they are not anonymous.
        // SAFETY: the child has one thread, and that is on the spare stack.
        let _ = stack.run(&blocked, || unsafe { files.make_anonymous() });
        drop(pause);
    }
}

fn new_snapshot_file(size: u64) -> Result<OwnedFd, Errno> {
    let file = memfd_create(c"snapshot", MemfdFlags::CLOEXEC)?;
    ftruncate(&file, size).map(|()| file)
}

fn replace_fork(_: &BlockedSignals, new: Option<Fork>) -> Option<Fork> {
    mem::replace(&mut *FORK.lock().expect("no holder of the lock panics"), new)
}

impl Fork {
    fn map_snapshot(&mut self, blocked: &BlockedSignals, pause: Pause) -> Result<(), Errno> {
        self.pause = Some(pause);
        // SAFETY: the other threads are paused, and this one is on the spare stack.
        let outcome = self.stack.run(blocked, || unsafe { self.files.map_snapshot() });
        match (outcome, &self.timer) {
            (Ok(()), Some(timer)) => timer.start(),
            (Ok(()), None) => {}
            (Err(_), _) => self.map_ram(blocked),
        }
        outcome
    }

    /// Also lets the other threads run.
    fn map_ram(&mut self, blocked: &BlockedSignals) {
        let Some(_pause) = self.pause.take() else { return };
        // SAFETY: the other threads are paused, and this one is on the spare stack.
        if self.stack.run(blocked, || unsafe { self.files.map_ram() }).is_err() {
            // To go on would be to run with memory that the device does not see.
            let message = b"univerbs: after fork, registered memory cannot be mapped again\n";
            let _ = rustix::io::write(std::io::stderr(), message);
            std::process::abort();
        }
    }
}

fn on_timer(interrupted: &libc::ucontext_t) {
    let blocked = BlockedSignals::new();
    let Some(mut fork) = replace_fork(&blocked, None) else { return };
    fork.map_ram(&blocked);
    // A snapshot is dear, so the next is taken only when the lock that this thread wants is free.
    let lock = awaited_futex(interrupted);
    for attempt in 1..=ATTEMPTS {
        thread::sleep(NAP);
        let Ok(pause) = Pause::begin(&blocked) else { break };
        if attempt == ATTEMPTS || lock.is_none_or(|word| word.load(Relaxed) == 0) {
            // The child may exist already, and still be reading the old file. After a failure it has
            // no pinned pages, and the parent is unharmed.
            if let Ok(file) = new_snapshot_file(fork.files.size) {
                fork.files.snapshot = file;
                let _ = fork.map_snapshot(&blocked, pause);
            }
            break;
        }
    }
    replace_fork(&blocked, Some(fork));
}

/// The word on which the interrupted thread was waiting, if it was.
fn awaited_futex(interrupted: &libc::ucontext_t) -> Option<&AtomicU32> {
    let register = |name: c_int| interrupted.uc_mcontext.gregs[name as usize];
    // To restart a call, the kernel puts its number back and returns to before the instruction.
    let is_restart = register(libc::REG_RCX) == register(libc::REG_RIP) + 2;
    let word = ptr::with_exposed_provenance_mut(register(libc::REG_RDI) as usize);
    // SAFETY: the thread is about to wait on this word again, so it is still a futex.
    (is_restart && register(libc::REG_RAX) == libc::SYS_futex)
        .then(|| unsafe { AtomicU32::from_ptr(word) })
}

impl Files {
    /// Calls `visit` with each mapping of `file`, less what `mremap` has added beyond the file's end.
    fn for_mappings_of(
        &self,
        file: &OwnedFd,
        mut visit: impl FnMut(Extent) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let file = FileId::of(file)?;
        for mapping in Mappings::open()? {
            let (extent, mapped_file) = mapping.map(|mapping| (mapping.extent, mapping.file))?;
            let offsets = extent.offset..extent.offsets().end.min(self.size);
            if mapped_file == file && !offsets.is_empty() {
                visit(extent.at_offsets(offsets))?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// No thread writes to the pinned pages meanwhile.
    unsafe fn map_snapshot(&self) -> Result<(), Errno> {
        self.for_mappings_of(&self.ram, |extent| {
            let source = Scratch::of_file(self.ram.as_fd(), extent.offsets())?;
            let snapshot = self.snapshot.as_fd();
            // SAFETY: `source` is ours, and after the copy the snapshot holds the same bytes.
            unsafe {
                remap::write_all(snapshot, extent.offset, source.start(), extent.length)?;
                remap::map_copy_on_write(snapshot, extent)
            }
        })
    }

    /// # Safety
    /// No thread writes to the pinned pages meanwhile.
    unsafe fn map_ram(&self) -> Result<(), Errno> {
        // Mappings of the RAM file are left out of the list, so this never meets its own.
        self.for_mappings_of(&self.snapshot, |extent| {
            if extent.protection.contains(ProtFlags::WRITE) {
                let before = Scratch::of_file(self.snapshot.as_fd(), extent.offsets())?;
                let ram = Scratch::of_file(self.ram.as_fd(), extent.offsets())?;
                // SAFETY: all three are mapped with this length, and only the device writes to `ram`.
                unsafe { copy_changes(extent, before.start(), ram.start()) };
            }
            // SAFETY: the RAM file now holds what the program and the device have written.
            unsafe { remap::map_shared(self.ram.as_fd(), extent) }
        })
    }

    /// In the child, turns the mappings of the snapshot into ordinary memory.
    ///
    /// # Safety
    /// No thread uses the pinned pages meanwhile.
    unsafe fn make_anonymous(&self) -> Result<(), Errno> {
        let own = memfd_create(c"copy", MemfdFlags::CLOEXEC)?;
        self.for_mappings_of(&self.snapshot, |extent| {
            if !extent.protection.contains(ProtFlags::WRITE) {
                return Ok(());
            }
            let start = ptr::with_exposed_provenance(extent.address);
            // SAFETY: after the copy, the start of the file holds the same bytes as the pages.
            unsafe {
                remap::write_all(own.as_fd(), 0, start, extent.length)?;
                remap::make_private(own.as_fd(), Extent { offset: 0, ..extent })
            }
        })
    }
}

/// Writes to `target` each byte of `extent` that differs from the one in `before`. The other bytes of
/// `target` may be newer, and are left alone.
///
/// # Safety
/// All three have the extent's length, and nothing writes to the first two.
unsafe fn copy_changes(extent: Extent, before: *const u8, target: *mut u8) {
    // SAFETY: the caller promises that both are mapped and unchanging.
    let [now, before] = [ptr::with_exposed_provenance(extent.address), before]
        .map(|start| unsafe { slice::from_raw_parts(start, extent.length) });
    for page in (0..extent.length).step_by(PAGE).map(|start| start..start + PAGE) {
        if now[page.clone()] != before[page.clone()] {
            for index in page.filter(|&index| now[index] != before[index]) {
                // SAFETY: the index lies in the extent.
                unsafe { target.add(index).write_volatile(now[index]) };
            }
        }
    }
}

/// A timer that sends the pause's signal to the thread that made it. glibc's own calls would allocate.
struct Timer(c_int);

impl Timer {
    fn new() -> Result<Self, Errno> {
        // SAFETY: zeros are a valid `sigevent`.
        let (mut event, mut id) = (unsafe { mem::zeroed::<libc::sigevent>() }, 0);
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, pause::SIGNAL);
        event.sigev_notify_thread_id = gettid().as_raw_pid();
        event.sigev_value.sival_ptr = pause::mark();
        // SAFETY: the kernel reads `event`, and writes `id`.
        match unsafe {
            libc::syscall(libc::SYS_timer_create, libc::CLOCK_MONOTONIC, &event, &mut id)
        } {
            0 => Ok(Self(id)),
            _ => Err(Errno::AGAIN),
        }
    }

    fn start(&self) {
        let never = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        let once = libc::itimerspec { it_interval: never, it_value: FORK_TIMEOUT };
        // SAFETY: the kernel only reads `once`.
        unsafe { libc::syscall(libc::SYS_timer_settime, self.0, 0, &once, 0_usize) };
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}
