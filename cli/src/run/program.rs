//! Tells from a program's file whether the library can get between it and the kernel.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_SONAME, PT_INTERP};
use elf::endian::AnyEndian;
use rustix::fs::{Access, Mode, StatVfsMountFlags};
use rustix::process::{getgid, getuid};

use crate::output::escape;

/// The kernel follows no more scripts than this.
const INTERPRETERS: usize = 4;
/// Parsing a file can take as much memory as it claims to hold.
const LARGEST: u64 = 512 << 20;

/// The file that `execvp` would run.
pub fn find(program: &OsStr) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    if program.as_bytes().contains(&b'/') {
        return Some(program.into()).filter(is_program);
    }
    let folders = env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    env::split_paths(&folders)
        .map(|folder| folder.join(program))
        .find(is_program)
}

/// What follows the program's name in a sentence.
pub fn why_not_preloaded(program: &Path) -> Option<String> {
    let mut path = program.to_owned();
    for _ in 0..INTERPRETERS {
        let Some(next) = interpreter_of(&path) else {
            break;
        };
        path = next;
    }
    let why = privilege(&path).or_else(|| linking(&path))?;
    Some(match path == program {
        true => why.to_owned(),
        false => format!(
            "is a script for {}, which {why}",
            escape(path.as_os_str().as_bytes())
        ),
    })
}

fn open(path: &Path) -> Option<File> {
    let file = path.metadata().ok()?;
    (file.is_file() && file.len() < LARGEST).then(|| File::open(path).ok())?
}

fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = [0u8; 256];
    let len = open(script)?.read_at(&mut start, 0).ok()?;
    let line = start[..len].strip_prefix(b"#!")?.trim_ascii_start();
    Some(OsStr::from_bytes(line.split(u8::is_ascii_whitespace).next()?).into())
}

/// The loader ignores `LD_PRELOAD` for a program that gains any.
fn privilege(path: &Path) -> Option<&'static str> {
    let file = path.metadata().ok()?;
    let mode = Mode::from_raw_mode(file.mode());
    let has_capabilities =
        || rustix::fs::getxattr(path, "security.capability", &mut [0u8; 64]).is_ok();
    if rustix::fs::statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::NOSUID))
    {
        None
    } else if mode.contains(Mode::SUID) && file.uid() != getuid().as_raw() {
        Some("is set-user-ID")
    } else if mode.contains(Mode::SGID | Mode::XGRP) && file.gid() != getgid().as_raw() {
        Some("is set-group-ID")
    } else {
        (!getuid().is_root() && has_capabilities()).then_some("has file capabilities")
    }
}

/// As [`why_not_preloaded`], for what the file holds.
pub fn linking(path: &Path) -> Option<&'static str> {
    let parse = |path: &Path| ElfStream::<AnyEndian, _>::open_stream(open(path)?).ok();
    let (mut program, us) = (parse(path)?, parse("/proc/self/exe".as_ref())?.ehdr);
    let mut has_section = |name| matches!(program.section_header_by_name(name), Ok(Some(_)));
    if has_section(".go.buildinfo") || has_section(".note.go.buildid") {
        return Some("is a Go program, which makes its system calls without libc");
    }
    if (program.ehdr.class, program.ehdr.e_machine) != (us.class, us.e_machine) {
        return Some("is built for another kind of processor than the library");
    }
    if program
        .segments()
        .iter()
        .any(|part| part.p_type == PT_INTERP)
    {
        return None;
    }
    // The loader itself has no interpreter either.
    let tags = program.dynamic().ok()?;
    let is_loader = tags.is_some_and(|tags| tags.iter().any(|tag| tag.d_tag == DT_SONAME));
    (!is_loader).then_some("is statically linked")
}
