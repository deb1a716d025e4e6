//! The host's files, in the directories that `--dir` and `--dir-rw` grant.
//!
//! A file has the path that it has on the host, and a relative path starts where `univerbs` was
//! run. Nothing is buffered: each call leaves the guest, and its data goes straight to or from the
//! caller's memory. So read and write in large pieces.
//!
//! ```ignore
//! let samples = hermit_app::fs::read("data/samples")?;
//! hermit_app::fs::write("results/count", samples.len().to_le_bytes())?;
//! ```

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use hermit_app_abi::files::{AT_POSITION, Operation, STANDARD_INPUT, Status, WORKING_DIRECTORY};

use crate::file_server::{self, Call, Outcome};
use crate::machine;

const EINTR: u32 = 4;
const EAGAIN: u32 = 11;
const ENOMEM: u32 = 12;
const EILSEQ: u32 = 84;

const O_RDONLY: u64 = 0;
const O_WRONLY: u64 = 0o1;
const O_CREAT: u64 = 0o100;
const O_TRUNC: u64 = 0o1000;
const O_APPEND: u64 = 0o2000;
const O_DIRECTORY: u64 = 0o200_000;
const AT_REMOVEDIR: u64 = 0x200;
const AT_EMPTY_PATH: u64 = 0x1000;
const S_IFDIR: u32 = 0o40_000;

/// How much is read at a time when the length is not known.
const CHUNK_BYTES: usize = 64 << 10;

/// The result of a call on a file.
pub type Result<T> = core::result::Result<T, Error>;

/// A call on a file has failed. It prints as the path, the cause and any flag that would help.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    path: String,
    errno: u32,
}

impl Error {
    /// Linux's number for the cause, such as 28 (`ENOSPC`) for a full disk.
    pub fn errno(&self) -> u32 {
        self.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.errno {
            2 => "no such file or directory, or no --dir grants it",
            EINTR => "interrupted",
            9 => "not open for that",
            ENOMEM => "too large for the heap: raise --memory",
            13 => "permission denied",
            17 => "it exists already",
            18 => "the new name lies in another grant",
            20 => "not a directory",
            21 => "it is a directory",
            27 => "the file is too large",
            28 => "no space is left on the host's disk",
            30 => "read-only: grant its directory with --dir-rw",
            38 => "this univerbs serves no files: use a newer one",
            39 => "the directory is not empty",
            EILSEQ => "not UTF-8",
            errno => return write!(f, "{}: Linux's error {errno}", self.path),
        };
        write!(f, "{}: {cause}", self.path)
    }
}

impl core::error::Error for Error {}

fn at<T>(path: &str, outcome: Outcome<T>) -> Result<T> {
    outcome.map_err(|errno| Error { path: path.into(), errno })
}

/// What is known of a file.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Metadata {
    /// Its length in bytes.
    pub len: u64,
    /// Whether it is a directory.
    pub is_dir: bool,
}

fn status(handle: u32, path: &str, flags: u64) -> Outcome<Metadata> {
    let call = Call::new(Operation::Status, handle, [flags]);
    let status = Status::from_output(&call.exchange(path.as_bytes(), size_of::<Status>())?.1);
    Ok(Metadata { len: status.size, is_dir: status.kind() == S_IFDIR })
}

/// An open file. Dropping it closes it.
#[derive(Debug)]
pub struct File {
    handle: u32,
    path: String,
}

impl File {
    /// Opens a file for reading.
    pub fn open(path: &str) -> Result<Self> {
        Self::with_flags(path, O_RDONLY)
    }

    /// Opens a file for writing. It is created, or else emptied.
    pub fn create(path: &str) -> Result<Self> {
        Self::with_flags(path, O_WRONLY | O_CREAT | O_TRUNC)
    }

    /// Opens a file for writing at its end. It is created if it does not exist.
    pub fn append(path: &str) -> Result<Self> {
        Self::with_flags(path, O_WRONLY | O_CREAT | O_APPEND)
    }

    fn with_flags(path: &str, flags: u64) -> Result<Self> {
        let opened = Call::new(Operation::Open, WORKING_DIRECTORY, [flags, 0o666]);
        Ok(Self { handle: at(path, opened.send(path.as_bytes()))? as u32, path: path.into() })
    }

    /// Fills `buffer` with the next bytes, and returns how many. They are fewer only at the end.
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        self.fill(buffer, |_| AT_POSITION)
    }

    /// As [`read`](Self::read), from `offset` on. The file's position stays where it is.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.fill(buffer, |done| offset.saturating_add(done).min(AT_POSITION - 1))
    }

    fn fill(&self, buffer: &mut [u8], offset_after: impl Fn(u64) -> u64) -> Result<usize> {
        let mut done = 0;
        while done < buffer.len() {
            let call = Call::new(Operation::Read, self.handle, [offset_after(done as u64)]);
            match at(&self.path, call.read(&mut buffer[done..]))? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    /// Writes all of `bytes`. When it returns, programs on the host can read them.
    pub fn write_all(&self, bytes: &[u8]) -> Result<()> {
        self.drain(bytes, |_| AT_POSITION)
    }

    /// As [`write_all`](Self::write_all), from `offset` on. The file's position stays where it is.
    pub fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.drain(bytes, |done| offset.saturating_add(done).min(AT_POSITION - 1))
    }

    fn drain(&self, bytes: &[u8], offset_after: impl Fn(u64) -> u64) -> Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            let call = Call::new(Operation::Write, self.handle, [offset_after(done as u64)]);
            done += at(&self.path, call.write(&bytes[done..]))?;
        }
        Ok(())
    }

    /// Waits until what was written is on the host's disk.
    pub fn sync_all(&self) -> Result<()> {
        at(&self.path, Call::new(Operation::Sync, self.handle, []).run().map(drop))
    }

    /// Its length and kind.
    pub fn metadata(&self) -> Result<Metadata> {
        at(&self.path, status(self.handle, "", AT_EMPTY_PATH))
    }
}

