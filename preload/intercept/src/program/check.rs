//! Follows what the kernel does at `exec`, from a path through any `#!` lines to an ELF file and its dynamic
//! loader, and decides whether that loader can load the preloaded library. Nothing here allocates.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;

use rustix::fs::CWD;

use super::elf::{Elf, GlibcVersion, Mismatch, Reader};
use super::file::{self, File, FileId, join, search_path};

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

/// What a program will do with the library in its `LD_PRELOAD`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Loadable,
    /// The program ignores `LD_PRELOAD`, and passes it on to its children.
    Static,
    /// The program's loader would fail or print a warning.
    Unloadable(Mismatch),
    /// A file cannot be read or parsed.
    Unknown,
}

/// The library that is to be preloaded.
pub struct PreloadLibrary<'a> {
    pub(super) path: &'a CStr,
    /// The calling process's loader, which is taken to be new enough.
    own_loader: Option<FileId>,
}

impl<'a> PreloadLibrary<'a> {
    /// Call this at start-up: after `chroot` or a glibc upgrade, the loader's path names another file.
    pub fn new(path: &'a CStr) -> Self {
        let own_loader = file::own_loader().and_then(|path| file::executable(CWD, path, false));
        Self { path, own_loader }
    }

    /// The library that this code is linked into, by the name that the loader has for it.
    pub fn loaded() -> Option<Self> {
        file::object_name(Self::loaded as *const ()).map(Self::new)
    }

    /// Checks `program`, as executed in the directory `cwd`.
    ///
    /// `visit` gets each path that is tried, and whether a script's `#!` line named it. The verdict
    /// is about the last.
    pub fn check_program(
        &self,
        cwd: BorrowedFd<'_>,
        program: Program<'_>,
        mut visit: impl FnMut(&CStr, bool),
    ) -> Verdict {
        let is_search = matches!(program, Program::Search(..));
        let lookup = Lookup { cwd, is_search };
        let mut check = |dir, path: &CStr| self.follow_scripts(lookup, dir, path, &mut visit);
        let verdict = match program {
            Program::Path(path) => check(cwd, path),
            Program::At(dir, path) => check(dir, path),
            Program::Search(name, list) => search_path(name, list, |path| check(cwd, path)),
        };
        verdict.unwrap_or(Verdict::Unknown)
    }

    /// Follows `#!` lines to an ELF file, and checks that. `None` if `exec` would find a file missing
    /// or not executable, so that a search of `PATH` goes on.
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
                    Some(mut program) => self.check_elf(lookup, &mut program),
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

    fn check_elf(&self, lookup: Lookup<'_>, program: &mut Elf<'_, '_>) -> Option<Verdict> {
        let foreign = program.mismatch().map(Verdict::Unloadable);
        let mut buffer = [0; MAX_LOADER_PATH];
        let Some(segment) = program.segment(libc::PT_INTERP) else {
            return Some(match program.is_shared_object() {
                true => foreign.unwrap_or_else(|| self.check_loader(program)),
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
        let verdict = with_elf(lookup.cwd, path, |loader| Some(self.check_loader(loader)));
        verdict.or(Some(Verdict::Unknown))
    }

    #[inline(never)]
    fn check_loader(&self, loader: &mut Elf<'_, '_>) -> Verdict {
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
