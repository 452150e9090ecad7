//! What `/proc` shows of one process. It may be anybody's, so nothing of it is trusted.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rsocket_core::config::stats::{self, Board, BoardError, Cause, Counts, Facts, Flag};
use rsocket_sys::Descriptor;
use rustix::fs::{Dir, Mode, OFlags, StatVfsMountFlags};
use rustix::io::Errno;

use crate::library::{self, FILE_NAME};
use crate::output::escape;
use crate::run::linking;
use crate::unit::{self, Unit};

pub struct Process {
    pub pid: u32,
    /// Escaped.
    pub name: String,
    /// The lowest descriptor of each socket, by inode.
    pub sockets: BTreeMap<u64, i32>,
    pub records: HashMap<u64, (Facts, Counts)>,
    /// What keeps all its sockets on TCP, and what keeps those that have no record.
    pub cause_for_all: Option<Cause>,
    pub cause_for_rest: Option<Cause>,
    pub has_received: bool,
    pub board_error: Option<BoardError>,
}

impl Process {
    /// `None` unless it is ours to see, has sockets, and has the library or was meant to.
    pub fn inspect(pid: u32) -> Option<Self> {
        let folder = PathBuf::from(format!("/proc/{pid}"));
        let status = read_lossily(&folder.join("status"))?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let us = rustix::process::geteuid();
        if !us.is_root() && field("Uid:")?.split_whitespace().nth(1)? != us.as_raw().to_string() {
            return None;
        }
        let (sockets, board) = descriptors(&folder)?;
        let name = fs::read(folder.join("comm")).ok()?;
        let name = name.strip_suffix(b"\n")?;
        if sockets.is_empty() || name == stats::RELAY.to_bytes() {
            return None;
        }
        let maps = read_lossily(&folder.join("maps"))?;
        let mut flags: BTreeSet<_> = maps.lines().filter_map(Flag::of_mapping).collect();
        let (has_received, flag) = (flags.remove(&Flag::HasReceived), flags.first().copied());
        let cause_if = |is_for_all| {
            let flag = flag.filter(|flag| flag.is_about_every_socket() == is_for_all);
            flag.map(|flag| flag.cause().into())
        };
        // A load that has failed leaves a part that cannot be executed.
        let is_library = |line: &str| {
            line.contains(" r-xp ") && line.trim_end_matches(" (deleted)").ends_with(FILE_NAME)
        };
        let cause_for_all = match board.is_some() || maps.lines().any(is_library) {
            true => cause_if(true),
            false => Some(why_not_loaded(pid, &folder)?),
        };
        let own_id = field("NSpid:").and_then(|ids| ids.split_whitespace().last()?.parse().ok());
        let records = board.map(|path| read_board(&path, own_id.unwrap_or(pid as i32)));
        let (records, board_error) = match records {
            Some(Ok(records)) => (records, None),
            // It has just closed it.
            None | Some(Err(BoardError::System(Errno::NOENT))) => (HashMap::new(), None),
            Some(Err(error)) => (HashMap::new(), Some(error)),
        };
        let unread = board_error.map(|error| Cause {
            code: Flag::Unrecorded.cause().0.into(),
            text: format!("its process's status cannot be read: {error}"),
        });
        // A flag has only general words, where a record with the same code names the cause.
        let in_detail = |general: Cause| {
            let mut causes = records
                .values()
                .filter_map(|(facts, _)| facts.cause.clone());
            let is_about_code = flag == Some(Flag::InlineCalls);
            causes
                .find(|cause| is_about_code && cause.code == general.code)
                .unwrap_or(general)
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
    link.as_os_str() == format!("/memfd:{} (deleted)", stats::NAME).as_str()
}

/// Its sockets, and the path of its board.
fn descriptors(folder: &Path) -> Option<(BTreeMap<u64, i32>, Option<PathBuf>)> {
    let (mut sockets, mut board) = (BTreeMap::new(), None);
    // `doctor`'s probe looks at itself, where the library hides the board from libc's listings.
    let (folder, flags) = (folder.join("fd"), OFlags::DIRECTORY | OFlags::CLOEXEC);
    let listing = rustix::fs::open(&folder, flags, Mode::empty()).and_then(Dir::new);
    for entry in listing.ok()?.map_while(Result::ok) {
        let path = folder.join(OsStr::from_bytes(entry.file_name().to_bytes()));
        let Ok(link) = fs::read_link(&path) else {
            continue;
        };
        let inode = || {
            link.to_str()?
                .strip_prefix("socket:[")?
                .strip_suffix(']')?
                .parse()
                .ok()
        };
        if let Some((inode, fd)) = inode().zip(entry.file_name().to_string_lossy().parse().ok()) {
            sockets.entry(inode).or_insert(fd);
        } else if is_board(&link) {
            board = Some(path);
        }
    }
    Some((sockets, board))
}

fn read_board(path: &Path, process: i32) -> Result<HashMap<u64, (Facts, Counts)>, BoardError> {
    // The process could put a device in its place, so we look at what we hold before we open it.
    let held = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let path = format!("/proc/self/fd/{}", held.as_raw_fd());
    if !fs::read_link(&path).is_ok_and(|link| is_board(&link)) {
        return Err(Errno::NOENT.into());
    }
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = Descriptor::transient(rustix::fs::open(path, flags, Mode::empty())?);
    let board = Board::open(&file, false)?;
    let live = board.records(&file).filter(|record| !record.has_ended());
    let records = live.filter_map(|record| Some((record.facts()?, record.counts())));
    let own = records.filter(|(facts, _)| facts.process == process);
    Ok(own.map(|record| (record.0.inode, record)).collect())
}

fn is_privileged(folder: &Path) -> bool {
    let vector = fs::read(folder.join("auxv")).unwrap_or_default();
    let words: Vec<_> = vector
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(usize::from_ne_bytes)
        .collect();
    words.as_chunks().0.contains(&[libc::AT_SECURE as usize, 1])
}

/// `None` if it was never meant to have the library.
fn why_not_loaded(pid: u32, folder: &Path) -> Option<Cause> {
    let environment = fs::read(folder.join("environ")).unwrap_or_default();
    let mut variables = environment.split(|&byte| byte == 0);
    let list = variables.find_map(|variable| variable.strip_prefix(b"LD_PRELOAD="));
    // Servers write their titles over their environments.
    let of_unit = || Unit::load(&unit::name_of_process(pid)?)?.library();
    let library = list
        .and_then(|list| library::named_in(OsStr::from_bytes(list)))
        .or_else(of_unit)?;

    let as_it_sees = library
        .strip_prefix("/")
        .map(|path| folder.join("root").join(path));
    let path = library.display();
    let why = match as_it_sees.ok().map(rustix::fs::statvfs) {
        _ if is_privileged(folder) => {
            "the program is set-user-ID, set-group-ID or has file capabilities".into()
        }
        _ if let Some(why) = linking(&folder.join("exe"), &library) => format!("the program {why}"),
        Some(Ok(mount)) if mount.f_flag.contains(StatVfsMountFlags::NOEXEC) => {
            format!("it may not execute {path}; in a service, ExecPaths= must have it")
        }
        Some(Err(errno)) => format!("it cannot reach {path}: {errno}"),
        _ => format!(
            "its user cannot read {path}, or it was started without LD_PRELOAD; restart it, and read its standard error"
        ),
    };
    Some(
        (
            "not-loaded",
            &*format!("the library is not loaded, because {why}"),
        )
            .into(),
    )
}
