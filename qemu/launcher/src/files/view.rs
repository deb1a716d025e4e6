//! The tree of files that a guest sees, and the meaning of a path in it.
//!
//! Granted directories stand at their host paths, in a tree that is otherwise made up. Links and
//! `..` are resolved here, within that tree, so a link may lead from one grant to another but never
//! to the rest of the host. The directory that holds the result is then opened through cap-std,
//! which keeps it inside its grant even if the host's files change meanwhile.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use cap_fs_ext::DirExt;
use cap_std::fs::Dir;
use hermit_app_abi::files::MAX_PATH_BYTES;
use rustix::fs::{AtFlags, FileType, readlinkat, statat};
use rustix::io::Errno;

use super::{Result, errno};

/// Linux's limit on the links in one path.
const MAX_LINKS: usize = 40;
/// Each name is looked up from its grant's root. This bounds the directories that one path opens.
const MAX_STEPS: usize = 100_000;
const REPLACED_LIBRARIES: [&str; 4] =
    ["libibverbs.so.1", "librdmacm.so.1", "libmlx5.so.1", "libefa.so.1"];

/// A directory of the host, with all that lies beneath it.
pub struct Grant {
    directory: Dir,
    pub is_writable: bool,
}

pub enum Node {
    Grant(Grant),
    /// It holds only the nodes beneath it. Inside a grant it counts only if it `hides_host`.
    Directory {
        hides_host: bool,
    },
    Link(PathBuf),
    /// One read-only file of the host.
    File(File),
    /// A made-up file. It is put into a memfd when it is first needed.
    Text(String, OnceCell<File>),
    /// A harmless device, at this path of the host.
    Device(&'static str),
}

impl Node {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into(), OnceCell::new())
    }

    pub fn kind(&self) -> FileType {
        match self {
            Self::Grant(_) | Self::Directory { .. } => FileType::Directory,
            Self::Link(_) => FileType::Symlink,
            Self::File(_) | Self::Text(..) => FileType::RegularFile,
            Self::Device(_) => FileType::CharacterDevice,
        }
    }
}

/// What stands at a resolved path.
pub enum Entry<'a> {
    /// A name in a directory of the host. It need not exist.
    Host {
        parent: Dir,
        name: OsString,
        grant: &'a Grant,
    },
    MadeUp(&'a Node),
    /// Nothing, in a made-up directory.
    Missing,
}

impl Entry<'_> {
    /// The kind of file, if there is one. A link is not followed.
    pub fn kind(&self) -> Result<Option<FileType>> {
        match self {
            Self::Host { parent, name, .. } => {
                match statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(status) => Ok(Some(FileType::from_raw_mode(status.st_mode))),
                    Err(Errno::NOENT) => Ok(None),
                    Err(error) => Err(error),
                }
            }
            Self::MadeUp(node) => Ok(Some(node.kind())),
            Self::Missing => Ok(None),
        }
    }

    pub fn link_target(&self) -> Result<Vec<u8>> {
        match self {
            Self::Host { parent, name, .. } => Ok(readlinkat(parent, name, [])?.into_bytes()),
            Self::MadeUp(Node::Link(target)) => Ok(target.clone().into_os_string().into_vec()),
            Self::MadeUp(_) => Err(Errno::INVAL),
            Self::Missing => Err(Errno::NOENT),
        }
    }
}

pub struct View {
    /// By absolute path, without links. Each node's ancestors are nodes too.
    nodes: BTreeMap<PathBuf, Node>,
    /// What an RDMA library is replaced with, in any directory that the guest cannot write.
    library: Option<Node>,
    pub first_directory: PathBuf,
}

impl Default for View {
    fn default() -> Self {
        let nodes = BTreeMap::from([("/".into(), Node::Directory { hides_host: false })]);
        Self { nodes, library: None, first_directory: "/".into() }
    }
}

impl View {
    /// Adds `node` and the directories above it. A writable grant is never replaced.
    pub fn add(&mut self, path: impl Into<PathBuf>, node: Node) {
        let path = path.into();
        path.ancestors().skip(1).for_each(|ancestor| self.add_directory(ancestor));
        match (self.nodes.get(&path), &node) {
            (Some(Node::Grant(Grant { is_writable: true, .. })), _) => {}
            (Some(Node::Grant(_)), Node::Directory { .. }) => {}
            _ => _ = self.nodes.insert(path, node),
        }
    }

    fn add_directory(&mut self, path: &Path) {
        self.nodes.entry(path.into()).or_insert(Node::Directory { hides_host: false });
    }

    pub fn start_in(&mut self, directory: PathBuf) {
        directory.ancestors().for_each(|ancestor| self.add_directory(ancestor));
        self.first_directory = directory;
    }

    pub fn grant(&mut self, path: &Path, is_writable: bool) -> io::Result<()> {
        let directory = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
        let path = self.show_way_to(path, &mut 0)?;
        self.add(path, Node::Grant(Grant { directory, is_writable }));
        Ok(())
    }

    /// Shows one file of the host, and returns its path without links.
    pub fn show_file(&mut self, path: &Path) -> io::Result<PathBuf> {
        let file = File::open(path)?;
        let path = self.show_way_to(path, &mut 0)?;
        self.add(&path, Node::File(file));
        Ok(path)
    }

