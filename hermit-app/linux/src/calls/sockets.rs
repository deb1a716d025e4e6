//! The calls that only sockets take.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::mem::offset_of;

use linux_raw_sys::general as linux;
use linux_raw_sys::net::{self, SO_RCVTIMEO, SO_SNDTIMEO, SOL_SOCKET};
use zerocopy::{FromBytes, IntoBytes};

use super::io::{self, Buffers};
use crate::errno::{Errno, Result, ensure};
use crate::files::{self, Description, Ready};
use crate::sockets::{Socket, Tcp};
use crate::user;

/// `SOCK_CLOEXEC` and `SOCK_NONBLOCK`, which have the values of the flags of `open`.
const OPEN_FLAGS: u32 = linux::O_CLOEXEC | linux::O_NONBLOCK;
/// The size of a `sockaddr_storage`. No option is longer either.
const LONGEST_ARGUMENT: usize = 128;

/// `msghdr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Message {
    address: usize,
    address_length: [u32; 2],
    buffers: usize,
    buffer_count: usize,
    control: usize,
    control_length: usize,
    flags: [u32; 2],
}

pub fn dispatch(number: u32, [a, b, c, d, e, f]: [usize; 6]) -> Option<Result> {
    let on = |act: &dyn Fn(&Open) -> Result| Open::new(a).and_then(|open| act(&open));
    let (socket_type, flags) = (b as u32 & !OPEN_FLAGS, b as u32 & OPEN_FLAGS | linux::O_RDWR);
    let done = |()| 0;
    Some(match number {
        linux::__NR_socket => {
            Socket::new(a as u32, socket_type, c as u32).and_then(|new| files::add(new, flags))
        }
        linux::__NR_socketpair => Socket::pair(a as u32, socket_type)
            .and_then(|ends| files::add_pair(ends.map(|it| Description::new(it, flags)), flags, d)),
        linux::__NR_bind => on(&|it| it.socket.bind(&read_argument(b, c)?).map(done)),
        linux::__NR_listen => on(&|it| it.tcp(Errno::EINVAL)?.listen().map(done)),
        linux::__NR_accept => on(&|it| it.accept(b, c, 0)),
        linux::__NR_accept4 => on(&|it| it.accept(b, c, d as u32)),
        linux::__NR_connect => on(&|it| it.connect(&read_argument(b, c)?).map(done)),
        linux::__NR_shutdown => on(&|it| it.socket.shut_down(b as u32).map(done)),
        linux::__NR_getsockname => on(&|it| write_address(&it.socket.address(false)?, b, c)),
        linux::__NR_getpeername => on(&|it| write_address(&it.socket.address(true)?, b, c)),
        linux::__NR_setsockopt => {
            on(&|it| it.socket.options.set(b as u32, c as u32, &read_argument(d, e)?).map(done))
        }
        linux::__NR_getsockopt => on(&|it| it.get_option(b as u32, c as u32, d, e)),
        // Every socket here has one peer, so a destination is ignored, as Linux does for TCP.
        linux::__NR_sendto => {
            on(&|it| io::write(&it.description, Buffers::one(b, c)?, None, d as u32))
        }
        linux::__NR_recvfrom => on(&|it| it.receive(Buffers::one(b, c)?, d as u32, e, f)),
        linux::__NR_sendmsg => on(&|it| it.send_message(b, c as u32)),
        linux::__NR_recvmsg => on(&|it| it.receive_message(b, c as u32)),
        _ => return None,
    })
}

/// An address, or the value of an option.
fn read_argument(address: usize, length: usize) -> Result<Vec<u8>> {
    let length = length as u32 as usize;
    ensure(length <= LONGEST_ARGUMENT, Errno::EINVAL)?;
    user::read_list(address, length)
}

/// Writes as much of `bytes` as the `socklen_t` at `length` has room for, and gives how much.
fn write_fitting(bytes: &[u8], address: usize, length: usize) -> Result {
    let room = usize::try_from(user::read::<i32>(length)?).map_err(|_| Errno::EINVAL)?;
    let part = &bytes[..room.min(bytes.len())];
    user::write_bytes(address, part).map(|()| part.len())
}

