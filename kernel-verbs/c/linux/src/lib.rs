//! `kernel-verbs-c` for a Linux process. One file stands in for libibverbs, librdmacm, libmlx5 and
//! libefa, and `univerbs run` carries it inside. It is also the model for a port to another system.
#![allow(unsafe_code)]

mod device_node;
mod system;

/// The loader, or the C runtime of a static program, calls this before `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = install;

extern "C" fn install() {
    extern "C" fn in_child() {
        kernel_verbs_c::after_fork_in_child();
    }

    kernel_verbs_c::install(&system::Linux);
    // SAFETY: the handler only changes an atomic.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}
