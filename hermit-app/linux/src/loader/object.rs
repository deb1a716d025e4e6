//! Checking one ELF file, and mapping its segments.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;

use elf::abi;
use elf::endian::LittleEndian;
use elf::file::{Class, FileHeader, parse_ident};
use elf::segment::{ProgramHeader, SegmentTable};
use hermit_app_abi::files::WORKING_DIRECTORY;
use linux_raw_sys::general::{O_RDONLY, PATH_MAX};

use crate::errno::Errno;
use crate::files::HostFile;
use crate::memory::{Backing, Contents, END, PAGE_BYTES, Protection, Region, SPACE};
use crate::user;

pub const FILE_HEADER_BYTES: usize = 64;
pub const PROGRAM_HEADER_BYTES: usize = 56;
const PAGE: u64 = PAGE_BYTES as u64;

/// Why a file cannot be run.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("it does not exist in the guest, which sees /usr, /lib* and what --dir grants")]
    Missing,
    #[error("loading it failed with {0}")]
    Failed(Errno),
    #[error("it is not a 64-bit ELF file for x86-64")]
    Foreign,
    #[error("it is a script: run its interpreter, or use --guest process")]
    Script,
    #[error("it is an ELF file of type {0}, and not a program")]
    NoProgram(u16),
    #[error("it is damaged: the file ends before the end of {0}")]
    Truncated(&'static str),
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error(
        "it needs the addresses {0:#x} to {1:#x}, which are not free in a unikernel: link it as a \
         PIE, or use --guest process"
    )]
    AddressesTaken(usize, usize),
    #[error("its interpreter is {0}, and {1}")]
    Interpreter(String, Box<LoadError>),
}

impl From<Errno> for LoadError {
    fn from(errno: Errno) -> Self {
        if errno == Errno::ENOENT { Self::Missing } else { Self::Failed(errno) }
    }
}

fn check(condition: bool, damage: &'static str) -> Result<(), LoadError> {
    if condition { Ok(()) } else { Err(LoadError::Damaged(damage)) }
}

/// A file that has been mapped.
pub struct Object {
    /// What was added to the addresses in the file.
    pub bias: usize,
    pub entry: usize,
    /// The address of its program headers, or 0 if no segment holds them.
    pub headers: usize,
    pub header_count: usize,
    pub interpreter: Option<Vec<u8>>,
    pub stack_protection: Protection,
}

impl Object {
    /// Maps the file at its own addresses, or near `base` if it is position-independent.
    pub fn load(path: &[u8], base: usize) -> Result<Self, LoadError> {
        let file = Arc::new(HostFile::open(WORKING_DIRECTORY, path, O_RDONLY, 0)?);
        let (header, segments) = read_headers(&file)?;
        let of_type = |kind| segments.iter().filter(move |segment| segment.p_type == kind);
        let loaded: Vec<_> = of_type(abi::PT_LOAD).filter(|segment| segment.p_memsz != 0).collect();
        let size = file.size()?;
        loaded.iter().try_for_each(|segment| check_segment(segment, size))?;
        check(!loaded.is_empty(), "it has no segment to load")?;
        let is_ordered =
            |a: &&ProgramHeader, b: &&ProgramHeader| a.p_vaddr + a.p_memsz <= b.p_vaddr;
        check(loaded.is_sorted_by(is_ordered), "its segments overlap or are out of order")?;
        let has_entry = |segment: &&ProgramHeader| {
            segment.p_flags & abi::PF_X != 0
                && header.e_entry.wrapping_sub(segment.p_vaddr) < segment.p_memsz
        };
        check(loaded.iter().any(has_entry), "its entry point is not in its code, as in a library")?;

        let alignments = loaded.iter().map(|segment| segment.p_align as usize);
        let alignment =
            alignments.filter(|bytes| bytes.is_power_of_two() && *bytes <= 1 << 30).max();
        let bias = match header.e_type {
            abi::ET_DYN => base.next_multiple_of(alignment.unwrap_or(1)),
            _ => 0,
        };
        loaded.iter().try_for_each(|segment| map_segment(&file, segment, bias))?;

        let headers = loaded.iter().find_map(|segment| {
            let inside = header.e_phoff.checked_sub(segment.p_offset)?;
            (inside < segment.p_filesz).then(|| bias + (segment.p_vaddr + inside) as usize)
        });
        let interpreter = of_type(abi::PT_INTERP).next().map(|segment| read_path(&file, segment));
        let stack_flags = of_type(abi::PT_GNU_STACK).next().map_or(0, |segment| segment.p_flags);
        Ok(Self {
            bias,
            entry: bias + header.e_entry as usize,
            headers: headers.unwrap_or(0),
            header_count: segments.len(),
            interpreter: interpreter.transpose()?,
            stack_protection: protection_of(stack_flags | abi::PF_R | abi::PF_W),
        })
    }
}

