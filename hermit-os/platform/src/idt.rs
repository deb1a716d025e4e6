//! The kernel's interrupt descriptor table, which all processors share.

use std::sync::atomic::{AtomicU64, Ordering};

use x86_64::VirtAddr;
use x86_64::instructions::tables::sidt;
use x86_64::structures::idt::Entry;

/// Puts `handler` in front of the kernel's own for `vector`, whose address goes to `next`.
///
/// # Safety
/// The vector is not raised during the call. `handler` changes no register but the flags, and ends
/// with a jump to `next`.
pub unsafe fn intercept(vector: u8, handler: unsafe extern "C" fn(), next: &AtomicU64) {
    // SAFETY: the table has every vector, and the kernel writes it only while it boots. The new
    // handler runs on the stack that the kernel gives all of its own.
    unsafe {
        let gate = &mut *sidt().base.as_mut_ptr::<Entry<()>>().add(vector.into());
        next.store(gate.handler_addr().as_u64(), Ordering::SeqCst);
        gate.set_handler_addr(VirtAddr::from_ptr(handler as *const ())).set_stack_index(0);
    }
}
