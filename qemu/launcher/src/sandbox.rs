//! The proxy's seccomp filter. Whatever is not listed fails with `EPERM`: above all starting
//! programs and threads, connecting, creating files, and reaching into other processes.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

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

fn argument(index: u8, test: SeccompCmpOp, value: c_int) -> Result<SeccompRule> {
    Ok(SeccompRule::new(vec![SeccompCondition::new(
        index,
        SeccompCmpArgLen::Dword,
        test,
        value as u64,
    )?])?)
}

/// Confines the calling thread for good. It may also make the calls in `extra`.
pub fn confine_this_thread(extra: &[c_long]) -> Result<()> {
    let allowed = [RUNTIME, PROXY, LIBIBVERBS, extra].concat();
    let mut rules: BTreeMap<_, _> = allowed.into_iter().map(|call| (call, Vec::new())).collect();
    rules.insert(
        SYS_openat,
        vec![argument(2, SeccompCmpOp::MaskedEq((O_CREAT | O_TRUNC) as u64), 0)?],
    );
    rules.insert(SYS_socket, vec![argument(0, SeccompCmpOp::Eq, AF_NETLINK)?]);
    // A panic aborts by way of a signal to this process.
    rules.insert(SYS_tgkill, vec![argument(0, SeccompCmpOp::Eq, std::process::id() as c_int)?]);
    rules.insert(SYS_prlimit64, vec![argument(2, SeccompCmpOp::Eq, 0)?]);
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Errno(EPERM as u32),
        SeccompAction::Allow,
        TargetArch::x86_64,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
        .context("cannot install the seccomp filter")
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::PermissionDenied;

    #[test]
    fn a_confined_thread_reads_but_cannot_create_listen_or_spawn() {
        let path = std::env::temp_dir().join(format!("univerbs-sandbox-{}", std::process::id()));
        let attempts = std::thread::spawn(move || {
            super::confine_this_thread(&[]).unwrap();
            [
                std::fs::read("/proc/self/status").map(drop),
                std::fs::write(path, ""),
                std::net::TcpListener::bind("127.0.0.1:0").map(drop),
                std::process::Command::new("true").status().map(drop),
            ]
        });
        let errors =
            attempts.join().unwrap().map(|attempt| attempt.err().map(|error| error.kind()));
        assert_eq!(
            errors,
            [None, Some(PermissionDenied), Some(PermissionDenied), Some(PermissionDenied)]
        );
    }
}