    pub fn replace_libraries(&mut self, library: File) {
        self.library = Some(Node::File(library));
    }

    /// Copies the links and directories through which the host reaches `path`, so that the guest
    /// can use the name that the user typed. Returns the path without links.
    fn show_way_to(&mut self, path: &Path, links: &mut usize) -> io::Result<PathBuf> {
        let mut at = PathBuf::new();
        for component in std::path::absolute(path)?.components() {
            if component == Component::ParentDir {
                at.ancestors().for_each(|ancestor| self.add_directory(ancestor));
                at.pop();
                continue;
            }
            at.push(component);
            if let Ok(target) = fs::read_link(&at) {
                *links += 1;
                if *links > MAX_LINKS {
                    return Err(Errno::LOOP.into());
                }
                self.add(&at, Node::Link(target.clone()));
                at.pop();
                at = self.show_way_to(&at.join(target), links)?;
            }
        }
        Ok(at)
    }

    /// The innermost grant around `path`, and the rest of the path.
    fn grant_around<'p>(&self, path: &'p Path) -> Option<(&Grant, &'p Path)> {
        for ancestor in path.ancestors() {
            match self.nodes.get(ancestor) {
                Some(Node::Grant(grant)) => {
                    return Some((grant, path.strip_prefix(ancestor).ok()?));
                }
                Some(Node::Directory { hides_host: true }) => break,
                _ => {}
            }
        }
        None
    }

    /// What stands at a path that [`resolve`](Self::resolve) has given.
    pub fn entry(&self, path: &Path) -> Result<Entry<'_>> {
        let around = self.grant_around(path);
        if let Some(library) = &self.library
            && REPLACED_LIBRARIES.iter().any(|name| path.ends_with(name))
            && !around.is_some_and(|(grant, _)| grant.is_writable)
        {
            return Ok(Entry::MadeUp(library));
        }
        let Some((grant, rest)) = around else {
            return Ok(self.nodes.get(path).map_or(Entry::Missing, Entry::MadeUp));
        };
        // A link may have taken a directory's place since the path was resolved. It could lead from
        // a writable grant into a read-only one that lies within it, so none is followed.
        let mut parent = grant.directory.try_clone().map_err(errno)?;
        for name in rest.parent().into_iter().flatten() {
            parent = parent.open_dir_nofollow(name).map_err(errno)?;
        }
        let name = rest.file_name().unwrap_or(OsStr::new(".")).into();
        Ok(Entry::Host { parent, name, grant })
    }

    /// Turns the guest's `path` into an absolute one without links or dots. Its last name need not
    /// exist, and is left alone if it is a link and `follow` is false. A relative path starts at
    /// `start`.
    pub fn resolve(&self, start: &Path, path: &[u8], follow: bool) -> Result<PathBuf> {
        if path.is_empty() {
            return Err(Errno::NOENT);
        }
        let (mut at, mut links, mut steps) = (start.to_path_buf(), 0, 0);
        // The names still to be looked up, with the next one last.
        let mut names = Vec::new();
        let go_along = |path: &[u8], at: &mut PathBuf, names: &mut Vec<Vec<u8>>| {
            if path.starts_with(b"/") {
                *at = "/".into();
            }
            names.extend(path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec));
        };
        go_along(path, &mut at, &mut names);

        while let Some(name) = names.pop() {
            match &name[..] {
                b"" | b"." => continue,
                b".." => {
                    at.pop();
                    continue;
                }
                _ => at.push(OsStr::from_bytes(&name)),
            }
            steps += at.components().count();
            if at.as_os_str().len() > MAX_PATH_BYTES || steps > MAX_STEPS {
                return Err(Errno::NAMETOOLONG);
            }
            if names.is_empty() && !follow {
                break;
            }
            let entry = self.entry(&at)?;
            match entry.kind()? {
                Some(FileType::Symlink) if links == MAX_LINKS => return Err(Errno::LOOP),
                Some(FileType::Symlink) => {
                    links += 1;
                    at.pop();
                    go_along(&entry.link_target()?, &mut at, &mut names);
                }
                Some(FileType::Directory) => {}
                Some(_) if names.is_empty() => {}
                Some(_) => return Err(Errno::NOTDIR),
                None if names.iter().all(Vec::is_empty) => {}
                None => return Err(Errno::NOENT),
            }
        }
        Ok(at)
    }

    /// The names in a made-up directory.
    pub fn children<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Node)> {
        let all = self.nodes.iter().map(|(child, node)| (child.as_path(), node));
        all.filter(move |(child, _)| child.parent() == Some(path))
    }

    /// Whether a grant is at `path` or beneath it. Renaming that would change the grant's rights.
    pub fn holds_grant(&self, path: &Path) -> bool {
        self.nodes.iter().any(|(at, node)| matches!(node, Node::Grant(_)) && at.starts_with(path))
    }

    /// A number for a made-up node that no other has.
    pub fn inode(&self, path: &Path) -> u64 {
        self.nodes.keys().take_while(|at| *at != path).count() as u64 + 1
    }
}
