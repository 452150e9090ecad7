//! Splits the value of `LD_PRELOAD` as the dynamic loader does, and recognises our library's entry.

use super::check::PreloadLibrary;

/// The dynamic loader splits the list at these, and has no way to quote them.
pub const SEPARATORS: &[u8] = b" :";

pub fn entries(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    let entries = list.split(|byte| SEPARATORS.contains(byte));
    entries.filter(|entry| !entry.is_empty())
}

fn file_name(path: &[u8]) -> Option<&[u8]> {
    path.rsplit(|&byte| byte == b'/').next()
}

impl PreloadLibrary<'_> {
    /// Whether the loader got the library's path from `entry`. The loader keeps a path as it is
    /// written, but searches for a bare name and expands `$LIB` and the like.
    pub fn is_named_by(&self, entry: &[u8]) -> bool {
        let path = self.path.to_bytes();
        match entry.contains(&b'/') && !entry.contains(&b'$') {
            true => entry == path,
            false => file_name(entry) == file_name(path),
        }
    }
}
