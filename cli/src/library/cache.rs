//! Gives the library a lasting path in the user's cache, for `LD_PRELOAD`: a copy of the library
//! that the command embeds, or a link to one whose own path the loader would split.
//!
//! Whoever can replace either can run code in every program started under it. So neither goes in a
//! shared temporary folder, where a cleaner could leave the name free for another user to take.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use rsocket_intercept::program::preload_list::SEPARATORS;
use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use rustix::process::{getegid, geteuid};

pub const FILE_NAME: &str = "librsocket_preload.so";

/// Root's programs may start others as any user, and those cannot read root's home.
const ROOTS_CACHE: &str = "/var/cache";

/// Whether the loader takes `path` literally. It splits at separators, and expands `$LIB`.
pub fn loader_can_name(path: &Path) -> bool {
    let special = |byte| SEPARATORS.contains(byte) || *byte == b'$';
    !path.as_os_str().as_bytes().iter().any(special)
}

/// Makes the link, or finds the one that an earlier run made.
pub fn link_to(library: &Path) -> Result<PathBuf> {
    in_first_cache(caches(), &folder_name("link", library), |link| {
        let made = symlink(library, link);
        if !fs::read_link(link).is_ok_and(|target| target == library) {
            made?;
            bail!("it changed while it was being made");
        }
        Ok(())
    })
    .map_err(|error| {
        anyhow!(
            "LD_PRELOAD cannot name {}, because the path has a space, a colon or a dollar sign, \
             and no link to it could be made ({error}); move the command and the library",
            library.display()
        )
    })
}

/// Makes the copy, or finds the one that an earlier run made. Each release has its own, since a
/// running program's children go on loading the one that it was started with.
pub fn unpack(library: &[u8]) -> Result<PathBuf> {
    let fix = "set XDG_CACHE_HOME to a folder of your own";
    unpack_in(caches(), library)
        .map_err(|error| anyhow!("there is no safe place for the library ({error}); {fix}"))
}

fn unpack_in(caches: Vec<PathBuf>, library: &[u8]) -> Result<PathBuf> {
    let name = folder_name("library", library);
    in_first_cache(caches, &name, |path| write_copy(library, path))
}

fn write_copy(library: &[u8], path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let is_noexec = statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    ensure!(!is_noexec, "its file system is mounted noexec");
    let is_ours = |file: fs::Metadata| file.mode() == libc::S_IFREG | 0o644;
    if path.symlink_metadata().is_ok_and(is_ours) && fs::read(path)? == library {
        return Ok(());
    }
    // A program may be loading the file at this moment, so it appears whole or not at all.
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(library)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
    draft.persist(path)?;
    Ok(())
}

fn folder_name(kind: &str, content: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("rsocket/{kind}-{:016x}", hasher.finish())
}

/// A cache that the user has named is the only one tried, unless it is another user's under `sudo`.
fn caches() -> Vec<PathBuf> {
    let absolute = |name| Some(PathBuf::from(env::var_os(name)?)).filter(|it| it.is_absolute());
    let is_foreign = |path: &PathBuf| path.metadata().is_ok_and(|it| !is_trusted(it.uid()));
    if let Some(named) = absolute("XDG_CACHE_HOME").filter(|path| !is_foreign(path)) {
        return vec![named];
    }
    let roots = geteuid().is_root().then(|| ROOTS_CACHE.into());
    let at_home = absolute("HOME").map(|home| home.join(".cache"));
    let caches = [roots, at_home, absolute("XDG_RUNTIME_DIR")];
    caches.into_iter().flatten().collect()
}

/// Calls `make` with the library's path in folder `name` of each cache, until it works in one.
fn in_first_cache(
    caches: Vec<PathBuf>,
    name: &str,
    make: impl Fn(&Path) -> Result<()>,
) -> Result<PathBuf> {
    ensure!(!caches.is_empty(), "neither XDG_CACHE_HOME nor HOME is set");
    let mut refusals = Vec::new();
    for cache in caches {
        let made = make_private_folder(&cache.join(name)).and_then(|folder| {
            let path = folder.join(FILE_NAME);
            make(&path).map(|()| path)
        });
        match made {
            Ok(path) => return Ok(path),
            Err(error) => refusals.push(format!("{}: {error}", cache.display())),
        }
    }
    bail!(refusals.join("; "))
}

