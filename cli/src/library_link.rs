//! Gives the library a second name when `LD_PRELOAD` cannot hold its own.
//!
//! The name is a symbolic link in the user's cache folder. Whoever can replace that link can run
//! code in every program started under it, so it never goes in a shared temporary folder.

use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::Mode;

use crate::library::{FILE_NAME, loader_can_name};

/// Makes the link, or finds the one that an earlier run made.
pub fn link_to(library: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let folder = cache_folder()?.join(format!("rsocket/link-{:016x}", hasher.finish()));
    DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(&folder)
        .map_err(|error| refusal(&folder, error))?;
    let folder = folder.canonicalize()?;
    if !loader_can_name(&folder) {
        return Err(refusal(&folder, "this path has one too"));
    }
    folder.ancestors().try_for_each(check_is_private)?;

    let link = folder.join(FILE_NAME);
    let made = symlink(library, &link);
    if fs::read_link(&link).is_ok_and(|target| target == library) {
        return Ok(link);
    }
    made.map_err(|error| refusal(&link, error))?;
    Err(refusal(&link, "it changed while it was being made"))
}

fn cache_folder() -> io::Result<PathBuf> {
    let absolute = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    absolute("XDG_CACHE_HOME")
        .or_else(|| Some(absolute("HOME")?.join(".cache")))
        .ok_or_else(|| io::Error::other("neither XDG_CACHE_HOME nor HOME is set"))
}

fn check_is_private(folder: &Path) -> io::Result<()> {
    let metadata = folder.metadata()?;
    let mode = Mode::from_raw_mode(metadata.mode());
    let trusted_owner = [0, rustix::process::geteuid().as_raw()].contains(&metadata.uid());
    let open_to_all = mode.contains(Mode::WOTH) && !mode.contains(Mode::SVTX);
    if trusted_owner && !open_to_all {
        Ok(())
    } else {
        Err(refusal(folder, "another user can change it"))
    }
}

fn refusal(path: &Path, reason: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("{}: {reason}", path.display()))
}
