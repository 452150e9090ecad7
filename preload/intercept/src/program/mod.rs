//! Decides whether the dynamic loader of a program that is about to be executed can load the library.
//!
//! Nothing here allocates, takes a lock or changes `errno` after [`Library::new`], so it may run in
//! a `vfork` child or a signal handler.

mod elf;
mod file;
pub mod preload_list;
mod search;

use std::ffi::CStr;
use std::os::fd::BorrowedFd;

use rustix::fs::CWD;

pub use elf::GlibcVersion;
use elf::{Elf, Reader};
use file::{File, FileId};
pub use search::search_path;

/// The kernel follows this many scripts, and reads this much of each.
const MAX_SCRIPTS: usize = 5;
const SCRIPT_HEAD: usize = 256;
/// A longer path gives [`Verdict::Unknown`]. `PATH_MAX` would be too much for a signal stack.
const MAX_LOADER_PATH: usize = 512;
/// No build of the library runs on an older glibc.
const OLDEST_GLIBC: GlibcVersion = GlibcVersion(2, 34);

/// How a call names the file to execute.
#[derive(Clone, Copy)]
pub enum Program<'a> {
    Path(&'a CStr),
    /// As for `execveat`. An empty path stands for the descriptor's own file.
    At(BorrowedFd<'a>, &'a CStr),
    /// As for `execvp`, with the caller's `PATH` if it has one.
    Search(&'a CStr, Option<&'a [u8]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Loadable,
    /// It ignores `LD_PRELOAD`, and passes it on to its children.
    Static,
    /// Its loader would fail or complain.
    Unloadable(Mismatch),
    /// A file cannot be read or parsed.
    Unknown,
}

/// Each text follows the program's name in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("is a 32-bit program")]
    Class,
    #[error("is built for another kind of processor than the library")]
    Machine,
    #[error("uses another C library than glibc")]
    NotGlibc,
    #[error("uses a glibc older than {}.{}", .needed.0, .needed.1)]
    OldGlibc { needed: GlibcVersion },
}

/// The library that is to be preloaded.
pub struct Library<'a> {
    path: &'a CStr,
    /// The calling process's loader, which is taken to be new enough.
    own_loader: Option<FileId>,
}

impl<'a> Library<'a> {
    /// Call it at start-up: after `chroot` or an upgrade, the loader's path names another file.
    pub fn new(path: &'a CStr) -> Self {
        let own_loader = file::own_loader().and_then(|path| file::executable(CWD, path, false));
        Self { path, own_loader }
    }

    /// The library that this code is linked into, by the name that the loader has for it.
    pub fn loaded() -> Option<Self> {
        file::object_name(Self::loaded as *const ()).map(Self::new)
    }

    /// Judges `program` as executed in the directory `cwd`.
    ///
    /// `visit` gets each path that is tried, and whether a script named it. The last is the one judged.
    pub fn judge(
        &self,
        cwd: BorrowedFd<'_>,
        program: Program<'_>,
        mut visit: impl FnMut(&CStr, bool),
    ) -> Verdict {
        let is_search = matches!(program, Program::Search(..));
        let lookup = Lookup { cwd, is_search };
        let mut judge = |dir, path: &CStr| self.follow_scripts(lookup, dir, path, &mut visit);
        let verdict = match program {
            Program::Path(path) => judge(cwd, path),
            Program::At(dir, path) => judge(dir, path),
            Program::Search(name, list) => search_path(name, list, |path| judge(cwd, path)),
        };
        verdict.unwrap_or(Verdict::Unknown)
    }

    /// `None` if `exec` would find a file missing or not executable, so that a search goes on.
    fn follow_scripts(
        &self,
        lookup: Lookup<'_>,
        dir: BorrowedFd<'_>,
        path: &CStr,
        visit: &mut dyn FnMut(&CStr, bool),
    ) -> Option<Verdict> {
        let (mut path, mut name) = (path, [0; SCRIPT_HEAD]);
        for depth in 0..=MAX_SCRIPTS {
            let dir = if depth == 0 { dir } else { lookup.cwd };
            let id = file::executable(dir, path, lookup.is_search)?;
            visit(path, depth > 0);
            let Some(file) = File::open(dir, path, id) else {
                break;
            };
            let mut reader = Reader::new(&file);
            let Some(interpreter) = script_interpreter(reader.bytes_at(0, 2)) else {
                return match Elf::parse(&mut reader) {
                    Some(mut program) => self.judge_elf(lookup, &mut program),
                    None => Some(Verdict::Unknown),
                };
            };
            match join(&mut name, &[interpreter]) {
                Some(next) if !next.is_empty() => path = next,
                _ => break,
            }
        }
        Some(Verdict::Unknown)
    }

