//! Tells from an executable file whether the preloaded library can intercept its system calls.

use std::env;
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;
use rsocket_intercept::program::{Mismatch, PreloadLibrary, Program, Verdict};
use rustix::fs::{CWD, Mode, StatVfsMountFlags};
use rustix::process::{getgid, getuid};

use crate::output::escape;

/// Larger files are not parsed, since parsing can take as much memory as a file claims to hold.
const LARGEST: u64 = 512 << 20;

/// What keeps a program's own connections on TCP.
pub struct Obstacle {
    /// The words that follow the program's name in a sentence, such as "is statically linked".
    pub why: String,
    /// Set if the program must start without the library.
    pub mismatch: Option<Mismatch>,
}

fn c_string(text: impl AsRef<OsStr>) -> CString {
    CString::new(text.as_ref().as_bytes()).unwrap_or_default()
}

/// Whether `execvp` finds an executable file, whatever becomes of its interpreter.
pub fn exists(program: &OsStr) -> bool {
    let list = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    which::which_in(program, Some(list), ".").is_ok()
}

pub fn obstacle(program: &OsStr, library: &Path) -> Option<Obstacle> {
    let (name, list, mut last) = (c_string(program), env::var_os("PATH"), None);
    let program = Program::Search(&name, list.as_deref().map(OsStr::as_bytes));
    let note_file = |path: &CStr, is_interpreter| last = Some((path.to_owned(), is_interpreter));
    let verdict = PreloadLibrary::new(&c_string(library)).check_program(CWD, program, note_file);
    let (path, is_interpreter) = last?;
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let (mut why, mismatch) = match verdict {
        Verdict::Unloadable(mismatch) => (mismatch.to_string(), Some(mismatch)),
        _ if let Some(privilege) = privilege(path) => (privilege.into(), None),
        _ => (describe(path, verdict)?, None),
    };
    if is_interpreter {
        let interpreter = escape(path.as_os_str().as_bytes());
        why = format!("is a script for {interpreter}, which {why}");
    }
    Some(Obstacle { why, mismatch })
}

/// Names any privilege that the program gains, since the loader then ignores `LD_PRELOAD`.
fn privilege(path: &Path) -> Option<&'static str> {
    let file = path.metadata().ok()?;
    let mode = Mode::from_raw_mode(file.mode());
    let has_capabilities =
        || rustix::fs::getxattr(path, "security.capability", &mut [0u8; 64]).is_ok();
    let mount = rustix::fs::statvfs(path);
    if mount.is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOSUID)) {
        None
    } else if mode.contains(Mode::SUID) && file.uid() != getuid().as_raw() {
        Some("is set-user-ID")
    } else if mode.contains(Mode::SGID | Mode::XGRP) && file.gid() != getgid().as_raw() {
        Some("is set-group-ID")
    } else {
        (!getuid().is_root() && has_capabilities()).then_some("has file capabilities")
    }
}

/// As [`Obstacle::why`], judging only by how the file at `path` was linked.
pub fn linking_obstacle(path: &Path, library: &Path) -> Option<String> {
    let (name, library) = (c_string(path), c_string(library));
    let verdict = PreloadLibrary::new(&library).check_program(CWD, Program::Path(&name), |_, _| {});
    describe(path, verdict)
}

fn describe(path: &Path, verdict: Verdict) -> Option<String> {
    match verdict {
        Verdict::Unknown => None,
        Verdict::Unloadable(mismatch) => Some(mismatch.to_string()),
        _ if is_go(path) => {
            Some("is a Go program, which makes its system calls without libc".into())
        }
        Verdict::Static => Some("is statically linked".into()),
        Verdict::Loadable => None,
    }
}

fn is_go(path: &Path) -> bool {
    let is_small = |file: &File| file.metadata().is_ok_and(|file| file.len() < LARGEST);
    let file = File::open(path).ok().filter(is_small);
    let program = file.and_then(|file| ElfStream::<AnyEndian, _>::open_stream(file).ok());
    program.is_some_and(|mut program| {
        let mut has_section = |name| matches!(program.section_header_by_name(name), Ok(Some(_)));
        has_section(".go.buildinfo") || has_section(".note.go.buildid")
    })
}
