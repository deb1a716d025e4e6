//! The files of `/proc` and `/sys` whose text only the guest knows. The file server shows an empty
//! file for each, so that it can be found and listed.

use alloc::format;
use alloc::string::String;

use hermit_app::sync::Mutex;
use hermit_app::thread::available_parallelism;
use hermit_app_abi::files::Status;
use kernel_verbs::time::ticks_per_second;
use linux_raw_sys::general::{SEEK_CUR, SEEK_SET};
use spin::Once;

use super::host::HostFile;
use super::object::{Object, Ready, Transfer};
use crate::errno::{Errno, Result};
use crate::memory::{self, Contents};
use crate::system::fill_random;
use crate::time::{self, CLOCK_TICKS_PER_SECOND};

/// As on Linux, the text is made anew whenever it is read from its start.
pub struct Generated {
    generate: fn() -> String,
    status: Status,
    text_and_position: Mutex<(String, u64)>,
}

/// What the program gets when it opens `file`, if that is one of these.
pub fn in_place_of(file: &HostFile) -> Result<Option<Generated>> {
    let generate = match file.path() {
        "/proc/cpuinfo" => cpuinfo,
        "/proc/meminfo" => meminfo,
        "/proc/self/maps" => memory::maps,
        "/proc/stat" => stat,
        "/proc/sys/kernel/random/boot_id" => boot_id,
        "/sys/devices/system/cpu/online" | "/sys/devices/system/cpu/possible" => processor_range,
        _ => return Ok(None),
    };
    Ok(Some(Generated { generate, status: file.status()?, text_and_position: Mutex::default() }))
}

impl Object for Generated {
    fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        let (text, position) = &mut *self.text_and_position.lock();
        let offset = how.offset.unwrap_or(*position) as usize;
        if offset == 0 || text.is_empty() {
            *text = (self.generate)();
        }
        let rest = text.as_bytes().get(offset..).unwrap_or_default();
        let count = rest.len().min(buffer.len());
        buffer[..count].copy_from_slice(&rest[..count]);
        if how.offset.is_none() {
            *position += count as u64;
        }
        Ok(count)
    }

    fn ready(&self) -> Ready {
        Ready::IN | Ready::OUT
    }

    fn is_seekable(&self) -> bool {
        true
    }

    fn seek(&self, offset: i64, whence: u32) -> Result {
        let position = &mut self.text_and_position.lock().1;
        let start = match whence {
            SEEK_SET => 0,
            SEEK_CUR => *position as i64,
            _ => return Err(Errno::EINVAL),
        };
        *position = start.checked_add(offset).filter(|&new| new >= 0).ok_or(Errno::EINVAL)? as u64;
        Ok(*position as usize)
    }

    fn status(&self) -> Result<Status> {
        Ok(self.status)
    }
}

/// perftest turns its readings of the time stamp counter into time with this rate.
fn cpuinfo() -> String {
    let megahertz = ticks_per_second() as f64 / 1e6;
    let describe = |index| {
        format!("processor\t: {index}\nmodel name\t: univerbs\ncpu MHz\t\t: {megahertz:.3}\n\n")
    };
    (0..available_parallelism().get()).map(describe).collect()
}

fn meminfo() -> String {
    let (total, free) = (memory::total_bytes() >> 10, memory::free_bytes() >> 10);
    format!("MemTotal: {total} kB\nMemFree: {free} kB\nMemAvailable: {free} kB\n")
}

/// The time is not counted for each processor, so each shows an equal share.
fn stat() -> String {
    let (busy, idle) = time::busy_and_idle();
    let line = |name: String, share: u128| {
        let [busy, idle] = [busy, idle]
            .map(|time| time.as_millis() * CLOCK_TICKS_PER_SECOND as u128 / 1000 / share);
        format!("cpu{name} {busy} 0 0 {idle} 0 0 0 0 0 0\n")
    };
    let count = available_parallelism().get();
    let each = (0..count).map(|index| line(format!("{index}"), count as u128));
    [line(" ".into(), 1)].into_iter().chain(each).collect()
}

/// UCX takes two processes with the same one for neighbours that can share memory.
fn boot_id() -> String {
    static DIGITS: Once<String> = Once::new();

    let digits = DIGITS.call_once(|| {
        let mut bytes = [0; 16];
        fill_random(&mut bytes).expect("it worked when the program was loaded");
        format!("{:032x}", u128::from_le_bytes(bytes))
    });
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]).join("-") + "\n"
}

fn processor_range() -> String {
    match available_parallelism().get() - 1 {
        0 => "0\n".into(),
        last => format!("0-{last}\n"),
    }
}