    fn judge_elf(&self, lookup: Lookup<'_>, program: &mut Elf<'_, '_>) -> Option<Verdict> {
        let foreign = program.mismatch().map(Verdict::Unloadable);
        let mut buffer = [0; MAX_LOADER_PATH];
        let Some(segment) = program.segment(libc::PT_INTERP) else {
            return Some(match program.is_shared_object() {
                true => foreign.unwrap_or_else(|| self.judge_loader(program)),
                false => Verdict::Static,
            });
        };
        let Some(path) = program.string_at(segment.offset, &mut buffer) else {
            return Some(Verdict::Unknown);
        };
        let Some(id) = file::executable(lookup.cwd, path, lookup.is_search) else {
            // An emulator may find the loader elsewhere.
            return foreign.filter(|_| !lookup.is_search);
        };
        if foreign.is_some() || Some(id) == self.own_loader {
            return foreign.or(Some(Verdict::Loadable));
        }
        let verdict = with_elf(lookup.cwd, path, |loader| Some(self.judge_loader(loader)));
        verdict.or(Some(Verdict::Unknown))
    }

    #[inline(never)]
    fn judge_loader(&self, loader: &mut Elf<'_, '_>) -> Verdict {
        if Some(loader.file().id) == self.own_loader {
            return Verdict::Loadable;
        }
        let Some(defined) = loader.newest_glibc_defined() else {
            return Verdict::Unloadable(Mismatch::NotGlibc);
        };
        let needed = with_elf(CWD, self.path, |library| library.newest_glibc_needed());
        let needed = needed.unwrap_or(OLDEST_GLIBC);
        // A loader defines only the versions that added to its own symbols, and libc all of them.
        if defined >= needed || version_of_libc_beside(loader.file()) >= Some(needed) {
            return Verdict::Loadable;
        }
        Verdict::Unloadable(Mismatch::OldGlibc { needed })
    }
}

#[derive(Clone, Copy)]
struct Lookup<'a> {
    /// The kernel resolves interpreters from here.
    cwd: BorrowedFd<'a>,
    /// Permissions matter only in a search: any other `exec` fails whatever the verdict.
    is_search: bool,
}

#[inline(never)]
fn with_elf<T>(
    dir: BorrowedFd<'_>,
    path: &CStr,
    read: impl FnOnce(&mut Elf<'_, '_>) -> Option<T>,
) -> Option<T> {
    let file = File::open(dir, path, file::regular(dir, path)?.0)?;
    read(&mut Elf::parse(&mut Reader::new(&file))?)
}

#[inline(never)]
fn version_of_libc_beside(loader: &File<'_>) -> Option<GlibcVersion> {
    let (mut real, mut path) = ([0; MAX_LOADER_PATH], [0; MAX_LOADER_PATH]);
    let real = loader.real_path(&mut real)?;
    let directory = &real[..real.iter().rposition(|&byte| byte == b'/')?];
    let path = join(&mut path, &[directory, b"/libc.so.6"])?;
    with_elf(CWD, path, |libc| libc.newest_glibc_defined())
}

fn script_interpreter(head: &[u8]) -> Option<&[u8]> {
    let line = head.get(..SCRIPT_HEAD).unwrap_or(head);
    let line = line.strip_prefix(b"#!")?;
    let blanks = line.iter().take_while(|byte| b" \t".contains(byte)).count();
    let mut words = line[blanks..].split(|byte| b" \t\n\0".contains(byte));
    words.next()
}

/// Concatenates `parts`, if they fit.
fn join<'a>(buffer: &'a mut [u8], parts: &[&[u8]]) -> Option<&'a CStr> {
    let mut len = 0;
    for part in parts.iter().chain([&&b"\0"[..]]) {
        buffer.get_mut(len..len + part.len())?.copy_from_slice(part);
        len += part.len();
    }
    CStr::from_bytes_until_nul(buffer).ok()
}
