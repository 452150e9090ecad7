//! Finds `librsocket_preload.so`, and puts it in or takes it out of an `LD_PRELOAD` list.

mod cache;

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use rsocket_intercept::program::preload_list;

pub use self::cache::FILE_NAME;
use self::cache::loader_can_name;

/// The library that `build.rs` embeds. Empty in a build that is to be installed beside its library.
static CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/carried.so"));

/// The shell command that puts the library where every user and service can load it.
pub const INSTALL_FOR_ALL: &str = "sudo install -m 644 \"$(rsocket library)\" /usr/lib";

/// The library that belongs to this command, under a path that `LD_PRELOAD` can hold.
pub struct Library(PathBuf);

impl Library {
    /// Looks beside the executable, inside it, and last in `../lib`, which may hold another release.
    pub fn find() -> Result<Self> {
        let no_path = |error| anyhow!("cannot find this command's own path: {error}");
        // The kernel has already resolved any symbolic links in this path.
        let executable = env::current_exe().map_err(no_path)?;
        let beside = executable.parent().unwrap_or(&executable);
        let lib = &beside.parent().unwrap_or(beside).join("lib");
        // The owner is checked, since anybody can put a file beside a command that is in `/tmp`.
        let owner = executable.metadata().map_err(no_path)?.uid();
        let is_trusted = |path: &Path| {
            let file = path.symlink_metadata();
            file.is_ok_and(|file| file.uid() == owner || cache::is_trusted(file.uid()))
        };
        if !CARRIED.is_empty() && !is_trusted(&beside.join(FILE_NAME)) {
            return cache::unpack(CARRIED).map(Self);
        }
        let candidates = [beside, lib].map(|folder| folder.join(FILE_NAME));
        let Some(path) = candidates.into_iter().find(|path| path.is_file()) else {
            bail!(
                "{FILE_NAME} is neither in {} nor in {}; \
                 `cargo build --release --workspace` builds it beside the command",
                beside.display(),
                lib.display()
            );
        };
        let name = path.display();
        if !is_trusted(&path) {
            bail!("{name} belongs neither to root, to you nor to this command's owner");
        }
        File::open(&path).map_err(|error| anyhow!("cannot read {name}: {error}"))?;
        match loader_can_name(&path) {
            true => Ok(Self(path)),
            false => cache::link_to(&path).map(Self),
        }
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The inherited `LD_PRELOAD`, with this library added.
    pub fn preload_list(&self) -> OsString {
        self.added_to(&env::var_os("LD_PRELOAD").unwrap_or_default())
    }

    /// `list` with this library last and no other copy of it: two would hook each other.
    fn added_to(&self, list: &OsStr) -> OsString {
        let mut list = without_library(list);
        if !list.is_empty() {
            list.push(":");
        }
        list.push(&self.0);
        list
    }
}

/// The inherited `LD_PRELOAD`, without any copy of the library.
pub fn preload_list_without_library() -> OsString {
    without_library(&env::var_os("LD_PRELOAD").unwrap_or_default())
}

fn without_library(list: &OsStr) -> OsString {
    let others = entries(list).filter(|entry| !is_a_copy(Path::new(entry)));
    Vec::from_iter(others).join(OsStr::new(":"))
}

fn entries(list: &OsStr) -> impl Iterator<Item = &OsStr> {
    preload_list::entries(list.as_bytes()).map(OsStr::from_bytes)
}

/// The entry for this library in another process's list.
pub fn named_in(list: &OsStr) -> Option<PathBuf> {
    let mut paths = entries(list).map(PathBuf::from);
    paths.find(|path| path.ends_with(FILE_NAME))
}

fn is_a_copy(entry: &Path) -> bool {
    entry.ends_with(FILE_NAME) || entry.canonicalize().is_ok_and(|to| to.ends_with(FILE_NAME))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: &str = "/opt/lib/librsocket_preload.so";

    fn added_to(list: &str) -> String {
        let list = Library(OURS.into()).added_to(list.as_ref());
        list.into_string().unwrap()
    }

    #[test]
    fn the_library_goes_after_the_existing_entries() {
        assert_eq!(added_to(""), OURS);
        let expected = format!("a.so:/b.so:c.so:{OURS}");
        assert_eq!(added_to(" a.so /b.so::c.so"), expected);
    }

    #[test]
    fn other_copies_are_replaced() {
        let list = format!("/old/{FILE_NAME}:a.so {FILE_NAME}:{OURS}");
        assert_eq!(without_library(list.as_ref()), "a.so");
        assert_eq!(added_to(&list), format!("a.so:{OURS}"));
    }

    #[test]
    fn a_longer_name_is_another_library() {
        let list = format!("/x/not_{FILE_NAME}");
        assert_eq!(without_library(list.as_ref()), list.as_str());
    }

    #[test]
    fn the_loader_cannot_name_paths_that_it_splits_or_expands() {
        assert!(loader_can_name(Path::new(OURS)));
        for path in ["/my files/a.so", "/a:b/a.so", "/$LIB/a.so"] {
            assert!(!loader_can_name(Path::new(path)), "{path}");
        }
    }
}
