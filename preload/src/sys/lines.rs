//! Reads the kernel's text files a line at a time, so that a long one takes little memory.

use rsocket_sys::Descriptor;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::{Result, read};

/// A longer line is cut short.
const LONGEST_LINE: usize = 4096;

/// It makes only calls that the loader has made, so no inherited seccomp filter kills for them.
pub fn each_line(path: &str, mut visit: impl FnMut(&str)) -> Result<()> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    // A `&str` would be copied to the stack.
    let path = std::ffi::CString::new(path).unwrap_or_default();
    let file = Descriptor::transient(openat(CWD, &*path, flags, Mode::empty())?);
    let (mut chunk, mut line) = (vec![0; LONGEST_LINE], Vec::new());
    while let filled @ 1.. = read(&file, &mut chunk)? {
        for part in chunk[..filled].split_inclusive(|&byte| byte == b'\n') {
            let text = part.strip_suffix(b"\n").unwrap_or(part);
            line.extend(text.iter().take(LONGEST_LINE - line.len()));
            if text.len() < part.len() {
                visit(&String::from_utf8_lossy(&line));
                line.clear();
            }
        }
    }
    Ok(())
}

/// The number after each of `names`, in a file whose lines are a name and a value.
pub fn fields<const N: usize>(path: &str, names: [&str; N]) -> Result<[Option<usize>; N]> {
    let mut values = [None; N];
    each_line(path, |line| {
        let mut words = line.split_ascii_whitespace();
        let name = words.next();
        if let Some(index) = names.iter().position(|&wanted| Some(wanted) == name) {
            values[index] = words.next().and_then(|word| word.parse().ok());
        }
    })?;
    Ok(values)
}

/// What a file of one number holds.
pub fn number(path: &str) -> Option<usize> {
    let mut value = None;
    each_line(path, |line| value = line.parse().ok()).ok()?;
    value
}
