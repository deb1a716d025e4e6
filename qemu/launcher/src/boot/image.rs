//! Images: the embedded ones, and checking that a user's file is one.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use elf::abi::{ELFMAGIC, EM_X86_64, PT_LOAD, PT_NOTE};
use elf::endian::LittleEndian;
use elf::note::Note;
use elf::{ElfStream, ParseError};
use hermit_app_abi::{IMAGE, LARGE_PAGE_BYTES, LOW_RAM_BYTES, Layout, NOTE_NAME, VERSION};
use rustix::fs::OFlags;

use crate::memfd;
use crate::usage::Usage;

const EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

/// The owner of the note that every Hermit OS kernel has.
const HERMIT_OS_NOTE: &str = "HERMIT";
/// What Hermit OS needs beside its image: the loader, a copy of the file, and the kernel's heap.
const HERMIT_OS_BYTES: u64 = 64 << 20;

/// What the smallest Linux program needs beside the image that loads it.
const LINUX_PROGRAM_BYTES: u64 = 8 << 20;

const NO_IMAGE: &str = "it is not an image built on hermit-app or Hermit OS, nor a Linux program";
const FOREIGN: &str = "it is not for x86-64";
const TRUNCATED: &str = "it is damaged: the file ends before the parts that its headers name";

/// What an image is built on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kernel {
    HermitApp,
    /// hermit-app, with the system-call layer that runs a Linux program.
    LinuxLayer,
    HermitOs,
}

/// An ELF file that can be booted.
pub struct Image {
    /// A private copy: the original may be rebuilt, or lack the permission to execute.
    pub file: File,
    pub kernel: Kernel,
    /// The RAM that it needs in order to start.
    pub least_memory: u64,
}

impl Image {
    pub fn embedded(name: &str) -> Result<Self> {
        Self::load(name, io::Cursor::new(embedded_bytes(name)?))
    }

    pub fn hermit_os_loader() -> Result<Self> {
        let file = private_copy("loader", embedded_bytes("hermit-os-loader")?)?;
        Ok(Self { file, kernel: Kernel::HermitOs, least_memory: 0 })
    }

    pub fn linux_layer() -> Result<Self> {
        let image = Self::embedded("hermit-app-linux")?;
        let least_memory = image.least_memory + LINUX_PROGRAM_BYTES;
        Ok(Self { kernel: Kernel::LinuxLayer, least_memory, ..image })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let open = || Self::load("image", open_regular_file(path)?);
        open().map_err(|error| Usage(format!("cannot run {}: {error:#}", path.display())).into())
    }

    /// Whether `path` is something that Linux would run, and no image.
    pub fn is_linux_program(path: &Path) -> bool {
        let look = || -> Result<bool> {
            let (mut file, mut start) = (open_regular_file(path)?, [0; 2]);
            file.read_exact(&mut start)?;
            Ok(start == *b"#!" || mark(&mut ElfStream::open_stream(file)?)?.is_none())
        };
        look().unwrap_or(false)
    }

    fn load(name: &str, mut source: impl Read + Seek) -> Result<Self> {
        let (kernel, least_memory) = inspect(&mut source)?;
        source.rewind()?;
        Ok(Self { file: private_copy(name, source)?, kernel, least_memory })
    }
}

fn open_regular_file(path: &Path) -> Result<File> {
    // Opening a FIFO would otherwise wait for its writer.
    let file =
        File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    Ok(file)
}

fn embedded_bytes(name: &str) -> Result<&'static [u8]> {
    let found = EMBEDDED.iter().find(|(embedded, _)| *embedded == name);
    Ok(found.with_context(|| format!("this build embeds no image {name}"))?.1)
}

fn private_copy(name: &str, mut source: impl Read) -> io::Result<File> {
    let mut file = memfd::create(name)?;
    io::copy(&mut source, &mut file)?;
    // Linux executes no file that is open for writing.
    File::open(memfd::path(&file))
}

/// The kernel that a note of the file names, with the note's type.
fn mark(elf: &mut ElfStream<LittleEndian, impl Read + Seek>) -> Result<Option<(Kernel, u64)>> {
    ensure!(elf.ehdr.e_machine == EM_X86_64, FOREIGN);
    for segment in elf.segments().clone().iter().filter(|segment| segment.p_type == PT_NOTE) {
        for note in elf.segment_data_as_notes(segment)? {
            let Note::Unknown(note) = note else { continue };
            match note.name_str() {
                Ok(NOTE_NAME) => return Ok(Some((Kernel::HermitApp, note.n_type))),
                Ok(HERMIT_OS_NOTE) => return Ok(Some((Kernel::HermitOs, note.n_type))),
                _ => {}
            }
        }
    }
    Ok(None)
}

/// Says in a user's words why a file cannot be read as an ELF file.
fn explain(error: anyhow::Error) -> anyhow::Error {
    use ParseError::*;

    match error.downcast_ref() {
        Some(UnsupportedElfClass(_) | UnsupportedElfEndianness(_)) => anyhow!(FOREIGN),
        Some(BadOffset(_) | SliceReadError(_)) => anyhow!(TRUNCATED),
        Some(IOError(cause)) if cause.kind() == io::ErrorKind::UnexpectedEof => anyhow!(TRUNCATED),
        Some(BadEntsize(_)) => anyhow!("it is damaged: its headers have the wrong size"),
        Some(IOError(_)) | None => error,
        Some(_) => error.context("it is damaged"),
    }
}

fn inspect(mut source: impl Read + Seek) -> Result<(Kernel, u64)> {
    let mut start = Vec::new();
    source.by_ref().take(ELFMAGIC.len() as u64).read_to_end(&mut start)?;
    ensure!(start == ELFMAGIC, NO_IMAGE);

    let file_bytes = source.seek(io::SeekFrom::End(0))?;
    let mut elf = ElfStream::open_stream(source).map_err(|error| explain(error.into()))?;
    match mark(&mut elf).map_err(explain)? {
        None => bail!("it is an ELF file without hermit-app's note"),
        Some((Kernel::HermitOs, _)) => {
            return Ok((Kernel::HermitOs, HERMIT_OS_BYTES + 2 * file_bytes));
        }
        Some((_, version)) if version != u64::from(VERSION) => bail!(
            "it has boot protocol {version} and this univerbs has {VERSION}; \
             rebuild it with the matching hermit-app"
        ),
        Some(_) => {}
    }

    let mut end = IMAGE;
    for segment in elf.segments().iter().filter(|segment| segment.p_type == PT_LOAD) {
        end = end.max(segment.p_paddr.saturating_add(segment.p_memsz));
        let in_file = segment.p_offset.saturating_add(segment.p_filesz) <= file_bytes;
        ensure!(in_file && segment.p_paddr >= IMAGE && end < LOW_RAM_BYTES, "the image is damaged");
    }
    Ok((Kernel::HermitApp, Layout::after(end).heap + LARGE_PAGE_BYTES))
}
