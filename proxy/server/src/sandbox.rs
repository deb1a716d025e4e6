//! The proxy's seccomp filters. Whatever a [`Role`] does not need fails with `EPERM`: above all
//! connecting, creating files, and reaching into other processes.

use std::collections::BTreeMap;
use std::io;

use landlock::{AccessFs, Ruleset, RulesetAttr};
use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

/// The bits of `socket`'s second argument that are not flags.
const SOCKET_TYPE_MASK: u64 = 0xf;

const RUNTIME: &[c_long] = &[
    SYS_brk,
    SYS_mmap,
    SYS_mprotect,
    SYS_mremap,
    SYS_munmap,
    SYS_madvise,
    SYS_futex,
    SYS_clock_gettime,
    SYS_clock_nanosleep,
    SYS_getrandom,
    SYS_getpid,
    SYS_gettid,
    SYS_sched_yield,
    SYS_sched_getaffinity,
    SYS_getrusage,
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_sigaltstack,
    SYS_restart_syscall,
    SYS_exit,
    SYS_exit_group,
];
const PROXY: &[c_long] = &[
    SYS_read,
    SYS_write,
    SYS_writev,
    SYS_close,
    SYS_fcntl,
    SYS_fstat,
    SYS_fstatfs,
    SYS_ftruncate,
    SYS_memfd_create,
    SYS_eventfd2,
    SYS_epoll_ctl,
    SYS_epoll_wait,
    SYS_epoll_pwait,
    SYS_epoll_pwait2,
    SYS_accept4,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_sendto,
    SYS_sendmsg,
    SYS_shutdown,
    SYS_getsockopt,
    SYS_setsockopt,
    SYS_ioctl,
    SYS_poll,
    SYS_ppoll,
];
/// Opening a context reads sysfs, and asks the kernel over netlink.
const LIBIBVERBS: &[c_long] = &[
    SYS_newfstatat,
    SYS_statx,
    SYS_getdents64,
    SYS_lseek,
    SYS_pread64,
    SYS_readlink,
    SYS_access,
    SYS_bind,
    SYS_getsockname,
    SYS_getuid,
    SYS_geteuid,
    SYS_uname,
];

/// On RoCE, some providers look a neighbour up themselves: they ask over netlink, provoke ARP with
/// a UDP datagram, and wait on a timer (`libibverbs/neigh.c`).
const NEIGHBOUR_LOOKUP: &[c_long] =
    &[SYS_timerfd_create, SYS_timerfd_settime, SYS_select, SYS_pselect6];
/// Starting and ending workers. They inherit this filter, and need the rest until they add theirs.
const SUPERVISION: &[c_long] = &[
    SYS_clone,
    SYS_clone3,
    SYS_vfork,
    SYS_execve,
    SYS_wait4,
    SYS_kill,
    SYS_tgkill,
    SYS_dup2,
    SYS_dup3,
    SYS_pipe2,
    SYS_socketpair,
    SYS_epoll_create1,
    SYS_arch_prctl,
    SYS_prctl,
    SYS_seccomp,
    SYS_landlock_create_ruleset,
    SYS_landlock_restrict_self,
    SYS_set_tid_address,
    SYS_set_robust_list,
    SYS_rseq,
    SYS_getcwd,
    SYS_sysinfo,
];

/// What is being confined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The calling thread, which is a command's own proxy.
    Thread {
        /// Whether it drives a host HCA.
        host_hca: bool,
    },
    /// This process, a service that serves its guests itself.
    Service,
    /// This process, a service that starts a worker for each guest, and touches no guest's memory.
    Supervisor,
    /// This process, which drives a host HCA for one guest.
    Worker,
}

/// Confines the calling thread or its process, for good.
pub fn confine(role: Role) -> io::Result<()> {
    let install = || match role {
        Role::Thread { .. } => seccompiler::apply_filter(&filter_of(role)?),
        _ => seccompiler::apply_filter_all_threads(&filter_of(role)?),
    };
    install()
        .map_err(|error| io::Error::other(format!("cannot install the seccomp filter: {error}")))
}

