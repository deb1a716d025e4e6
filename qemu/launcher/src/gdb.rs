//! `--gdb`: the file of commands that attaches gdb to a guest, and the guest's clock meanwhile.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use elf::ElfBytes;
use elf::abi::ET_DYN;
use elf::endian::LittleEndian;

use crate::private_directory::PrivateDirectory;
use crate::stderr::report;

/// How often to look whether gdb has stopped the guest.
pub const LOOK_PERIOD: Duration = Duration::from_millis(10);
/// A longer pause between two looks was a Ctrl-Z, for which the clock has been set back already.
const LONGEST_LOOK_PERIOD: Duration = Duration::from_secs(1);

/// Where a VM runs to once gdb is attached. Before that its program is not in memory.
pub enum Start {
    /// hermit-app's first function in 64-bit mode.
    HermitApp,
    /// The entry point. A position-independent program is loaded at this address.
    Entry(u64),
}

pub struct Gdb {
    /// It has a link to the program, so that no name of the user's gets into gdb's commands.
    directory: PrivateDirectory,
    /// When the guest was last seen stopped, also by the time stamp counter.
    stopped_at: Option<(Instant, u64)>,
}

impl Gdb {
    pub fn new(program: &Path) -> Result<Self> {
        let directory = PrivateDirectory::new()?;
        symlink(program.canonicalize()?, directory.short_path("program"))?;
        Ok(Self { directory, stopped_at: None })
    }

    /// The socket for QEMU's gdb server. A TCP port would be open to every user of the host.
    pub fn listen(&self) -> Result<UnixListener> {
        Ok(UnixListener::bind(self.directory.short_path("socket"))?)
    }

    pub fn invite_to_vm(&self, start: Start) -> Result<()> {
        let [program, socket] = ["program", "socket"].map(|name| self.directory.short_path(name));
        let bytes = fs::read(&program)?;
        let elf = ElfBytes::minimal_parse(&bytes).context("--gdb needs an ELF file")?;
        let (base, address) = match start {
            Start::HermitApp => {
                (0, hermit_app_start(&elf).context("--gdb needs the image's symbols")?)
            }
            Start::Entry(base) if elf.ehdr.e_type == ET_DYN => (base, elf.ehdr.e_entry),
            Start::Entry(_) => (0, elf.ehdr.e_entry),
        };
        let load = if base == 0 { "file".into() } else { format!("symbol-file -o {base:#x}") };
        let address = base.wrapping_add(address);
        // Under KVM, an ordinary breakpoint would be overwritten when the program is loaded.
        self.invite(&format!(
            "{load} {program}\ntarget remote {socket}\nthbreak *{address:#x}\ncontinue\n"
        ))
    }

    /// The process has been stopped by SIGSTOP, which would outlast gdb's own `continue`.
    pub fn invite_to_process(&self, id: u32) -> Result<()> {
        let program = self.directory.short_path("program");
        self.invite(&format!(
            "set exec-file-mismatch off\nfile {program}\nattach {id}\n\
             handle SIGCONT nostop noprint\nshell kill -CONT {id}\n"
        ))
    }

    fn invite(&self, commands: &str) -> Result<()> {
        let path = self.directory.path().join("commands");
        fs::write(&path, commands)?;
        report!("The guest waits for: gdb -x {}", shell_words::quote(&path.to_string_lossy()));
        Ok(())
    }

    /// Notes a look at the time stamp `now`, and gives the ticks for which the guest has been stopped
    /// since the last one.
    pub fn stopped_ticks(&mut self, is_stopped: bool, now: u64) -> u64 {
        match std::mem::replace(&mut self.stopped_at, is_stopped.then(|| (Instant::now(), now))) {
            Some((at, ticks)) if is_stopped && at.elapsed() < LONGEST_LOOK_PERIOD => {
                now.saturating_sub(ticks)
            }
            _ => 0,
        }
    }
}

fn hermit_app_start(elf: &ElfBytes<'_, LittleEndian>) -> Option<u64> {
    let (symbols, names) = elf.symbol_table().ok()??;
    let is_start = |name| names.get(name).is_ok_and(|name| name.contains("start_in_qemu"));
    symbols.iter().find(|symbol| is_start(symbol.st_name as usize)).map(|symbol| symbol.st_value)
}

/// Whether a debugger has stopped the process.
pub fn has_stopped(id: u32) -> bool {
    fs::read_to_string(format!("/proc/{id}/status")).is_ok_and(|it| it.contains("\nState:\tt"))
}
