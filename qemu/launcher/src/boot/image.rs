//! Images: the embedded ones, and checking that a user's file is one.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use elf::ElfStream;
use elf::abi::{EM_X86_64, PT_LOAD, PT_NOTE};
use elf::endian::LittleEndian;
use elf::note::Note;
use hermit_app_abi::{IMAGE, LOW_RAM_BYTES, Layout, NOTE_NAME, VERSION};
use rustix::fs::OFlags;

use super::memfd;
use crate::Usage;

const EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

/// An ELF file that was built on this version of hermit-app.
pub struct Image {
    /// A private copy: the original may be rebuilt, or lack the permission to execute.
    pub file: File,
    pub layout: Layout,
}

impl Image {
    pub fn embedded(name: &str) -> Result<Self> {
        let found = EMBEDDED.iter().find(|(embedded, _)| *embedded == name);
        let (_, bytes) = found.with_context(|| format!("this build embeds no image {name}"))?;
        Self::load(name, io::Cursor::new(bytes))
    }

    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            // Opening a FIFO would otherwise wait for its writer.
            let file = File::options()
                .read(true)
                .custom_flags(OFlags::NONBLOCK.bits() as i32)
                .open(path)?;
            ensure!(file.metadata()?.is_file(), "it is not a regular file");
            Self::load("image", file)
        };
        open().map_err(|error| Usage(format!("cannot run {}: {error:#}", path.display())).into())
    }

    fn load(name: &str, mut source: impl Read + Seek) -> Result<Self> {
        let layout = inspect(&mut source)?;
        let mut file = memfd::create(name)?;
        source.rewind()?;
        io::copy(&mut source, &mut file)?;
        // Linux executes no file that is open for writing.
        Ok(Self { file: File::open(memfd::path(&file))?, layout })
    }
}

fn inspect(mut source: impl Read + Seek) -> Result<Layout> {
    const NO_IMAGE: &str = "it is not an image built on hermit-app";

    let file_bytes = source.seek(io::SeekFrom::End(0))?;
    let mut elf = ElfStream::<LittleEndian, _>::open_stream(source).context(NO_IMAGE)?;
    ensure!(elf.ehdr.e_machine == EM_X86_64, "{NO_IMAGE}: it is not for x86-64");

    let segments = elf.segments().clone();
    let mut version = None;
    for segment in segments.iter().filter(|segment| segment.p_type == PT_NOTE) {
        for note in elf.segment_data_as_notes(segment).context(NO_IMAGE)? {
            if let Note::Unknown(note) = note
                && note.name_str().is_ok_and(|name| name == NOTE_NAME)
            {
                version = Some(note.n_type);
            }
        }
    }
    match version {
        None => bail!("{NO_IMAGE}: it is an ELF file without hermit-app's note"),
        Some(version) if version != u64::from(VERSION) => bail!(
            "it has boot protocol {version} and this univerbs has {VERSION}; \
             rebuild it with the matching hermit-app"
        ),
        Some(_) => {}
    }

    let mut end = IMAGE;
    for segment in segments.iter().filter(|segment| segment.p_type == PT_LOAD) {
        end = end.max(segment.p_paddr.saturating_add(segment.p_memsz));
        let in_file = segment.p_offset.saturating_add(segment.p_filesz) <= file_bytes;
        ensure!(in_file && segment.p_paddr >= IMAGE && end < LOW_RAM_BYTES, "the image is damaged");
    }
    Ok(Layout::after(end))
}