/// Keeps the calling thread, and those that it starts, out of other processes' entries in `/proc`,
/// through which a worker could open another guest's RAM. Any Landlock domain has that effect,
/// whatever it forbids. On a kernel without Landlock this does nothing.
pub(crate) fn isolate_from_other_processes() -> io::Result<()> {
    let isolate = || Ruleset::default().handle_access(AccessFs::Execute)?.create()?.restrict_self();
    isolate().map(drop).map_err(io::Error::other)
}

fn filter_of(role: Role) -> Result<BpfProgram, BackendError> {
    use SeccompCmpOp::{Eq, MaskedEq};
    let argument = |index, test, value: c_int| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value as u64)
    };
    let only = |index, test, value| SeccompRule::new(vec![argument(index, test, value)?]);
    let mut rules = BTreeMap::from([
        (SYS_openat, vec![only(2, MaskedEq((O_CREAT | O_TRUNC) as u64), 0)?]),
        (SYS_socket, vec![only(0, Eq, AF_NETLINK)?]),
        // A panic aborts by way of a signal to this process.
        (SYS_tgkill, vec![only(0, Eq, std::process::id() as c_int)?]),
        (SYS_prlimit64, vec![only(2, Eq, 0)?]),
    ]);
    let mut allowed = [RUNTIME, PROXY, LIBIBVERBS].concat();
    if matches!(role, Role::Service | Role::Supervisor) {
        allowed.push(SYS_unlink);
    }
    if matches!(role, Role::Thread { host_hca: true } | Role::Supervisor | Role::Worker) {
        allowed.extend(NEIGHBOUR_LOOKUP);
        for family in [AF_INET, AF_INET6] {
            let udp = vec![
                argument(0, Eq, family)?,
                argument(1, MaskedEq(SOCKET_TYPE_MASK), SOCK_DGRAM)?,
            ];
            rules.entry(SYS_socket).or_default().push(SeccompRule::new(udp)?);
        }
    }
    if role == Role::Supervisor {
        allowed.extend(SUPERVISION);
    }
    rules.extend(allowed.into_iter().map(|call| (call, Vec::new())));
    let refuse = SeccompAction::Errno(EPERM as u32);
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, UdpSocket};
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    #[ignore = "needs rxe"]
    fn an_isolated_thread_cannot_open_the_files_of_another_process() {
        // The lab's kernel is known to have Landlock.
        let mut other = std::process::Command::new("sleep").arg("1000").spawn().unwrap();
        let path = format!("/proc/{}/mem", other.id());
        let attempts = std::thread::spawn(move || {
            let before = std::fs::File::open(&path).is_ok();
            isolate_from_other_processes().unwrap();
            [before, std::fs::File::open(&path).is_ok()]
        });
        let attempts = attempts.join();
        other.kill().and_then(|()| other.wait()).unwrap();
        assert_eq!(attempts.unwrap(), [true, false]);
    }

    #[test]
    fn a_confined_thread_reads_but_cannot_create_listen_or_spawn() {
        for host_hca in [false, true] {
            let path =
                std::env::temp_dir().join(format!("univerbs-sandbox-{}", std::process::id()));
            let attempts = std::thread::spawn(move || {
                confine(Role::Thread { host_hca }).unwrap();
                [
                    std::fs::read("/proc/self/status").map(drop),
                    UdpSocket::bind("127.0.0.1:0").map(drop),
                    std::fs::write(path, ""),
                    TcpListener::bind("127.0.0.1:0").map(drop),
                    UnixDatagram::unbound().map(drop),
                    std::process::Command::new("true").status().map(drop),
                ]
            });
            let is_denied = |attempt: io::Result<()>| {
                attempt.is_err_and(|error| error.raw_os_error() == Some(EPERM))
            };
            assert_eq!(
                attempts.join().unwrap().map(is_denied),
                [false, !host_hca, true, true, true, true]
            );
        }
    }
}