/// The program learns the whole length of an address, even if it gets only a part.
fn write_address(sockaddr: &[u8], address: usize, length: usize) -> Result {
    write_fitting(sockaddr, address, length)?;
    user::write(length, &(sockaddr.len() as u32)).map(|()| 0)
}

/// A descriptor that leads to a socket.
struct Open {
    description: Arc<Description>,
    socket: Arc<Socket>,
}

impl Open {
    fn new(fd: usize) -> Result<Self> {
        let description = files::get(fd)?;
        Ok(Self { socket: description.downcast().ok_or(Errno::ENOTSOCK)?, description })
    }

    fn tcp(&self, otherwise: Errno) -> Result<&Tcp> {
        self.socket.tcp().ok_or(otherwise)
    }

    fn accept(&self, address: usize, length: usize, flags: u32) -> Result {
        ensure(flags & !OPEN_FLAGS == 0, Errno::EINVAL)?;
        let deadline = self.socket.options.deadline(SO_RCVTIMEO);
        let (socket, peer) =
            self.description.when_ready(Ready::IN, deadline, || self.socket.accept())?;
        if address != 0 {
            write_address(&peer, address, length)?;
        }
        files::add(socket, linux::O_RDWR | flags)
    }

    fn connect(&self, address: &[u8]) -> Result<()> {
        let (tcp, deadline) =
            (self.tcp(Errno::EISCONN)?, self.socket.options.deadline(SO_SNDTIMEO));
        let is_new = tcp.connect(address)?;
        ensure(!is_new || self.description.blocks(), Errno::EINPROGRESS)?;
        match self.description.when_ready(Ready::OUT, deadline, || tcp.finish()) {
            Err(Errno::EAGAIN) => Err(if is_new { Errno::EINPROGRESS } else { Errno::EALREADY }),
            outcome => outcome,
        }
    }

    fn get_option(&self, level: u32, name: u32, address: usize, length: usize) -> Result {
        let (tcp, number) = (self.socket.tcp(), |value: u32| value.to_ne_bytes().to_vec());
        let value = match (level, name) {
            (SOL_SOCKET, net::SO_TYPE) => number(self.socket.socket_type()),
            (SOL_SOCKET, net::SO_DOMAIN) => number(self.socket.family),
            (SOL_SOCKET, net::SO_ACCEPTCONN) => number(tcp.is_some_and(Tcp::is_listening).into()),
            (SOL_SOCKET, net::SO_ERROR) => {
                number(tcp.and_then(|tcp| tcp.take_error().err()).map_or(0, |errno| errno.0))
            }
            _ => self.socket.options.get(level, name)?,
        };
        user::write(length, &(write_fitting(&value, address, length)? as u32)).map(|()| 0)
    }

    fn receive(&self, buffers: Buffers, flags: u32, address: usize, length: usize) -> Result {
        let count = io::read(&self.description, buffers, None, flags)?;
        if address != 0 {
            write_address(&self.socket.sender(), address, length)?;
        }
        Ok(count)
    }

    fn send_message(&self, address: usize, flags: u32) -> Result {
        let message: Message = user::read(address)?;
        // There is no other process to which descriptors or credentials could be passed.
        ensure(message.control_length == 0, Errno::EOPNOTSUPP)?;
        io::write(&self.description, message.buffers()?, None, flags)
    }

    fn receive_message(&self, address: usize, flags: u32) -> Result {
        let message: Message = user::read(address)?;
        let length = address + offset_of!(Message, address_length);
        let count = self.receive(message.buffers()?, flags, message.address, length)?;
        user::write(address + offset_of!(Message, control_length), &0_usize)?;
        user::write(address + offset_of!(Message, flags), &0_u32).map(|()| count)
    }
}

impl Message {
    fn buffers(&self) -> Result<Buffers> {
        ensure(self.buffer_count <= linux::UIO_MAXIOV as usize, Errno::EMSGSIZE)?;
        Buffers::list(self.buffers, self.buffer_count)
    }
}
