//! Reads from `/proc` one process's sockets, whether it has loaded the library, and the statistics
//! that it publishes in a shared memory file. The process may be anybody's, so nothing is trusted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use procfs::process::{FDTarget, Process as ProcDir};
use rsocket_core::config::stats::{
    self, Board, BoardError, Counts, FallbackCause, ProcessFlag, SocketStatus,
};
use rsocket_sys::Descriptor;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;

use crate::library::{self, FILE_NAME};
use crate::output::escape;
use crate::program::linking_obstacle;
use crate::systemd::{self, Unit};

/// What a process has published of each socket, by inode.
type Records = HashMap<u64, (SocketStatus, Counts)>;

pub struct Process {
    pub pid: u32,
    /// The command name, escaped for a terminal.
    pub name: String,
    /// The lowest fd of each socket, by inode.
    pub sockets: BTreeMap<u64, i32>,
    pub records: Records,
    /// What keeps all its sockets on TCP, and what keeps those that have no record.
    pub cause_for_all: Option<FallbackCause>,
    pub cause_for_rest: Option<FallbackCause>,
    /// Whether the process has received a socket from another process.
    pub has_received: bool,
    pub board_error: Option<BoardError>,
}

impl Process {
    /// `None` unless this user may see the process, and it has sockets and should have the library.
    pub fn inspect(pid: u32) -> Option<Self> {
        let folder = PathBuf::from(format!("/proc/{pid}"));
        // `procfs` refuses `status` and `maps` if a name in them is not UTF-8.
        let status = read_lossily(&folder.join("status"))?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let us = rustix::process::geteuid();
        if !us.is_root() && field("Uid:")?.split_whitespace().nth(1)? != us.as_raw().to_string() {
            return None;
        }
        let process = ProcDir::new(pid as i32).ok()?;
        let (sockets, board) = scan_fds(&process)?;
        let board = board.map(|fd| folder.join(format!("fd/{fd}")));
        let name = fs::read(folder.join("comm")).ok()?;
        let name = name.strip_suffix(b"\n")?;
        if sockets.is_empty() || name == stats::RELAY.to_bytes() {
            return None;
        }
        let maps = read_lossily(&folder.join("maps"))?;
        // The library publishes process-wide conditions as flags, which show in `maps`.
        let mut flags: BTreeSet<_> = maps.lines().filter_map(ProcessFlag::of_mapping).collect();
        let has_received = flags.remove(&ProcessFlag::HasReceived);
        let flag = flags.first().copied();
        let cause_if = |is_for_all| {
            let flag = flag.filter(|flag| flag.is_about_every_socket() == is_for_all);
            flag.map(|flag| flag.cause().into())
        };
        // A failed load can leave a mapping behind, but not an executable one.
        let is_library = |line: &str| {
            line.contains(" r-xp ") && line.trim_end_matches(" (deleted)").ends_with(FILE_NAME)
        };
        let cause_for_all = match board.is_some() || maps.lines().any(is_library) {
            true => cause_if(true),
            false => Some(why_not_loaded(&process, &folder)?),
        };
        let own_id = field("NSpid:").and_then(|ids| ids.split_whitespace().last()?.parse().ok());
        let records = board.map(|path| read_board(&path, own_id.unwrap_or(pid as i32)));
        let (records, board_error) = match records {
            Some(Ok(records)) => (records, None),
            // The process has no statistics file, or has just closed it.
            None | Some(Err(BoardError::System(Errno::NOENT))) => (HashMap::new(), None),
            Some(Err(error)) => (HashMap::new(), Some(error)),
        };
        let unread = board_error.map(|error| FallbackCause {
            code: ProcessFlag::Unrecorded.cause().0.into(),
            text: format!("its process's status cannot be read: {error}"),
        });
        // A flag has only general words, where a record with the same code names the cause.
        let in_detail = |general: FallbackCause| {
            let mut causes = records.values().filter_map(|it| it.0.cause.clone());
            let is_about_code = flag == Some(ProcessFlag::InlineCalls);
            let detailed = causes.find(|cause| is_about_code && cause.code == general.code);
            detailed.unwrap_or(general)
        };
        let cause_for_rest = unread.or(cause_if(false).map(in_detail));
        Some(Self {
            pid,
            name: escape(name),
            sockets,
            records,
            cause_for_all,
            cause_for_rest,
            has_received,
            board_error,
        })
    }
}

