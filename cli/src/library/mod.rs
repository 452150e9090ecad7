//! Finds `librsocket_preload.so`, and puts it in or takes it out of an `LD_PRELOAD` list.

mod cache;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, io};

use rsocket_intercept::program::preload_list::{self, SEPARATORS};

pub const FILE_NAME: &str = "librsocket_preload.so";

/// Empty in a build that is to be installed beside its library.
static CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/carried.so"));

#[derive(Debug, thiserror::Error)]
pub enum LibraryError {
    #[error("cannot find this command's own path: {0}")]
    OwnPath(io::Error),
    #[error(
        "{FILE_NAME} is neither in {} nor in {}; \
         `cargo build --release --workspace` builds it beside the command",
        .0[0].display(), .0[1].display()
    )]
    Missing([PathBuf; 2]),
    #[error(
        "there is no safe place for the library ({0}); set XDG_CACHE_HOME to a folder of your own"
    )]
    NoPlace(io::Error),
    #[error("{} belongs neither to root, to you nor to this command's owner", .0.display())]
    Anothers(PathBuf),
    #[error("cannot read {}: {error}", path.display())]
    Unreadable { path: PathBuf, error: io::Error },
    #[error(
        "LD_PRELOAD cannot name {}, because the path has a space, a colon or a dollar sign, \
         and no link to it could be made ({error}); move the command and the library",
        path.display()
    )]
    Unnameable { path: PathBuf, error: io::Error },
}

/// The library that belongs to this command, under a path that `LD_PRELOAD` can hold.
pub struct Library {
    path: PathBuf,
}

impl Library {
    /// Looks beside the executable, then inside it, then in `../lib`, which may hold another release's.
    pub fn find() -> Result<Self, LibraryError> {
        // The kernel has already resolved any symbolic links in this path.
        let executable = env::current_exe().map_err(LibraryError::OwnPath)?;
        let beside = executable.parent().unwrap_or(&executable);
        let prefix = beside.parent().unwrap_or(beside);
        let folders = [beside.to_owned(), prefix.join("lib")];
        let mut candidates = folders.iter().map(|folder| folder.join(FILE_NAME));
        // Anybody can put a file beside a command that is in `/tmp`.
        let maker = executable.metadata().map_err(LibraryError::OwnPath)?.uid();
        let is_trusted = |path: &Path| {
            let file = path.symlink_metadata();
            file.is_ok_and(|file| file.uid() == maker || cache::is_trusted(file.uid()))
        };
        if !CARRIED.is_empty() && !is_trusted(&beside.join(FILE_NAME)) {
            let path = cache::unpack(CARRIED).map_err(LibraryError::NoPlace)?;
            return Ok(Self { path });
        }
        let Some(path) = candidates.find(|path| path.is_file()) else {
            return Err(LibraryError::Missing(folders));
        };
        if !is_trusted(&path) {
            return Err(LibraryError::Anothers(path));
        }
        if let Err(error) = File::open(&path) {
            return Err(LibraryError::Unreadable { path, error });
        }
        if loader_can_name(&path) {
            return Ok(Self { path });
        }
        match cache::link_to(&path) {
            Ok(path) => Ok(Self { path }),
            Err(error) => Err(LibraryError::Unnameable { path, error }),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The `LD_PRELOAD` that this process was given.
    pub fn inherited_list() -> OsString {
        env::var_os("LD_PRELOAD").unwrap_or_default()
    }

    /// `list` with this library last and no other copy of it: two would hook each other.
    pub fn added_to(&self, list: &OsStr) -> OsString {
        let mut list = self.removed_from(list);
        if !list.is_empty() {
            list.push(":");
        }
        list.push(&self.path);
        list
    }

    /// `list` without any copy of this library.
    pub fn removed_from(&self, list: &OsStr) -> OsString {
        let others: Vec<_> = entries(list)
            .filter(|entry| !is_a_copy(Path::new(entry)))
            .collect();
        others.join(OsStr::new(":"))
    }
}

fn entries(list: &OsStr) -> impl Iterator<Item = &OsStr> {
    preload_list::entries(list.as_bytes()).map(OsStr::from_bytes)
}

/// The entry for this library in another process's list.
pub fn named_in(list: &OsStr) -> Option<PathBuf> {
    entries(list)
        .map(PathBuf::from)
        .find(|path| path.ends_with(FILE_NAME))
}

fn is_a_copy(entry: &Path) -> bool {
    entry.ends_with(FILE_NAME) || entry.canonicalize().is_ok_and(|to| to.ends_with(FILE_NAME))
}

/// Whether the loader takes `path` literally. It expands `$LIB` and the like.
fn loader_can_name(path: &Path) -> bool {
    let special = |byte| SEPARATORS.contains(byte) || *byte == b'$';
    !path.as_os_str().as_bytes().iter().any(special)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: &str = "/opt/lib/librsocket_preload.so";

    fn library() -> Library {
        Library { path: OURS.into() }
    }

    #[test]
    fn the_library_goes_after_the_existing_entries() {
        assert_eq!(library().added_to("".as_ref()), OURS);
        assert_eq!(
            library().added_to(" a.so /b.so::c.so".as_ref()),
            format!("a.so:/b.so:c.so:{OURS}").as_str()
        );
    }

    #[test]
    fn other_copies_are_replaced() {
        let list = format!("/old/{FILE_NAME}:a.so {FILE_NAME}:{OURS}");
        assert_eq!(library().removed_from(list.as_ref()), "a.so");
        assert_eq!(
            library().added_to(list.as_ref()),
            format!("a.so:{OURS}").as_str()
        );
    }

    #[test]
    fn a_longer_name_is_another_library() {
        let list = format!("/x/not_{FILE_NAME}");
        assert_eq!(library().removed_from(list.as_ref()), list.as_str());
    }

    #[test]
    fn the_loader_cannot_name_paths_that_it_splits_or_expands() {
        assert!(loader_can_name(Path::new(OURS)));
        for path in ["/my files/a.so", "/a:b/a.so", "/$LIB/a.so"] {
            assert!(!loader_can_name(Path::new(path)), "{path}");
        }
    }
}
