//! The habits. `AWKWARD_HABITS` lists those that are on, separated by commas. The paths below are
//! in rdma-core's `providers` directory, unless they say otherwise.

use std::io::Write;
use std::net::UdpSocket;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, io, ptr, thread};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use univerbs_device::{AddressAttr, Errno, Error, Result};

/// The lengths of the registrations that set off `crash`, `slow` and `stuck`.
pub const CRASH_BYTES: usize = 66_601;
pub const SLOW_BYTES: usize = 66_602;
pub const STUCK_BYTES: usize = 66_603;

/// Intel's X722 takes this many inline bytes.
pub const LITTLE_INLINE_BYTES: u32 = 48;

macro_rules! habits {
    ($($(#[$meta:meta])* $name:ident,)*) => {
        #[derive(Default)]
        pub struct Habits { $($(#[$meta])* pub $name: bool,)* }

        pub static HABITS: LazyLock<Habits> = LazyLock::new(|| {
            let (mut habits, list) = (Habits::default(), env::var("AWKWARD_HABITS").unwrap_or_default());
            for name in list.split_terminator(',') {
                match &*name.replace('-', "_") {
                    $(stringify!($name) => habits.$name = true,)*
                    _ => panic!("there is no habit {name:?}"),
                }
            }
            habits
        });
    };
}

habits! {
    /// A message of up to 64 bytes arrives inside its completion, and `ibv_poll_cq` copies it to
    /// `sge.addr` with no look at the key, unless `MLX5_SCATTER_TO_CQE` is 0 (mlx5/qp.c,
    /// `copy_to_scat`). With `sq_sig_all`, the answers to READs and atomics do so too.
    scatter,
    /// The same copy with no switch (hns/hns_roce_u_hw_v2.c, `handle_recv_inl_data`). To be the worst
    /// of both, it also takes every signalled READ and atomic.
    scatter_always,
    /// The port demands a GRH (mlx5/verbs.c, `mlx5_create_ah`).
    grh,
    /// Queues are rounded up to powers of two (mlx5/verbs.c, `mlx5_calc_sq_size`).
    round_up,
    /// A QP with more than [`LITTLE_INLINE_BYTES`] is refused (irdma/uverbs.c, `irdma_ucreate_qp`).
    little_inline,
    /// The device says that it is an iWARP one, as cxgb4 and siw do.
    iwarp,
    /// The device says that it is Amazon's EFA, and makes only UD QPs (efa/verbs.c).
    efa,
    /// `ibv_create_ah` makes the system calls of a neighbour look-up (libibverbs/neigh.c).
    neighbour,
    /// A registration of [`SLOW_BYTES`] takes until the file `resume` exists, as one of many GiB
    /// takes seconds on any HCA.
    slow,
    /// A registration of [`CRASH_BYTES`] ends the process with `SIGSEGV`.
    crash,
    /// A region of [`STUCK_BYTES`] cannot be deregistered, as when a firmware command fails. It goes
    /// when its context is closed.
    stuck,
    /// The device goes when the file `removed` exists (Linux's uverbs_main.c): each context gets
    /// `DEVICE_FATAL`, its descriptors stay ready for ever, and reading them or any verb gives `EIO`.
    removal,
    /// Sends complete inside the post and move no data, which leaves only the caller's own cost.
    instant,
    /// An attribute out of range, or a key that was never given out, aborts the process. Real
    /// providers index tables with the former, and have special meanings for some of the latter.
    strict,
}

/// Whether the test has made the file `name` in `AWKWARD_DIRECTORY`.
pub fn is_signalled(name: &str) -> bool {
    env::var_os("AWKWARD_DIRECTORY").is_some_and(|path| PathBuf::from(path).join(name).exists())
}

/// Holds the caller to `condition` under `strict`.
#[track_caller]
pub fn insist(condition: bool, what: impl std::fmt::Debug) {
    assert!(condition || !HABITS.strict, "awkward0 was given {what:?}");
}

pub fn check_address(address: &AddressAttr) -> Result<()> {
    let route = address.is_global == 0 || address.sgid_index == 0 && address.flow_label < 1 << 20;
    insist(route && address.port == 1 && address.sl < 16 && address.static_rate < 32, address);
    if HABITS.grh && address.is_global == 0 { Err(Error::invalid("")) } else { Ok(()) }
}

pub fn before_registration(length: usize) {
    if HABITS.crash && length == CRASH_BYTES {
        // SAFETY: it is not safe, which is the habit. Linux maps nothing in the first page.
        unsafe { ptr::without_provenance_mut::<u8>(8).write_volatile(0) };
    } else if HABITS.slow && length == SLOW_BYTES {
        let _ = io::stderr().write_all(b"awkward0 stalls\n");
        while !is_signalled("resume") {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

/// The probe goes to the look-up's own socket, on the loopback interface.
pub fn look_up_neighbour() -> Result<()> {
    let check = |succeeded: bool| if succeeded { Ok(()) } else { Err(io::Error::last_os_error()) };
    let look_up = || -> io::Result<()> {
        let mut interfaces = ptr::null_mut();
        // SAFETY: the list is freed once, and only if it was made. The name ends with a zero.
        unsafe {
            check(libc::getifaddrs(&mut interfaces) == 0)?;
            libc::freeifaddrs(interfaces);
            check(libc::if_nametoindex(c"lo".as_ptr()) != 0)?;
        }
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        socket.send_to(&[0], socket.local_addr()?)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let soon = Timespec { tv_sec: 0, tv_nsec: 1 };
        let setting = Itimerspec { it_interval: Timespec::default(), it_value: soon };
        rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &setting)?;
        let (none, mut no_wait) = (ptr::null_mut(), libc::timeval { tv_sec: 0, tv_usec: 0 });
        // SAFETY: `select` takes null for an empty set.
        check(unsafe { libc::select(0, none, none, none, &mut no_wait) } == 0)
    };
    look_up()
        .map_err(|error| Error::new(Errno(error.raw_os_error().unwrap_or(libc::EIO) as u32), ""))
}
