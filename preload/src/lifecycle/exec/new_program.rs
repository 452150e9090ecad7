//! Keeps a proxy socket that [misnames its peer](addresses) from a new program that
//! would believe the kernel, and so might trust a remote peer as local.

use std::ffi::{CStr, OsStr};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use rsocket_core::config::settings::{Mode, Settings};
use rsocket_intercept::program::{PreloadLibrary, Program, Verdict, preload_list};
use rustix::fs;
use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::{getegid, geteuid, getgid, getuid};

use super::environment::LIBRARY;
use super::{Environment, FileActions};
use crate::lifecycle::all_sockets::Start;
use crate::runtime::log::{Level, log};
use crate::runtime::stack;
use crate::share::relay::addresses;
use crate::sys;

/// A program that is about to start.
#[derive(Clone, Copy)]
pub struct NewProgram<'a> {
    pub program: Option<Program<'a>>,
    pub environment: Environment,
    pub actions: FileActions<'a>,
}

impl NewProgram<'_> {
    pub fn shell(environment: Environment) -> Self {
        Self {
            program: Some(Program::Path(c"/bin/sh")),
            environment,
            actions: FileActions::default(),
        }
    }

    /// Runs the call that starts it, once its sockets have been handed over.
    pub fn start<T>(&self, heir: Start, call: impl FnOnce() -> T) -> T {
        stack::run(|| self.withhold_misnamed(heir));
        call()
    }

    fn withhold_misnamed(&self, heir: Start) {
        let stays_open = |fd| fcntl_getfd(sys::borrow(fd)) == Ok(FdFlags::empty());
        let mut misnamed = addresses::all_with_false_peer();
        misnamed.retain(|&fd| stays_open(fd) || self.actions.copied().contains(&fd));
        if misnamed.is_empty() || self.is_safe() == Some(true) {
            return;
        }
        match heir {
            Start::Exec => {
                let cause = "it would take a remote peer for a local one";
                log(
                    Level::Error,
                    format_args!(
                        "descriptors {misnamed:?}: withheld from a new program, because {cause}"
                    ),
                );
                crate::share::withhold::withhold(misnamed);
            }
            // Until the child has started, its fds are the caller's.
            Start::Child => misnamed
                .into_iter()
                .for_each(addresses::reset_if_false_peer),
        }
    }

    /// Whether it is sure to run the hooks, or not to start at all.
    fn is_safe(&self) -> Option<bool> {
        let (library, program) = (LIBRARY.get()?, self.program?);
        let cwd = self.actions.open_cwd().ok()?;
        let cwd = cwd.as_ref().map_or(CWD, AsFd::as_fd);
        let (mut exists, mut is_privileged) =
            (false, (getuid(), getgid()) != (geteuid(), getegid()));
        let verdict = library.check_program(cwd, program, |path: &CStr, is_interpreter| {
            let folder = match program {
                Program::At(folder, _) if !is_interpreter => folder,
                _ => cwd,
            };
            let set_id = libc::S_ISUID | libc::S_ISGID;
            exists = true;
            is_privileged |= fs::statat(folder, path, AtFlags::EMPTY_PATH)
                .map_or(true, |file| file.st_mode & set_id != 0)
                || fs::getxattr(path, c"security.capability", &mut [0u8; 0][..]).is_ok();
        });
        // The loader of a privileged program ignores `LD_PRELOAD`.
        Some(!exists || verdict == Verdict::Loadable && !is_privileged && self.switches_on(library))
    }

    fn switches_on(&self, library: &PreloadLibrary<'_>) -> bool {
        let value = |name: &str| {
            let variables = self.environment.variables().map(CStr::to_bytes);
            variables
                .filter_map(|text| text.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
                .last()
        };
        // A `chroot` or another user may have put its file out of reach.
        let is_loaded = |entry: &[u8]| {
            library.is_named_by(entry)
                && (!entry.contains(&b'/') || fs::access(entry, Access::READ_OK).is_ok())
        };
        let settings = Settings::from_lookup(|name| Some(OsStr::from_bytes(value(name)?).into()));
        value("LD_PRELOAD").is_some_and(|list| preload_list::entries(list).any(is_loaded))
            && settings.is_ok_and(|settings| {
                settings.mode != Mode::Off && settings.programs.is_everything()
            })
    }
}
