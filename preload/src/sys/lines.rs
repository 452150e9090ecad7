//! Reads the kernel's text files a line at a time, so that a long one takes little memory.

use std::ffi::{CStr, CString};

use rsocket_sys::Descriptor;
use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::{Result, read};

/// Uses `openat`, as the loader has, so no inherited seccomp filter kills for it.
pub fn open_to_read(path: impl rustix::path::Arg) -> Result<Descriptor> {
    openat(CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map(Descriptor::transient)
}

/// Cuts lines short at 4 KiB. Takes little stack, so a hook may call it on the program's.
pub fn each_line(path: &str, visit: impl FnMut(&str)) -> Result<()> {
    // rustix would copy a `&str` to the stack.
    let path = CString::new(path).unwrap_or_default();
    each_line_in(&path, &mut vec![0; 8192], visit)
}

/// As [`each_line`], but allocates nothing. A line is cut at half of `buffer`, or where it is not UTF-8.
pub fn each_line_in(path: &CStr, buffer: &mut [u8], mut visit: impl FnMut(&str)) -> Result<()> {
    let (chunk, line) = buffer.split_at_mut(buffer.len() / 2);
    let (file, mut len) = (open_to_read(path)?, 0);
    while let filled @ 1.. = read(&file, &mut *chunk)? {
        for &byte in &chunk[..filled] {
            if byte == b'\n' {
                let text = line[..std::mem::take(&mut len)].utf8_chunks().next();
                visit(text.map_or("", |text| text.valid()));
            } else if len < line.len() {
                line[len] = byte;
                len += 1;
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

/// Parses the rest of the last line that starts with `prefix`.
pub fn value_after<T>(path: &str, prefix: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let mut value = None;
    let read = each_line(path, |line| {
        if let Some(rest) = line.strip_prefix(prefix) {
            value = parse(rest);
        }
    });
    read.ok().and(value)
}

/// What a file of one number holds.
pub fn number(path: &str) -> Option<usize> {
    value_after(path, "", |line| line.parse().ok())
}
