//! The doctor's checks that need no NIC: kernel, libc, library, settings, permissions and limits.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rsocket_core::config::key_file;
use rsocket_core::config::settings::{self, Mode, Settings, VARIABLES};
use rsocket_core::config::stats::diag;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::finding::Findings;
use crate::library::{INSTALL_FOR_ALL, Library};
use crate::output::{plural, size};
use crate::sys;

const OLDEST_KERNEL: [u32; 2] = [5, 3];
const OLDEST_LIBC: [u32; 2] = [2, 34];
/// The memory that one connection locks on a NIC for bulk traffic.
const LOCKED_BYTES: u64 = 800 << 10;
/// The size of one connection's shared memory file, and the least of it that is used.
const FILE_BYTES: u64 = 532 << 10;
const LEAST_BYTES: u64 = 12 << 10;
/// A limit that allows fewer connections than this is worth a note.
const MANY: u64 = 64;

fn is_at_least(version: &str, oldest: [u32; 2]) -> bool {
    let numbers = version.split(|letter: char| !letter.is_ascii_digit());
    numbers.map_while(|it| it.parse::<u32>().ok()).ge(oldest)
}

pub fn check_system(findings: &mut Findings) {
    let system = rustix::system::uname();
    let kernel = system.release().to_string_lossy().into_owned();
    for (check, name, version, oldest) in [
        ("kernel", "Linux", kernel, OLDEST_KERNEL),
        ("libc", "glibc", sys::libc_version(), OLDEST_LIBC),
    ] {
        if is_at_least(&version, oldest) {
            findings.ok(check, format_args!("{name} {version}"));
        } else {
            let fix = format_args!("upgrade to {name} {}.{} or later", oldest[0], oldest[1]);
            findings.problem(check, format_args!("{name} {version} is too old"), fix);
        }
    }
}

pub fn check_library(findings: &mut Findings) -> Option<Library> {
    let library = Library::find()
        .inspect_err(|error| findings.problem("library", error, "install rsocket again"))
        .ok()?;
    let path = library.path();
    if is_open_to_all(path) {
        findings.ok("library", path.display());
    } else {
        let text = format_args!("{}, which other users cannot read", path.display());
        let fix = format_args!("for a service or another user: {INSTALL_FOR_ALL}");
        findings.note("library", text, fix);
    }
    Some(library)
}

fn is_open_to_all(file: &Path) -> bool {
    let allows = |path: &Path, right| path.metadata().is_ok_and(|it| it.mode() & right != 0);
    let file = file.canonicalize().unwrap_or_default();
    allows(&file, libc::S_IROTH) && file.ancestors().skip(1).all(|up| allows(up, libc::S_IXOTH))
}

/// Reports bad settings and removes them from the environment, so that the other checks can go on.
pub fn check_settings(findings: &mut Findings) -> Settings {
    while let Err(error) = Settings::from_env() {
        let fix = format_args!("correct or unset {}", error.name);
        findings.problem("settings", &error, fix);
        sys::remove_variable(error.name);
    }
    let settings = Settings::from_env().unwrap_or_default();
    for unknown in settings::unknown_names() {
        findings.problem("settings", &unknown, "correct its name, or unset it");
        sys::remove_variable(&unknown.name);
    }
    let set = |name| Some(format!("{name}={:?}", settings::variable(name)?));
    let set: Vec<_> = VARIABLES.iter().filter_map(|each| set(each.name)).collect();
    match (settings.mode, set.join(" ").as_str()) {
        (Mode::Off, _) => findings.problem("settings", "RSOCKET_MODE is off", "unset RSOCKET_MODE"),
        (_, "") => findings.ok("settings", "the defaults"),
        (_, set) => findings.ok("settings", set),
    }
    match settings.key_file.as_deref().map(key_file::load) {
        Some(Ok(_)) => findings.ok("key", "the key file is sound"),
        Some(Err(error)) => findings.problem(
            "key",
            error,
            "make it with `rsocket keygen FILE`, or copy another host's; it must be this user's, with mode 600",
        ),
        None => {}
    }
    if let Some(path) = &settings.log_file
        && let Err(error) = fs::File::options().append(true).create(true).open(path)
    {
        let text = format_args!("RSOCKET_LOG names {path:?}, which cannot be written: {error}");
        let fix = "name a file in a folder that this user can write to";
        findings.problem("settings", text, fix);
        sys::remove_variable(settings::LOG);
    }
    settings
}