impl Drop for File {
    fn drop(&mut self) {
        let _ = Call::new(Operation::Close, self.handle, []).run();
    }
}

/// Appends what `handle` gives next, and returns how much that is. It waits for a stream.
fn read_more(handle: u32, data: &mut Vec<u8>, limit: usize) -> Outcome<usize> {
    data.try_reserve(limit).map_err(|_| ENOMEM)?;
    when_ready(|| Call::new(Operation::Read, handle, [AT_POSITION]).append(data, limit))
}

fn when_ready(mut attempt: impl FnMut() -> Outcome<usize>) -> Outcome<usize> {
    /// Ctrl-C does not come through the file server.
    const LOOK_FOR_STOP: Duration = Duration::from_millis(100);
    loop {
        let seen = file_server::notices();
        match attempt() {
            Err(EAGAIN) => {}
            outcome => return outcome,
        }
        while !machine::wait_for_file_server(|| file_server::notices() != seen, LOOK_FOR_STOP) {
            if kernel_verbs::stop_requested() {
                return Err(EINTR);
            }
        }
    }
}

/// Reads until the end. `expected` bytes go in one call.
fn read_to_end(handle: u32, expected: u64) -> Outcome<Vec<u8>> {
    let (mut data, mut limit) = (Vec::new(), (expected as usize).saturating_add(CHUNK_BYTES));
    while read_more(handle, &mut data, limit)? > 0 {
        limit = CHUNK_BYTES;
    }
    data.shrink_to_fit();
    Ok(data)
}

/// All the bytes of a file.
pub fn read(path: &str) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    at(path, read_to_end(file.handle, file.metadata()?.len))
}

/// All the text of a file, which must be UTF-8.
pub fn read_to_string(path: &str) -> Result<String> {
    at(path, String::from_utf8(read(path)?).map_err(|_| EILSEQ))
}

/// Makes `contents` all that a file holds. It is created if it does not exist.
pub fn write(path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
    File::create(path)?.write_all(contents.as_ref())
}

/// The length and kind of the file at `path`.
pub fn metadata(path: &str) -> Result<Metadata> {
    at(path, status(WORKING_DIRECTORY, path, 0))
}

/// The name in each `linux_dirent64` of `records`.
fn names_in(mut records: &[u8]) -> impl Iterator<Item = &[u8]> {
    const LENGTH: usize = 16;
    const NAME: usize = 19;
    core::iter::from_fn(move || {
        let length = u16::from_le_bytes(*records.get(LENGTH..)?.first_chunk()?);
        let record = records.split_off(..usize::from(length))?;
        record.get(NAME..)?.split(|&byte| byte == 0).next()
    })
}

/// The names in a directory, sorted, without `.` and `..`. It fails if one is not UTF-8.
pub fn read_dir(path: &str) -> Result<Vec<String>> {
    let directory = File::with_flags(path, O_RDONLY | O_DIRECTORY)?;
    let call = Call::new(Operation::ReadDirectory, directory.handle, []);
    let mut names = Vec::new();
    while let (length @ 1.., records) = at(path, call.exchange(&[], CHUNK_BYTES))? {
        for name in names_in(&records[..length as usize]) {
            names.push(at(path, str::from_utf8(name).map_err(|_| EILSEQ))?.into());
        }
    }
    names.retain(|name| name != "." && name != "..");
    names.sort_unstable();
    Ok(names)
}

fn change(operation: Operation, argument: u64, path: &str) -> Result<()> {
    at(path, Call::new(operation, WORKING_DIRECTORY, [argument]).send(path.as_bytes()).map(drop))
}

/// Makes a directory, in one that exists.
pub fn create_dir(path: &str) -> Result<()> {
    change(Operation::MakeDirectory, 0o777, path)
}

/// Removes a file.
pub fn remove_file(path: &str) -> Result<()> {
    change(Operation::Remove, 0, path)
}

/// Removes an empty directory.
pub fn remove_dir(path: &str) -> Result<()> {
    change(Operation::Remove, AT_REMOVEDIR, path)
}

/// Renames a file or a directory within one grant, and replaces what has the new name.
pub fn rename(from: &str, to: &str) -> Result<()> {
    const EINVAL: u32 = 22;
    let call = Call::new(Operation::Rename, WORKING_DIRECTORY, [WORKING_DIRECTORY.into()]);
    let both = [from, to].join("\0");
    at(from, if from.contains('\0') { Err(EINVAL) } else { call.send(both.as_bytes()).map(drop) })
}

/// The launcher's standard input. A read waits for input, and fails after Ctrl-C.
#[derive(Debug)]
pub struct Stdin(());

/// The standard input of `univerbs run`.
pub fn stdin() -> Stdin {
    Stdin(())
}

impl Stdin {
    const NAME: &str = "standard input";

    /// Waits for bytes, and returns how many came. Zero means the end of the input.
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        let call = Call::new(Operation::Read, STANDARD_INPUT, [AT_POSITION]);
        at(Self::NAME, when_ready(|| call.read(buffer)))
    }

    /// All the bytes up to the end of the input.
    pub fn read_to_end(&self) -> Result<Vec<u8>> {
        at(Self::NAME, read_to_end(STANDARD_INPUT, 0))
    }
}