fn read_lossily(path: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn is_board(link: &Path) -> bool {
    link.as_os_str() == format!("/memfd:{} (deleted)", stats::BOARD_NAME).as_str()
}

/// Returns the process's sockets, and the fd of its statistics file.
fn scan_fds(process: &ProcDir) -> Option<(BTreeMap<u64, i32>, Option<i32>)> {
    let (mut sockets, mut board) = (BTreeMap::new(), None);
    // `doctor`'s probe inspects itself, where the library hides its own fds from libc's listings.
    // procfs makes raw system calls, and so sees them.
    for entry in process.fd().ok()?.map_while(Result::ok) {
        match entry.target {
            FDTarget::Socket(inode) => _ = sockets.entry(inode).or_insert(entry.fd),
            FDTarget::MemFD(name) if is_board(format!("/memfd:{name}").as_ref()) => {
                board = Some(entry.fd)
            }
            _ => {}
        }
    }
    Some((sockets, board))
}

fn read_board(path: &Path, process: i32) -> Result<Records, BoardError> {
    // The process could swap a device in, so the file is pinned with `O_PATH` and checked first.
    let held = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let path = format!("/proc/self/fd/{}", held.as_raw_fd());
    if !fs::read_link(&path).is_ok_and(|link| is_board(&link)) {
        return Err(Errno::NOENT.into());
    }
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = Descriptor::transient(rustix::fs::open(path, flags, Mode::empty())?);
    let board = Board::open(&file, false)?;
    let live = board.records(&file).filter(|record| !record.has_ended());
    let records = live.filter_map(|record| Some((record.status()?, record.counts())));
    let own = records.filter(|(status, _)| status.process == process);
    Ok(own.map(|record| (record.0.inode, record)).collect())
}

/// `None` if the process was never meant to have the library.
fn why_not_loaded(process: &ProcDir, folder: &Path) -> Option<FallbackCause> {
    let environment = process.environ().unwrap_or_default();
    let list = environment.get(OsStr::new("LD_PRELOAD"));
    // Some servers overwrite their environment with a title, so their systemd unit is read too.
    let of_unit = || Unit::load(&systemd::name_of_process(process.pid as u32)?)?.library();
    let library = list.and_then(|it| library::named_in(it)).or_else(of_unit)?;

    let secure = libc::AT_SECURE;
    let is_privileged = process.auxv().is_ok_and(|it| it.get(&secure) == Some(&1));
    let in_its_root = |path| rustix::fs::statvfs(folder.join("root").join(path));
    let path = library.display();
    let why = match library.strip_prefix("/").ok().map(in_its_root) {
        _ if is_privileged => {
            "the program is set-user-ID, set-group-ID or has file capabilities".into()
        }
        _ if let Some(why) = linking_obstacle(&folder.join("exe"), &library) => {
            format!("the program {why}")
        }
        Some(Ok(mount)) if mount.f_flag.contains(StatVfsMountFlags::NOEXEC) => {
            format!("it may not execute {path}; in a service, ExecPaths= must have it")
        }
        Some(Err(errno)) => format!("it cannot reach {path}: {errno}"),
        _ => format!(
            "its user cannot read {path}, or it was started without LD_PRELOAD; restart it, and read its standard error"
        ),
    };
    let text = format!("the library is not loaded, because {why}");
    Some(("not-loaded", &*text).into())
}
