//! Copying from and to the program's memory. An address that the program could not use gives
//! `EFAULT`.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::kernel::ram_at;
use linux_raw_sys::general::PATH_MAX;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::errno::{Errno, Result, ensure};
use crate::memory::{PAGE_BYTES, Protection, SPACE};

/// Calls `copy` for each page's part of a range, with that part's address in the runtime's view of
/// RAM, its offset in the range, and its length. The page stays mapped meanwhile.
fn for_each_part(
    address: usize,
    length: usize,
    access: Protection,
    mut copy: impl FnMut(*mut u8, usize, usize),
) -> Result<()> {
    let (mut space, mut done) = (SPACE.lock(), 0);
    while done < length {
        let at = address.checked_add(done).ok_or(Errno::EFAULT)?;
        let part = (PAGE_BYTES - at % PAGE_BYTES).min(length - done);
        copy(ram_at(space.physical_address(at, access)?), done, part);
        done += part;
    }
    Ok(())
}

/// How many of `length` bytes at `address` the program may use so, counted from the first.
pub fn usable_bytes(address: usize, length: usize, access: Protection) -> usize {
    let (space, mut end) = (SPACE.lock(), address);
    while end - address < length
        && let Some(region) = space.regions().at(end).filter(|it| it.protection.allows(access))
    {
        end = region.addresses.end;
    }
    (end - address).min(length)
}

pub fn read_bytes(address: usize, bytes: &mut [u8]) -> Result<()> {
    for_each_part(address, bytes.len(), Protection::READ, |part, offset, length| {
        // SAFETY: the part lies in one of the program's frames, where no Rust object does.
        unsafe { part.copy_to_nonoverlapping(bytes[offset..].as_mut_ptr(), length) }
    })
}

pub fn write_bytes(address: usize, bytes: &[u8]) -> Result<()> {
    for_each_part(address, bytes.len(), Protection::WRITE, |part, offset, length| {
        // SAFETY: the part lies in one of the program's frames, where no Rust object does.
        unsafe { part.copy_from_nonoverlapping(bytes[offset..].as_ptr(), length) }
    })
}

pub fn read<T: FromBytes + IntoBytes>(address: usize) -> Result<T> {
    let mut value = T::new_zeroed();
    read_bytes(address, value.as_mut_bytes())?;
    Ok(value)
}

pub fn write<T: IntoBytes + Immutable + ?Sized>(address: usize, value: &T) -> Result<()> {
    write_bytes(address, value.as_bytes())
}

/// As [`read`], for an argument that may be null.
pub fn read_optional<T: FromBytes + IntoBytes>(address: usize) -> Result<Option<T>> {
    (address != 0).then(|| read(address)).transpose()
}

/// As [`write`], for an argument that may be null.
pub fn write_optional<T: IntoBytes + Immutable>(address: usize, value: &T) -> Result<()> {
    if address == 0 { Ok(()) } else { write(address, value) }
}

/// Reads a word that the program's threads use atomically.
pub fn load_atomic(address: usize) -> Result<u32> {
    ensure(address.is_multiple_of(4), Errno::EINVAL)?;
    let mut space = SPACE.lock();
    let word = ram_at(space.physical_address(address, Protection::READ)?);
    // SAFETY: the word is aligned, and its frame stays the program's while the lock is held.
    Ok(unsafe { AtomicU32::from_ptr(word.cast()) }.load(SeqCst))
}

/// Reads `count` values. The caller limits the count.
pub fn read_list<T: FromBytes + IntoBytes + Clone>(address: usize, count: usize) -> Result<Vec<T>> {
    let mut values = alloc::vec![T::new_zeroed(); count];
    read_bytes(address, values.as_mut_bytes()).map(|()| values)
}

/// The bytes at `address` up to the first zero, or the first `limit` of them.
pub fn read_string(address: usize, limit: usize) -> Result<Vec<u8>> {
    const PIECE_BYTES: usize = 128;

    let mut string = Vec::new();
    while string.len() < limit {
        // An aligned piece never reaches into a page that the string does not.
        let at = address.checked_add(string.len()).ok_or(Errno::EFAULT)?;
        let piece = &mut [0; PIECE_BYTES][at % PIECE_BYTES..];
        read_bytes(at, piece)?;
        let end = piece.iter().position(|&byte| byte == 0);
        string.extend_from_slice(&piece[..end.unwrap_or(piece.len())]);
        if end.is_some() {
            break;
        }
    }
    string.truncate(limit);
    Ok(string)
}

pub fn read_path(address: usize) -> Result<Vec<u8>> {
    let path = read_string(address, PATH_MAX as usize)?;
    ensure(path.len() < PATH_MAX as usize, Errno::ENAMETOOLONG)?;
    Ok(path)
}
