//! Man pages and shell completions, for packagers.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Command};
use clap_complete::Shell;

#[derive(Args)]
pub struct Flags {
    /// Gets the subdirectories man1 and completions
    directory: PathBuf,
}

pub fn main(flags: &Flags, command: Command) -> Result<()> {
    let [pages, completions] = ["man1", "completions"].map(|name| flags.directory.join(name));
    [&pages, &completions].into_iter().try_for_each(std::fs::create_dir_all)?;
    clap_mangen::generate_to(command.clone(), pages)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command.clone(), "univerbs", &completions)?;
    }
    Ok(())
}
