//! Where the traffic loops lie in an image.
#![allow(unsafe_code)]

/// Makes the calling function start on a page, because TCG looks up every jump between pages.
#[inline(always)]
pub fn start_on_a_page() {
    // SAFETY: it raises the alignment of the function's section, and adds at most one `nop`.
    unsafe { core::arch::asm!(".p2align 12,,1", options(nomem, nostack, preserves_flags)) };
}