fn read(
    file: &HostFile,
    offset: u64,
    length: usize,
    what: &'static str,
) -> Result<Vec<u8>, LoadError> {
    let mut bytes = vec![0; length];
    let is_whole = offset < i64::MAX as u64 / 2 && file.read_at(offset, &mut bytes)? == length;
    if is_whole { Ok(bytes) } else { Err(LoadError::Truncated(what)) }
}

fn read_headers(
    file: &HostFile,
) -> Result<(FileHeader<LittleEndian>, Vec<ProgramHeader>), LoadError> {
    if read(file, 0, 2, "its ELF header")? == b"#!" {
        return Err(LoadError::Script);
    }
    let bytes = read(file, 0, FILE_HEADER_BYTES, "its ELF header")?;
    let (identity, rest) = bytes.split_at(abi::EI_NIDENT);
    let header = parse_ident(identity).and_then(|identity| FileHeader::parse_tail(identity, rest));
    let header = header
        .ok()
        .filter(|header| (header.class, header.e_machine) == (Class::ELF64, abi::EM_X86_64));
    let header = header.ok_or(LoadError::Foreign)?;
    if ![abi::ET_EXEC, abi::ET_DYN].contains(&header.e_type) {
        return Err(LoadError::NoProgram(header.e_type));
    }
    check(
        usize::from(header.e_phentsize) == PROGRAM_HEADER_BYTES,
        "its program headers have the wrong size",
    )?;
    let length = usize::from(header.e_phnum) * PROGRAM_HEADER_BYTES;
    check(length <= 64 << 10, "it has too many program headers")?;
    let table = read(file, header.e_phoff, length, "its program headers")?;
    Ok((header, SegmentTable::new(LittleEndian, Class::ELF64, &table).iter().collect()))
}

fn read_path(file: &HostFile, segment: &ProgramHeader) -> Result<Vec<u8>, LoadError> {
    check(segment.p_filesz <= PATH_MAX.into(), "the path of its interpreter is too long")?;
    let mut path =
        read(file, segment.p_offset, segment.p_filesz as usize, "its interpreter's path")?;
    let end = path.iter().position(|&byte| byte == 0);
    path.truncate(end.ok_or(LoadError::Damaged("the path of its interpreter has no end"))?);
    Ok(path)
}

fn check_segment(segment: &ProgramHeader, file_size: u64) -> Result<(), LoadError> {
    let ProgramHeader { p_offset, p_vaddr, p_filesz, p_memsz, .. } = *segment;
    if p_filesz != 0 && p_offset.saturating_add(p_filesz) > file_size {
        return Err(LoadError::Truncated("a segment"));
    }
    check(p_filesz <= p_memsz, "a segment is larger in the file than in memory")?;
    check(
        p_vaddr.saturating_add(p_memsz) <= END as u64,
        "a segment lies beyond the address space",
    )?;
    check(
        p_filesz == 0 || p_offset % PAGE == p_vaddr % PAGE,
        "a segment's address and offset differ within a page",
    )
}

fn protection_of(flags: u32) -> Protection {
    let all = [
        (abi::PF_R, Protection::READ),
        (abi::PF_W, Protection::WRITE),
        (abi::PF_X, Protection::EXECUTE),
    ];
    all.into_iter()
        .filter(|(flag, _)| flags & flag != 0)
        .map(|(_, protection)| protection)
        .collect()
}

/// Maps the part that is in the file, and zeros for the rest.
fn map_segment(
    file: &Arc<HostFile>,
    segment: &ProgramHeader,
    bias: usize,
) -> Result<(), LoadError> {
    let address = bias + segment.p_vaddr as usize;
    let (file_end, end) = (address + segment.p_filesz as usize, address + segment.p_memsz as usize);
    let pages = address / PAGE_BYTES * PAGE_BYTES..end.next_multiple_of(PAGE_BYTES);
    let writable =
        |addresses, backing| Region { addresses, protection: Protection::WRITE, backing };

    let zeros = writable(pages.clone(), Backing::Zeros);
    SPACE.lock().map(zeros).map_err(|_| LoadError::AddressesTaken(pages.start, pages.end))?;
    if segment.p_filesz != 0 {
        let offset = segment.p_offset / PAGE * PAGE;
        let backing = Backing::File { contents: file.clone(), offset, is_shared: false };
        let page_end = file_end.next_multiple_of(PAGE_BYTES);
        SPACE.lock().map(writable(pages.start..page_end, backing))?;
        if end > file_end {
            user::write_bytes(file_end, &vec![0; page_end - file_end])?;
        }
    }
    Ok(SPACE.lock().protect(pages, protection_of(segment.p_flags))?)
}
