//! How a guest asks its launcher for files, standard streams and TCP sockets.
//!
//! The guest makes one call at a time. It writes a [`Request`] into the [`Channel`], raises
//! [`requests`](Channel::requests) and rings the file server's doorbell. The launcher moves the data
//! straight to or from the guest's RAM, writes the result, and makes
//! [`replies`](Channel::replies) equal to `requests`.
//!
//! No call waits for a peer. It fails with `EAGAIN`, and is worth repeating once
//! [`notices`](Channel::notices) has changed. Flags, modes and error numbers are those of Linux on
//! x86-64.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI64, AtomicU32, AtomicU64};

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// Offset of the [`Channel`] in the RAM file.
pub const CHANNEL: u64 = 0x12_0000;
/// Offset of the [`Setup`].
pub const SETUP: u64 = 0x12_1000;
/// Offset of the variables. Each is `NAME=VALUE` and a zero byte.
pub const VARIABLES: u64 = 0x14_0000;
/// Room for the variables.
pub const MAX_VARIABLE_BYTES: u64 = crate::ARGUMENTS - VARIABLES;
/// The ivshmem peer whose vector 0 is the file server's doorbell.
pub const SERVER_PEER: u16 = 2;

/// The handle of standard input. Standard output and standard error follow it.
pub const STANDARD_INPUT: u32 = 0;
/// The handle of the working directory.
pub const WORKING_DIRECTORY: u32 = 3;
/// The longest path, without a terminator.
pub const MAX_PATH_BYTES: usize = 4095;
/// As the offset of a read or a write, it stands for the handle's own position.
pub const AT_POSITION: u64 = u64::MAX;
/// The user and the group of the launcher, as the guest sees them.
pub const OWNER: u32 = 1000;

/// What the launcher writes before the boot. One that serves no files leaves zeros.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Setup {
    /// A process guest's descriptor of the eventfd that wakes the file server. It is never 0.
    pub doorbell_fd: i32,
    /// The length of the variables, terminators included.
    pub variable_bytes: u32,
}

/// The words through which calls go. Each has one writer.
#[derive(Debug)]
#[repr(C)]
pub struct Channel {
    /// Guest: the number of calls made.
    pub requests: AtomicU32,
    /// Guest: nonzero if it wants to be woken for the reply. It then looks once more.
    pub is_asleep: AtomicU32,
    /// Launcher: the number of the last call that it has answered.
    pub replies: AtomicU32,
    /// Launcher: rises when a handle that was not ready may have become so. It always wakes.
    pub notices: AtomicU32,
    /// Launcher: rises each time that it wakes the guest. It wakes a VM with the device's
    /// interrupt, and a process with a futex on this word.
    pub wakes: AtomicU32,
    /// Unused.
    pub reserved: AtomicU32,
    /// Launcher: the result of the call, or its negated error number.
    pub result: AtomicI64,
    /// Guest: the [`Request`].
    pub request: [AtomicU64; size_of::<Request>() / 8],
}

impl Channel {
    /// Guest: writes the request of the next call.
    pub fn post(&self, request: Request) {
        let words: [u64; size_of::<Request>() / 8] = zerocopy::transmute!(request);
        self.request.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
    }

    /// Launcher: copies the request out.
    pub fn take(&self) -> Request {
        zerocopy::transmute!(self.request.each_ref().map(|word| word.load(Relaxed)))
    }
}

/// A part of the RAM file.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Span {
    /// Where it begins.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}

/// One call.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    /// An [`Operation`].
    pub operation: u32,
    /// The file or socket, or else the directory from which a relative path starts.
    pub handle: u32,
    /// Numbers, as each operation describes.
    pub arguments: [u64; 3],
    /// What the launcher reads: a path, an address or data.
    pub input: Span,
    /// Where the launcher writes.
    pub output: Span,
}

