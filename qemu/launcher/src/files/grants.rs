//! The flags that give a guest directories and variables, and all that one guest has been given.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use hermit_app_abi::files::MAX_VARIABLE_BYTES;
use univerbs_proxy::Grant;

use super::job::Job;
use super::made_up;
use super::network::Network;
use super::view::View;
use crate::usage::refuse;

#[derive(Args)]
#[group(id = "files")]
pub struct Flags {
    /// Let the guest read this directory, at the path that it has here
    #[arg(long, value_name = "DIRECTORY")]
    dir: Vec<PathBuf>,

    /// Let the guest read and write this directory
    #[arg(long, value_name = "DIRECTORY")]
    dir_rw: Vec<PathBuf>,

    /// Set a variable in the guest's environment
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("expected NAME=VALUE"),
    }
}

impl Flags {
    /// The variables of `--env`. Of two with one name, only the later counts.
    pub fn variables(&self) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        for variable in &self.env {
            variables.retain(|(name, _)| *name != variable.0);
            variables.push(variable.clone());
        }
        variables
    }

    /// Opens the directories, so that a wrong name is reported before the boot.
    pub fn grants(&self) -> Result<Grants> {
        let mut view = View::default();
        for (flag, directories, is_writable) in
            [("--dir", &self.dir, false), ("--dir-rw", &self.dir_rw, true)]
        {
            for directory in directories {
                if let Err(error) = view.grant(directory, is_writable) {
                    refuse!("{flag} {}: {error}", directory.display());
                }
            }
        }
        // If it has been deleted, the guest starts in the root.
        if let Ok(directory) = std::env::current_dir() {
            view.start_in(directory);
        }

        let has_flags = !(self.dir.is_empty() && self.dir_rw.is_empty() && self.env.is_empty());
        let mut grants = Grants { view, has_flags, ..Grants::default() };
        self.env.iter().try_for_each(|(name, value)| grants.set_variable(name, value))?;
        Ok(grants)
    }
}

/// What the file server gives one guest. The default is the standard streams alone.
#[derive(Default)]
pub struct Grants {
    pub(super) view: View,
    pub(super) network: Network,
    /// As the guest gets them, each with a zero byte behind it.
    pub(super) variables: String,
    has_flags: bool,
}

impl Grants {
    /// Whether the user has asked for a directory or a variable.
    pub fn has_flags(&self) -> bool {
        self.has_flags
    }

    /// Sets a variable, in place of any other of that name.
    pub fn set_variable(&mut self, name: &str, value: &str) -> Result<()> {
        let prefix = format!("{name}=");
        let others = self.variables.split_inclusive('\0').filter(|it| !it.starts_with(&prefix));
        self.variables = others.chain([&*prefix, value, "\0"]).collect();
        let bytes = self.variables.len();
        if bytes as u64 > MAX_VARIABLE_BYTES {
            refuse!("--env takes {bytes} bytes or more; the limit is {MAX_VARIABLE_BYTES}");
        }
        Ok(())
    }

    /// Lets a Linux program listen on any port of 127.0.0.1, and connect to those on which the
    /// guests of the job `name` listen.
    pub fn add_job(&mut self, name: &str) {
        self.network.job = Some(Job::new(name));
    }

    /// Adds what a Linux program needs: its own file, the system's libraries, the made-up files,
    /// and `library` in place of libibverbs and its relatives.
    pub fn add_program(&mut self, program: &Path, library: File) -> Result<()> {
        let add = |view: &mut View| -> io::Result<()> {
            made_up::add_system(view)?;
            let program = view.show_file(program)?;
            made_up::add_files(view, program);
            view.replace_libraries(library);
            Ok(())
        };
        add(&mut self.view)
            .with_context(|| format!("cannot show {} to the guest", program.display()))
    }

    /// Lets a Linux program bind and connect to the addresses of `--listen` and `--connect`. The
    /// names in those flags, and in the connection manager's, become its `/etc/hosts`.
    pub fn add_sockets(
        &mut self,
        listen: &[String],
        connect: &[String],
        connection_manager: &[Grant],
    ) -> Result<()> {
        let mut hosts = self.network.grant(listen, connect)?;
        hosts.extend(connection_manager.iter().map(|grant| (grant.name.clone(), grant.ip)));
        let own = connection_manager.iter().filter(|it| it.listens && !it.ip.is_unspecified());
        let own: BTreeSet<_> = own.map(|grant| SocketAddr::new(grant.ip, 0)).collect();
        self.network.own_addresses = own.into_iter().map(Into::into).collect();
        made_up::add_hosts(&mut self.view, &hosts);
        Ok(())
    }
}
