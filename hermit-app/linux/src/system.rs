//! What the program is told about the machine: its limits, the time and random bytes.

use core::time::Duration;

use hermit_app::kernel::Call;
use hermit_app::sync::Mutex;
use hermit_app_abi::files::Operation;
use linux_raw_sys::general::{RLIM_NLIMITS, RLIMIT_CORE, RLIMIT_NOFILE, RLIMIT_STACK};

use crate::errno::Result;

/// The most descriptors that a program can have.
pub const MOST_DESCRIPTORS: usize = 1024;
/// The size of the first thread's stack. glibc gives other threads as much.
pub const STACK_BYTES: usize = 8 << 20;

/// The soft and the hard value of each resource limit. Only that of descriptors has an effect.
pub static LIMITS: Mutex<[[u64; 2]; RLIM_NLIMITS as usize]> = Mutex::new({
    let mut limits = [[u64::MAX; 2]; _];
    limits[RLIMIT_STACK as usize] = [STACK_BYTES as u64; 2];
    limits[RLIMIT_NOFILE as usize] = [MOST_DESCRIPTORS as u64; 2];
    limits[RLIMIT_CORE as usize] = [0; 2];
    limits
});

/// Fills `bytes` from the host's generator.
pub fn fill_random(mut bytes: &mut [u8]) -> Result<()> {
    while !bytes.is_empty() {
        let count = Call::new(Operation::Random, 0, []).read(bytes)?;
        bytes = &mut bytes[count..];
    }
    Ok(())
}

/// The time since 1970.
pub fn host_time() -> Duration {
    Duration::from_nanos(Call::new(Operation::Time, 0, []).run().unwrap_or(0))
}