fn make_private_folder(folder: &Path) -> Result<PathBuf> {
    let missing: Vec<_> = folder.ancestors().take_while(|it| !it.exists()).collect();
    // Root must leave nothing in another user's home.
    let existing = folder.ancestors().nth(missing.len()).unwrap_or(folder);
    (existing.canonicalize()?.ancestors()).try_for_each(|path| check_is_private(path, true))?;
    for path in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(path) {
            // Whatever the umask, the programs that are started must get through.
            Ok(()) => fs::set_permissions(path, Permissions::from_mode(0o755))?,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error.into()),
        }
    }
    let folder = folder.canonicalize()?;
    let flaw = "it has a space, a colon or a dollar sign";
    ensure!(loader_can_name(&folder), flaw);
    for (height, path) in folder.ancestors().enumerate() {
        check_is_private(path, height > 0)?;
    }
    Ok(folder)
}

pub fn is_trusted(owner: u32) -> bool {
    [0, geteuid().as_raw()].contains(&owner)
}

fn check_is_private(folder: &Path, is_ancestor: bool) -> Result<()> {
    let metadata = folder.metadata()?;
    let mode = Mode::from_raw_mode(metadata.mode());
    // Where each user has a group of their own, the usual umask lets that group write.
    let is_own_group = metadata.gid() == getegid().as_raw() && metadata.gid() == geteuid().as_raw();
    let is_open = mode.contains(Mode::WOTH) || mode.contains(Mode::WGRP) && !is_own_group;
    // In a user namespace, root may have another uid.
    let is_roots = is_ancestor && metadata.uid() == fs::metadata("/")?.uid();
    let is_protected = !is_open || is_ancestor && mode.contains(Mode::SVTX);
    let is_private = (is_roots || is_trusted(metadata.uid())) && is_protected;
    ensure!(is_private, "another user can change {}", folder.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unpack_in(caches: &[&Path], library: &[u8]) -> Result<PathBuf> {
        super::unpack_in(caches.iter().map(PathBuf::from).collect(), library)
    }

    fn mode_of(path: &Path) -> u32 {
        path.metadata().unwrap().mode() & 0o7777
    }

    #[test]
    fn each_release_has_its_own_copy_that_all_can_read_and_a_damaged_one_is_replaced() {
        let cache = tempfile::tempdir().unwrap();
        let [old, new] = [b"old", b"new"].map(|bytes| unpack_in(&[cache.path()], bytes).unwrap());
        let contents = [&old, &new].map(|path| fs::read(path).unwrap());
        assert_eq!(contents, [b"old", b"new"]);
        let modes = Vec::from_iter(new.ancestors().take(3).map(mode_of));
        assert_eq!(modes, [0o644, 0o755, 0o755]);

        fs::write(&new, "ne").unwrap();
        fs::set_permissions(&old, Permissions::from_mode(0o666)).unwrap();
        assert_eq!(unpack_in(&[cache.path()], b"new").unwrap(), new);
        assert_eq!(unpack_in(&[cache.path()], b"old").unwrap(), old);
        assert_eq!(fs::read(&new).unwrap(), b"new");
        assert_eq!(mode_of(&old), 0o644);
    }

    #[test]
    fn a_cache_that_others_can_change_is_passed_over() {
        let [shared, own] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        fs::set_permissions(&shared, Permissions::from_mode(0o777)).unwrap();
        let path = unpack_in(&[shared.path(), own.path()], b"library").unwrap();
        assert!(path.starts_with(own.path().canonicalize().unwrap()));
        let refusal = unpack_in(&[shared.path()], b"library").unwrap_err();
        assert!(refusal.to_string().contains("another user can change"));
    }
}
