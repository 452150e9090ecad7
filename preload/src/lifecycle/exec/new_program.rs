//! Prepares the sockets and epoll sets that a new program will inherit. That program knows nothing of their
//! rings, so they go back to the kernel.

use std::ffi::{CStr, OsStr};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::ffi::OsStrExt;

use rsocket_core::config::settings::{Mode, Settings};
use rsocket_intercept::program::{PreloadLibrary, Program, Verdict, preload_list};
use rustix::fs;
use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::{getegid, geteuid, getgid, getuid};

use super::actions::FileActions;
use super::environment::{Environment, LIBRARY};
use crate::epoll::sets;
use crate::fd::tags;
use crate::lifecycle::all_sockets;
use crate::lifecycle::all_sockets::Launch;
use crate::registry::{nic_service, table};
use crate::runtime::log::{Level, log};
use crate::runtime::real::Strings;
use crate::runtime::{config, process, stack};
use crate::share::relay::addresses::{all_with_false_peer, reset_if_false_peer};
use crate::stats::reason::Reason;
use crate::sys;

/// A program that is about to start.
#[derive(Clone, Copy)]
pub struct NewProgram<'a> {
    pub program: Option<Program<'a>>,
    pub environment: Environment<'a>,
    pub actions: FileActions<'a>,
}

impl<'a> NewProgram<'a> {
    /// Runs a call that replaces the caller with this program. `exec` is given the environment to use.
    pub fn exec<T>(self, exec: impl Fn(Strings) -> T) -> T {
        self.launch(Launch::Exec, exec)
    }

    /// Runs a call that starts this program as a child. `spawn` is given the environment to use.
    pub fn spawn<T>(self, actions: FileActions<'a>, spawn: impl Fn(Strings) -> T) -> T {
        Self { actions, ..self }.launch(Launch::Child, spawn)
    }

    fn launch<T>(self, launch: Launch, call: impl Fn(Strings) -> T) -> T {
        let start = |environment| {
            self.prepare(launch);
            call(environment)
        };
        self.environment.adapt_to(self.program, self.actions, start)
    }

    /// Prepares the fds that the program will inherit.
    pub fn prepare(&self, launch: Launch) {
        if launch == Launch::Child {
            let copied = self.actions.copied();
            stack::run(|| prepare_fds(&copied, launch));
        } else if config::is_on() {
            stack::run(prepare_to_exec);
            rsocket_sys::fault_point!("exec.prepared");
        }
        stack::run(|| self.withhold_misnamed(launch));
    }

    /// The kernel gives a local address for a proxy socket's peer. A program with no hooks would believe
    /// that, and might trust a remote peer as local, so it does not get such a socket.
    fn withhold_misnamed(&self, launch: Launch) {
        let stays_open = |fd| fcntl_getfd(sys::borrow(fd)) == Ok(FdFlags::empty());
        let mut misnamed = all_with_false_peer();
        misnamed.retain(|&fd| stays_open(fd) || self.actions.copied().contains(&fd));
        if misnamed.is_empty() || self.is_safe() == Some(true) {
            return;
        }
        if launch == Launch::Child {
            // Until the child has started, its fds are the caller's.
            return misnamed.into_iter().for_each(reset_if_false_peer);
        }
        let cause =
            "withheld from a new program, because it would take a remote peer for a local one";
        let message = format_args!("descriptors {misnamed:?}: {cause}");
        log(Level::Error, message);
        crate::share::withhold::withhold(misnamed);
    }

    /// Whether the program is sure to run the hooks, or not to start at all.
    fn is_safe(&self) -> Option<bool> {
        let (library, program) = (LIBRARY.get()?, self.program?);
        let cwd = self.actions.open_cwd().ok()?;
        let cwd = cwd.as_ref().map_or(CWD, AsFd::as_fd);
        let mut exists = false;
        let mut is_privileged = (getuid(), getgid()) != (geteuid(), getegid());
        let verdict = library.check_program(cwd, program, |path: &CStr, is_interpreter| {
            let directory = match program {
                Program::At(directory, _) if !is_interpreter => directory,
                _ => cwd,
            };
            let set_id = libc::S_ISUID | libc::S_ISGID;
            exists = true;
            is_privileged |= fs::statat(directory, path, AtFlags::EMPTY_PATH)
                .map_or(true, |file| file.st_mode & set_id != 0)
                || fs::getxattr(path, c"security.capability", &mut [0u8; 0][..]).is_ok();
        });
        // The loader of a privileged program ignores `LD_PRELOAD`.
        Some(!exists || verdict == Verdict::Loadable && !is_privileged && self.switches_on(library))
    }

    /// Whether the program's environment loads the library and switches it on.
    fn switches_on(&self, library: &PreloadLibrary<'_>) -> bool {
        let value = |name: &str| {
            let variables = self.environment.variables().map(CStr::to_bytes);
            let values = variables.filter_map(|text| text.strip_prefix(name.as_bytes()));
            values.filter_map(|rest| rest.strip_prefix(b"=")).last()
        };
        // A `chroot` or a change of user may have put the library's file out of reach.
        let is_loaded = |entry: &[u8]| {
            library.is_named_by(entry)
                && (!entry.contains(&b'/') || fs::access(entry, Access::READ_OK).is_ok())
        };
        let settings = Settings::from_lookup(|name| Some(OsStr::from_bytes(value(name)?).into()));
        let is_on = |given: Settings| given.mode != Mode::Off && given.programs.is_everything();
        value("LD_PRELOAD").is_some_and(|list| preload_list::entries(list).any(is_loaded))
            && settings.is_ok_and(is_on)
    }
}

/// Whether a new program gets `fd`. `copied` are the fds that it gets even if they are close-on-exec.
fn is_inherited(fd: RawFd, copied: &[RawFd]) -> bool {
    copied.contains(&fd)
        || fcntl_getfd(sys::borrow(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Removes the library's own entries from the epoll sets that a new program will inherit.
pub fn prepare_sets(copied: &[RawFd], replaces_this_process: bool) {
    for fd in tags::fds_with(tags::EPOLL_SET).filter(|&fd| is_inherited(fd, copied)) {
        table::set_in_table(fd)
            .inspect(|set| sets::prepare_for_exec(&set.kernel, fd, replaces_this_process));
    }
}

fn prepare_fds(copied: &[RawFd], launch: Launch) {
    prepare_sets(
        copied,
        matches!(launch, Launch::Exec) && process::check_is_owner(),
    );
    let sockets = tags::fds_with(tags::SOCKET)
        .filter_map(|fd| Some((fd, table::socket_in_table(fd)?)))
        // Even a socket that is not inherited takes its proxy socket, which a relay would otherwise hold for nothing.
        .inspect(|(_, socket)| socket.take_proxy())
        .filter(|&(fd, _)| is_inherited(fd, copied));
    all_sockets::prepare_for_exec(sockets.collect(), launch);
}

fn prepare_to_exec() {
    prepare_fds(&[], Launch::Exec);
    if tags::has_had_private() && process::check_is_owner() {
        // The other sockets are about to close. A peer on a NIC takes FIN with no close message for
        // a reset, and the kernel would close a doorbell with whatever fds the peer has sent there.
        let reason = Reason::Interrupted("tried to start another program");
        nic_service::leave_nics(reason.clone());
        all_sockets::close_doorbells(&reason);
        nic_service::each_native(|native| native.prepare_for_exec());
    }
}
