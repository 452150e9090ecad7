//! Repeats the search of `PATH` that glibc's `execvp` and `posix_spawnp` make, without allocating.

use std::ffi::CStr;

use super::file::join;

const DEFAULT_PATH: &[u8] = b"/bin:/usr/bin";

/// Enough for nearly every path. The caller may be on a small signal stack.
const SHORT_PATH: usize = 256;

/// Tries each path that `name` may stand for, until one gives a result. `list` is the value of `PATH`.
pub fn search_path<T>(
    name: &CStr,
    list: Option<&[u8]>,
    mut attempt: impl FnMut(&CStr) -> Option<T>,
) -> Option<T> {
    if name.to_bytes().contains(&b'/') {
        return attempt(name);
    }
    let mut directories = list.unwrap_or(DEFAULT_PATH).split(|&byte| byte == b':');
    directories.find_map(|directory| {
        // An empty entry is the working directory.
        let slash: &[u8] = if directory.is_empty() { b"" } else { b"/" };
        let parts = [directory, slash, name.to_bytes()];
        match parts.iter().map(|part| part.len()).sum() {
            ..SHORT_PATH => with_joined::<SHORT_PATH, T>(&parts, &mut attempt),
            _ => with_joined::<{ libc::PATH_MAX as usize }, T>(&parts, &mut attempt),
        }
    })
}

#[inline(never)]
fn with_joined<const BYTES: usize, T>(
    parts: &[&[u8]],
    attempt: &mut dyn FnMut(&CStr) -> Option<T>,
) -> Option<T> {
    attempt(join(&mut [0; BYTES], parts)?)
}
