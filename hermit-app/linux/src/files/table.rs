//! The program's descriptors.

use alloc::sync::Arc;
use alloc::vec::Vec;

use hermit_app::sync::Mutex;
use linux_raw_sys::general::{O_CLOEXEC, RLIMIT_NOFILE};

use super::description::Description;
use super::object::Object;
use crate::errno::{Errno, Result, ensure};
use crate::system::LIMITS;
use crate::user;

pub static TABLE: Mutex<Table> = Mutex::new(Table(Vec::new()));

/// Each method takes a descriptor as a register holds it, of which only the low half counts.
pub struct Table(Vec<Option<Descriptor>>);

pub struct Descriptor {
    pub description: Arc<Description>,
    /// It is only kept for the program to read, since nothing is ever executed.
    pub closes_on_exec: bool,
}

fn limit() -> usize {
    LIMITS.lock()[RLIMIT_NOFILE as usize][0] as usize
}

impl Table {
    pub fn get(&mut self, fd: usize) -> Result<&mut Descriptor> {
        self.0.get_mut(fd as u32 as usize).and_then(Option::as_mut).ok_or(Errno::EBADF)
    }

    pub fn remove(&mut self, fd: usize) -> Result<Descriptor> {
        self.0.get_mut(fd as u32 as usize).and_then(Option::take).ok_or(Errno::EBADF)
    }

    /// Makes `fd` lead to `description`, in place of whatever it led to. Of `flags`, only
    /// `O_CLOEXEC` counts.
    pub fn put(&mut self, fd: usize, description: Arc<Description>, flags: u32) -> Result {
        let fd = fd as u32 as usize;
        ensure(fd < limit(), Errno::EBADF)?;
        self.0.resize_with(self.0.len().max(fd + 1), || None);
        self.0[fd] = Some(Descriptor { description, closes_on_exec: flags & O_CLOEXEC != 0 });
        Ok(fd)
    }

    /// Gives `description` the first free descriptor from `lowest` on.
    pub fn add(&mut self, lowest: usize, description: Arc<Description>, flags: u32) -> Result {
        let (lowest, limit) = (lowest as u32 as usize, limit());
        ensure(lowest == 0 || lowest < limit, Errno::EINVAL)?;
        let free = (lowest..limit).find(|&fd| self.get(fd).is_err());
        self.put(free.ok_or(Errno::EMFILE)?, description, flags)
    }
}

pub fn get(fd: usize) -> Result<Arc<Description>> {
    Ok(TABLE.lock().get(fd)?.description.clone())
}

/// Gives a new object a descriptor. `flags` are those of `open`.
pub fn add(object: impl Object, flags: u32) -> Result {
    TABLE.lock().add(0, Description::new(object, flags), flags)
}

/// Gives two descriptions descriptors, and writes those to `address`. A failure leaves neither.
pub fn add_pair([first, second]: [Arc<Description>; 2], flags: u32, address: usize) -> Result {
    user::write(address, &[0_u32; 2])?;
    let mut table = TABLE.lock();
    let first = table.add(0, first, flags)?;
    let second = table.add(0, second, flags).inspect_err(|_| _ = table.remove(first))?;
    user::write(address, &[first as u32, second as u32]).map(|()| 0)
}