/// What a call does. The lists in brackets are its arguments.
///
/// An operation *on a path* takes that as its input. With `AT_EMPTY_PATH` among its `flags`, an
/// empty path means the handle itself. With `AT_SYMLINK_NOFOLLOW`, a final link is not followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u32)]
pub enum Operation {
    /// Opens a path (flags of `open`, mode), and gives a handle. The output is a [`Status`], and
    /// then the path without links and a zero byte, as far as they fit.
    Open = 1,
    /// Frees the handle.
    Close = 2,
    /// Reads into the output (offset, flags of `recv`), and gives the length.
    Read = 3,
    /// Writes the input (offset, whether that holds even in a file that appends), and gives the length.
    Write = 4,
    /// `lseek` (offset, whence).
    Seek = 5,
    /// On a path (flags): outputs its [`Status`].
    Status = 6,
    /// Outputs the directory's next entries as `getdents64` does, and gives their length.
    ReadDirectory = 7,
    /// On a path (flags): outputs the link's target, and gives its length.
    ReadLink = 8,
    /// On a path (flags, mode): `access`.
    Access = 9,
    /// On a path (flags): outputs a `struct statfs`.
    FileSystemStatus = 10,
    /// On a path (flags): makes it the working directory.
    ChangeDirectory = 11,
    /// Outputs the handle's path, and gives its length.
    Path = 12,
    /// Makes a directory at a path (mode).
    MakeDirectory = 13,
    /// Removes a path (flags of `unlinkat`).
    Remove = 14,
    /// `renameat2` (second directory, flags). The input is both paths, with a zero byte between.
    Rename = 15,
    /// `linkat` (second directory, flags), with the same input.
    Link = 16,
    /// `symlinkat`, with the same input.
    SymbolicLink = 17,
    /// On a path (flags, mode): `chmod`.
    SetMode = 18,
    /// On a path (flags, access time, modification time). Each time is in signed nanoseconds since
    /// 1970, or [`TIME_NOW`] or [`TIME_UNCHANGED`].
    SetTimes = 19,
    /// `ftruncate` (length).
    Truncate = 20,
    /// `fallocate` (mode, offset, length).
    Allocate = 21,
    /// `fsync`.
    Sync = 22,
    /// `flock` (operation). No notice follows its `EAGAIN`.
    Lock = 23,
    /// Sets or clears `O_APPEND` (1 or 0).
    SetAppend = 24,
    /// `ioctl` (request), for `FIONREAD`, `TCGETS` and `TIOCGWINSZ`. Gives the output's length.
    Query = 25,
    /// Gives those of the `poll` events (events) that hold. A notice follows when another does.
    Poll = 26,
    /// Gives a handle of the granted listener at the input's [`SocketAddress`].
    Bind = 27,
    /// Starts to connect to the input's [`SocketAddress`], and gives a handle.
    Connect = 28,
    /// Gives a handle of the listener's next connection, and outputs the peer's address.
    Accept = 29,
    /// `shutdown` (how).
    ShutDown = 30,
    /// Outputs the socket's own address (0) or its peer's (1).
    Address = 31,
    /// Fails with the socket's pending error, if it has one, and clears that.
    TakeError = 32,
    /// Gives the host's time, in nanoseconds since 1970.
    Time = 33,
    /// Fills the output with random bytes, and gives how many.
    Random = 34,
    /// Outputs a [`SocketAddress`] for each IP address at which the guest's connection manager may
    /// listen, and gives their length.
    OwnAddresses = 35,
}

/// In [`Operation::SetTimes`], the present.
pub const TIME_NOW: i64 = i64::MAX;
/// In [`Operation::SetTimes`], the time that the file has.
pub const TIME_UNCHANGED: i64 = i64::MIN;

/// Linux's `struct stat`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
#[allow(missing_docs, reason = "stat(2) describes the fields")]
pub struct Status {
    pub device: u64,
    pub inode: u64,
    pub links: u64,
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub padding: u32,
    pub special_device: u64,
    pub size: u64,
    pub block_size: u64,
    pub blocks: u64,
    /// Seconds and nanoseconds of the last access, modification and change.
    pub times: [[i64; 2]; 3],
    pub reserved: [u64; 3],
}

impl Status {
    /// The one at the start of a call's output.
    pub fn from_output(output: &[u8]) -> Self {
        Self::read_from_prefix(output).map(|(status, _)| status).unwrap_or_default()
    }

    /// The bits of the mode that give the kind of file, such as `S_IFDIR`.
    pub const fn kind(&self) -> u32 {
        self.mode & 0o170_000
    }
}

/// An IP address and a TCP port.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SocketAddress {
    /// In network order. An IPv4 address is mapped into IPv6.
    pub ip: [u8; 16],
    /// Little-endian, like every number here.
    pub port: u16,
}

impl From<SocketAddr> for SocketAddress {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port() }
    }
}

impl From<SocketAddress> for SocketAddr {
    fn from(address: SocketAddress) -> Self {
        Self::new(Ipv6Addr::from(address.ip).to_canonical(), address.port)
    }
}

const _: () = assert!(crate::ConsoleSlot::offset(u8::MAX) < CHANNEL && size_of::<Status>() == 144);
