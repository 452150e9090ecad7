//! The ways in which a socket reaches its next reader, and what that reader does.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{ECHILD, STDIN_FILENO};
use rsocket_tests::sys::family::reap_any;
use rsocket_tests::sys::process::{fork, system};
use rsocket_tests::sys::{Errno, Fd, RecvCall, Result, Stream};

use super::continuation::Continuation;
use crate::pattern::pattern;
use crate::peer::this_program;

pub const NEXT_READER: &str = "--next-reader";

/// In place of an fd: the socket will come through the Unix socket that is standard input.
const PASSED: &str = "passed";

pub type Read<'a> = &'a dyn Fn(&mut [u8]) -> Result<usize>;

#[track_caller]
pub fn take_pattern(read: Read, range: Range<usize>) {
    let mut buffer = vec![0; range.len()];
    let mut filled = 0;
    while filled < buffer.len() {
        let received = read(&mut buffer[filled..]);
        assert!(
            matches!(received, Ok(1..)),
            "{received:?} after {filled} bytes of {range:?}"
        );
        filled += received.unwrap_or(0);
    }
    assert!(
        buffer == pattern(range.start, range.len()),
        "wrong bytes in {range:?}"
    );
}

/// What the next reader must find, and do afterwards.
#[derive(Clone)]
pub struct Task {
    pub unread: Range<usize>,
    pub continuation: Continuation,
    pub peer: u32,
}

impl Task {
    fn perform_by(&self, socket: &Fd, read: Read) {
        take_pattern(read, self.unread.clone());
        self.continuation.as_reader(socket, read, self.peer);
    }

    fn perform(&self, socket: &Fd) {
        self.perform_by(socket, &|buffer| socket.recv_by(RecvCall::Read, buffer));
    }

    fn arguments(&self, socket: impl ToString) -> [String; 6] {
        let Range { start, end } = self.unread;
        [
            NEXT_READER.into(),
            socket.to_string(),
            start.to_string(),
            end.to_string(),
            format!("{:?}", self.continuation),
            self.peer.to_string(),
        ]
    }
}

pub fn run_next_reader(arguments: &[&str]) {
    let [socket, start, end, continuation, peer] = arguments else {
        panic!("a task has five arguments, not {arguments:?}");
    };
    let number = |text: &str| text.parse::<usize>().expect("a number");
    let socket = match *socket {
        PASSED => Fd::inherited(STDIN_FILENO)
            .recv_descriptor()
            .expect("SCM_RIGHTS"),
        _ => Fd::inherited(number(socket) as i32),
    };
    let task = Task {
        unread: number(start)..number(end),
        continuation: Continuation::named(continuation),
        peer: number(peer) as u32,
    };
    task.perform(&socket);
    assert_eq!(reap_any(), Err(Errno(ECHILD)), "a child that it never made");
}

/// Whether a new program has the library, if the scenario has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Kept,
    Dropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Fork,
    ForkAndExec,
    Exec,
    Spawn,
    SpawnWithDup2,
    System,
    Popen,
    UnixSocket,
    StandardInput,
    Fdopen,
    AioRead,
}

impl Route {
    /// Whether the old holder goes on, with a descriptor of its own to read from.
    pub const LEAVING_A_HOLDER: [Self; 7] = {
        use Route::*;
        [
            Fork,
            ForkAndExec,
            Spawn,
            SpawnWithDup2,
            System,
            Popen,
            UnixSocket,
        ]
    };

    pub const WITHIN_A_PROCESS: [Self; 3] = [Self::StandardInput, Self::Fdopen, Self::AioRead];

    /// Returns once the next reader has done its task, except by `Exec`.
    pub fn pass_to_next_reader(self, socket: &Fd, library: Library, task: &Task) {
        let program = |socket: &dyn ToString| {
            let mut program = this_program();
            program.args(task.arguments(socket.to_string()));
            if library == Library::Dropped {
                program.env_remove("LD_PRELOAD");
            }
            program
        };
        let inheriting = || {
            socket.keep_across_exec();
            program(&socket.number())
        };
        let exec = || -> ! { panic!("exec failed: {}", inheriting().exec()) };
        let copy = || socket.dup_by_fcntl(libc::F_DUPFD_CLOEXEC, 0).expect("dup");
        let ended = match self {
            Self::Fork => fork(|| task.perform(socket)).wait(),
            Self::ForkAndExec => fork(|| exec()).wait(),
            Self::Exec => exec(),
            Self::Spawn => inheriting().status().expect("posix_spawn"),
            Self::SpawnWithDup2 => {
                let ended = program(&STDIN_FILENO).stdin(copy()).status();
                ended.expect("posix_spawn")
            }
            Self::System => system(&shell_line(&inheriting())),
            Self::Popen => {
                let output = Stream::popen(&shell_line(&inheriting()));
                assert_eq!(output.fgets(), None);
                output.pclose()
            }
            Self::UnixSocket => {
                let (ours, theirs) = Fd::unix_pair();
                let mut reader = program(&PASSED).stdin(theirs).spawn().expect("posix_spawn");
                ours.send_descriptor(socket).expect("SCM_RIGHTS");
                reader.wait().expect("wait")
            }
            Self::StandardInput => {
                let input = socket.dup2(STDIN_FILENO).expect("dup2");
                return task.perform_by(&input, &|buffer| Stream::standard_input().fread(buffer));
            }
            Self::Fdopen => {
                let stream = copy().fdopen();
                let underneath = ManuallyDrop::new(Fd::inherited(stream.fileno()));
                return task.perform_by(&underneath, &|buffer| stream.fread(buffer));
            }
            Self::AioRead => return task.perform_by(socket, &|buffer| socket.aio_read(buffer)),
        };
        assert!(ended.success(), "the next reader ended with {ended}");
    }
}

fn shell_line(program: &Command) -> String {
    let unset = program
        .get_envs()
        .map(|(name, _)| format!("unset {};", name.display()));
    let words = std::iter::once(program.get_program()).chain(program.get_args());
    let words = words.map(|word| format!("'{}'", word.display()));
    unset.chain(words).collect::<Vec<_>>().join(" ")
}
