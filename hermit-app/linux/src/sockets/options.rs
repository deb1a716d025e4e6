//! The options that a program can set on a socket.
//!
//! Only the two timeouts have an effect. The others tune a network stack, and are kept for the
//! program to read back: the host's sockets always reuse addresses, send at once and keep alive.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;

use hermit_app::sync::Mutex;
use kernel_verbs::time::Instant;
use linux_raw_sys::net::*;
use zerocopy::FromBytes;

use crate::errno::{Errno, Result};
use crate::time::{self, Pair};

/// Each value is kept as its bytes, by its level and name.
#[derive(Default)]
pub struct Options(Mutex<BTreeMap<(u32, u32), Vec<u8>>>);

impl Clone for Options {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }
}

/// The value of an option that has not been set.
fn default_value(level: u32, name: u32) -> Result<Vec<u8>> {
    const BUFFER_BYTES: u32 = 128 << 10;

    Ok(match (level, name) {
        (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO) => vec![0; size_of::<Pair>()],
        (SOL_SOCKET, SO_LINGER) => vec![0; size_of::<linger>()],
        (SOL_SOCKET, SO_RCVBUF | SO_SNDBUF) => BUFFER_BYTES.to_ne_bytes().into(),
        (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT | SO_KEEPALIVE | SO_PRIORITY)
        | (SOL_TCP, TCP_NODELAY | TCP_CORK | TCP_QUICKACK)
        | (SOL_TCP, TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_KEEPCNT)
        | (SOL_IP, IP_TOS)
        | (SOL_IPV6, IPV6_V6ONLY) => vec![0; size_of::<u32>()],
        _ => return Err(Errno::ENOPROTOOPT),
    })
}

impl Options {
    pub fn get(&self, level: u32, name: u32) -> Result<Vec<u8>> {
        self.0.lock().get(&(level, name)).cloned().map_or_else(|| default_value(level, name), Ok)
    }

    pub fn set(&self, level: u32, name: u32, value: &[u8]) -> Result<()> {
        let value = value.get(..default_value(level, name)?.len()).ok_or(Errno::EINVAL)?;
        self.0.lock().insert((level, name), value.into());
        Ok(())
    }

    /// When a call that starts now gives up. `timeout` is `SO_RCVTIMEO` or `SO_SNDTIMEO`.
    pub fn deadline(&self, timeout: u32) -> Option<Instant> {
        let value = Pair::read_from_bytes(self.0.lock().get(&(SOL_SOCKET, timeout))?).ok()?;
        time::from_timeval(value).ok().filter(|time| !time.is_zero()).map(time::after)
    }
}