pub fn check_permissions(findings: &mut Findings) {
    const CHECK: &str = "permissions";
    match diag::list() {
        Ok(_) => findings.ok(CHECK, "netlink can tell whose a peer is"),
        Err(errno) => findings.problem(
            CHECK,
            format_args!("netlink cannot tell whose a peer is: {errno}"),
            "allow AF_NETLINK in the sandbox (RestrictAddressFamilies=), and load the tcp_diag module",
        ),
    }
    match fs::read_to_string("/proc/self/uid_map") {
        Ok(map) if !map.split_whitespace().eq(["0", "0", "4294967295"]) => findings.note(
            CHECK,
            "in this user namespace, a peer whose user is not mapped stays on TCP",
            "run both ends as mapped users, or turn PrivateUsers= off",
        ),
        Err(error) if !Path::new("/proc/self").exists() => {
            let text = format_args!("/proc cannot be read: {error}");
            findings.problem(CHECK, text, "mount /proc");
        }
        _ => {}
    }
}

pub fn check_limits(findings: &mut Findings, settings: &Settings, has_nics: bool) {
    let mut report_room = |what: &str, room: u64, fix: &str| {
        let connections = plural(room, "connection");
        let text = format_args!("{what} leaves a process room to upgrade {connections}");
        match room {
            0 => findings.problem("limits", text, fix),
            1..MANY => findings.note("limits", text, fix),
            _ => findings.ok("limits", text),
        }
    };
    let (most, limit) = (settings.max_connections as u64, |of| getrlimit(of).current);
    let files = limit(Resource::Nofile).unwrap_or(u64::MAX);
    // The library's fds are in the upper half, clear of the program's first 68. One of them holds
    // the statistics.
    let private_fds = (files.min(1 << 16) / 2).min(files.saturating_sub(68));
    let descriptors = private_fds.saturating_sub(1);
    let by_memory = settings.max_memory as u64 / LEAST_BYTES;
    if descriptors <= most.min(by_memory) {
        let fix = "raise `ulimit -n`, or LimitNOFILE= in a service";
        report_room(&format!("a limit of {files} open files"), descriptors, fix);
    } else if most <= by_memory {
        report_room("RSOCKET_MAX_CONNECTIONS", most, "raise it");
    } else {
        report_room("RSOCKET_MAX_MEMORY", by_memory, "raise it");
    }
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if let Some(bytes) = limit(Resource::Memlock).filter(|_| has_nics && !is_exempt) {
        let amount = size(bytes);
        let what = format!("for bulk traffic on a NIC, a limit of {amount} of locked memory");
        let fix = "raise `ulimit -l`, or set LimitMEMLOCK=infinity in a service";
        report_room(&what, bytes / LOCKED_BYTES, fix);
    }
    if let Some(bytes) = limit(Resource::Fsize).filter(|&bytes| bytes < FILE_BYTES) {
        let size = size(bytes);
        let what =
            format!("a limit of {size} on a file's size, which shared memory counts against,");
        report_room(&what, 0, "raise `ulimit -f`, or LimitFSIZE= in a service");
    }
    if let Ok(maps) = procfs::sys::vm::max_map_count()
        && maps / 3 < most
    {
        let need = format_args!("each of up to {most} connections takes two mappings");
        let text = format_args!("vm.max_map_count is {maps}, and {need}");
        let fix = format_args!("sudo sysctl vm.max_map_count={}", most.saturating_mul(4));
        findings.note("limits", text, fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_as_numbers() {
        let versions = ["5.3", "5.10.0-28-amd64", "10.0", "5.2.21", "4.19+", ""];
        let verdicts = versions.map(|version| is_at_least(version, OLDEST_KERNEL));
        assert_eq!(verdicts, [true, true, true, false, false, false]);
    }
}
