//! What the launcher's file server holds open: files, the standard streams, and TCP sockets.

use alloc::string::String;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::kernel::{Call, notices};
use hermit_app::sync::Mutex;
use hermit_app_abi::files::{AT_POSITION, MAX_PATH_BYTES, Operation, Status};
use linux_raw_sys::{general as linux, ioctl, net};
use spin::Once;

use super::object::{Object, Ready, Transfer};
use crate::errno::{Errno, Result, ensure};
use crate::memory::Contents;

/// One of the file server's handles. Dropping it closes it.
pub struct Handle {
    pub number: u32,
    /// How many calls have been made that can take an event away, such as reads and writes.
    uses: AtomicU64,
    /// What was ready, behind the counts of notices and uses at that time. It holds while they
    /// stay, so a program that polls in a loop does not leave the guest.
    last_poll: Mutex<Option<((u32, u64), Ready)>>,
}

impl Handle {
    pub fn new(number: u64) -> Self {
        Self { number: number as u32, uses: 0.into(), last_poll: Mutex::new(None) }
    }

    pub fn call<const N: usize>(&self, operation: Operation, arguments: [u64; N]) -> Call {
        Call::new(operation, self.number, arguments)
    }

    /// Takes the outcome of a call that may have changed what is ready.
    pub fn used<T>(&self, outcome: core::result::Result<T, u32>) -> Result<T> {
        self.uses.fetch_add(1, SeqCst);
        Ok(outcome?)
    }

    pub fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        let flags = if how.peeks { net::MSG_PEEK.into() } else { 0 };
        let call = self.call(Operation::Read, [how.offset.unwrap_or(AT_POSITION), flags]);
        if buffer.is_empty() { Ok(0) } else { self.used(call.read(buffer)) }
    }

    pub fn write(&self, bytes: &[u8], how: Transfer) -> Result {
        self.used(self.call(Operation::Write, [how.offset.unwrap_or(AT_POSITION)]).write(bytes))
    }

    pub fn ready(&self) -> Ready {
        let mut last = self.last_poll.lock();
        let now = (notices(), self.uses.load(SeqCst));
        if let Some((_, ready)) = last.filter(|(then, _)| *then == now) {
            return ready;
        }
        let events = self.call(Operation::Poll, [Ready::all().bits().into()]).run();
        let ready = events.map_or(Ready::ERROR, |bits| Ready::from_bits_truncate(bits as u32));
        last.insert((now, ready)).1
    }

    /// The host tells only what holds. So whatever still holds after a use counts as new.
    pub fn edges(&self) -> u64 {
        self.uses.load(SeqCst)
    }

    pub fn readable_bytes(&self) -> Result {
        let mut count = [0; 4];
        self.call(Operation::Query, [ioctl::FIONREAD.into()]).read(&mut count)?;
        Ok(u32::from_le_bytes(count) as usize)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let _ = self.call(Operation::Close, []).run();
    }
}

/// A file, a directory or a standard stream.
pub struct HostFile {
    pub handle: Handle,
    /// Absolute, and without links. A standard stream has none.
    path: String,
    kind: Once<u32>,
    is_writable: bool,
}

impl HostFile {
    pub fn standard_stream(handle: u32) -> Self {
        let handle = Handle::new(handle.into());
        Self { handle, path: String::new(), kind: Once::new(), is_writable: false }
    }

    /// `openat`, where `directory` is a handle of the file server.
    pub fn open(directory: u32, path: &[u8], flags: u32, mode: u32) -> Result<Self> {
        let call = Call::new(Operation::Open, directory, [flags.into(), mode.into()]);
        let (handle, output) = call.exchange(path, size_of::<Status>() + MAX_PATH_BYTES)?;
        let path = output[size_of::<Status>()..].split(|&byte| byte == 0).next();
        Ok(Self {
            handle: Handle::new(handle),
            path: String::from_utf8_lossy(path.unwrap_or_default()).into(),
            kind: Once::initialized(Status::from_output(&output).kind()),
            is_writable: flags & linux::O_ACCMODE == linux::O_RDWR,
        })
    }

    /// A value such as `S_IFREG`.
    pub fn kind(&self) -> u32 {
        *self.kind.call_once(|| self.status().map_or(0, |status| status.kind()))
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.status()?.size)
    }
}

impl Object for HostFile {
    fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        self.handle.read(buffer, how)
    }

    fn write(&self, bytes: &[u8], how: Transfer) -> Result {
        self.handle.write(bytes, how)
    }

    fn ready(&self) -> Ready {
        if self.is_seekable() { Ready::IN | Ready::OUT } else { self.handle.ready() }
    }

    fn edges(&self, _: Ready) -> u64 {
        self.handle.edges()
    }

    fn is_seekable(&self) -> bool {
        !self.path.is_empty() || self.kind() == linux::S_IFREG
    }

    fn seek(&self, offset: i64, whence: u32) -> Result {
        Ok(self.handle.call(Operation::Seek, [offset as u64, whence.into()]).run()? as usize)
    }

    fn readable_bytes(&self) -> Result {
        self.handle.readable_bytes()
    }

    fn status(&self) -> Result<Status> {
        let call = self.handle.call(Operation::Status, [linux::AT_EMPTY_PATH.into()]);
        Ok(Status::from_output(&call.exchange(&[], size_of::<Status>())?.1))
    }
}

impl Contents for HostFile {
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result {
        let mut done = 0;
        while done < bytes.len() {
            match self
                .handle
                .call(Operation::Read, [offset + done as u64])
                .read(&mut bytes[done..])?
            {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    fn write_back(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let length = self.size()?.saturating_sub(offset).min(bytes.len() as u64) as usize;
        let mut done = 0;
        while done < length {
            let call = self.handle.call(Operation::Write, [offset + done as u64, true.into()]);
            let count = call.write(&bytes[done..length])?;
            ensure(count > 0, Errno::EIO)?;
            done += count;
        }
        Ok(())
    }

    fn is_writable(&self) -> bool {
        self.is_writable
    }

    fn path(&self) -> &str {
        &self.path
    }
}
