//! Reads a systemd service's unit files, to find sandbox settings that would keep it on TCP.
//! systemd need not be running.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::library;

/// systemd's search path. A file in an earlier folder overrides one in a later folder.
const FOLDERS: &str = "/etc/systemd/system:/run/systemd/system:/usr/local/lib/systemd/system:\
    /usr/lib/systemd/system:/lib/systemd/system";

/// The assignments of a unit's `[Service]` sections, in the order in which they take effect.
pub struct Unit(Vec<(String, String)>);

pub struct Obstacle {
    pub cause: String,
    /// The line of a drop-in file that removes the obstacle.
    pub remedy: String,
}

fn folders() -> Vec<PathBuf> {
    // As for systemd, a colon at the end keeps the usual ones too.
    let list = match env::var("SYSTEMD_UNIT_PATH") {
        Ok(own) if own.ends_with(':') => own + FOLDERS,
        Ok(own) => own,
        Err(_) => FOLDERS.to_owned(),
    };
    env::split_paths(&list).collect()
}

fn files_in(folder: PathBuf) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

/// Every service that has a file or a drop-in of its own, and is no alias.
pub fn names() -> BTreeSet<String> {
    let files = folders().into_iter().flat_map(files_in);
    let files = files.filter(|(_, path)| !path.is_symlink());
    let names = files.map(|(name, _)| name.strip_suffix(".d").unwrap_or(&name).to_owned());
    names.filter(|name| name.ends_with(".service")).collect()
}

/// The system service that a process is part of.
pub fn name_of_process(process: u32) -> Option<String> {
    let groups = fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?;
    let (_, rest) = groups.split_once("/system.slice/")?;
    let path = rest.lines().next()?;
    let name = path.split('/').find(|part| part.ends_with(".service"))?;
    Some(name.to_owned())
}

impl Unit {
    pub fn load(name: &str) -> Option<Self> {
        let template = name.split_once('@').map(|it| format!("{}@.service", it.0));
        let names: Vec<_> = [name].into_iter().chain(template.as_deref()).collect();
        let everywhere = |name: String| folders().into_iter().map(move |at| at.join(&name));
        let mut candidates = names.iter().flat_map(|name| everywhere(name.to_string()));
        let main = candidates.find(|path| path.is_file())?;
        let mut drop_ins = BTreeMap::new();
        let kinds = names.iter().chain(&["service"]);
        let drop_in_folders = kinds.flat_map(|name| everywhere(format!("{name}.d")));
        for (file, path) in drop_in_folders.flat_map(files_in) {
            if file.ends_with(".conf") {
                drop_ins.entry(file).or_insert(path);
            }
        }
        let files = [main].into_iter().chain(drop_ins.into_values());
        let texts = files.filter_map(|path| fs::read(path).ok());
        let all = texts.flat_map(|text| assignments(&String::from_utf8_lossy(&text)));
        Some(Self(all.collect()))
    }

    /// The values since the last empty one, which resets a list.
    fn values(&self, key: &str) -> Vec<&str> {
        let all = self.0.iter().filter(|(name, _)| name == key);
        let latest = all.rev().map(|(_, value)| value.as_str());
        let mut values: Vec<_> = latest.take_while(|value| !value.is_empty()).collect();
        values.reverse();
        values
    }

    fn words(&self, key: &str) -> impl DoubleEndedIterator<Item = String> {
        let split = |value| shlex::split(value).unwrap_or_default();
        self.values(key).into_iter().flat_map(split)
    }

    fn is_on(&self, key: &str) -> bool {
        let is_off =
            |value: &&str| ["no", "n", "false", "f", "off", "0"].contains(&&*value.to_lowercase());
        self.values(key).last().is_some_and(|value| !is_off(value))
    }

    pub fn variable(&self, name: &str) -> Option<OsString> {
        let files = self.values("EnvironmentFile").into_iter();
        let texts = files.filter_map(|path| fs::read_to_string(path.trim_start_matches('-')).ok());
        let unquoted = texts.map(|text| text.replace(['"', '\''], ""));
        let unquoted = Vec::from_iter(unquoted).join("\n");
        let from_files = unquoted.lines().map(|line| line.trim().to_owned());
        let variables = self.words("Environment").chain(from_files);
        let mut values =
            variables.filter_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.into()));
        values.next_back()
    }

    /// The copy of the library that the service's `LD_PRELOAD` names.
    pub fn library(&self) -> Option<PathBuf> {
        library::named_in(&self.variable("LD_PRELOAD")?)
    }

    /// The path of `rsocket`, if the service starts its program with `rsocket run`.
    pub fn wrapper(&self) -> Option<PathBuf> {
        let words: Vec<_> = self.words("ExecStart").collect();
        let is_wrapper =
            |pair: &&[String]| Path::new(&pair[0]).ends_with("rsocket") && pair[1] == "run";
        let command = &words.windows(2).find(is_wrapper)?[0];
        Some(command.trim_start_matches(['@', '-', ':', '+', '!']).into())
    }

    /// Whether `SystemCallFilter=` surely allows the library's calls, judging by the usual names.
    fn allows_calls(&self) -> bool {
        const NEEDED: [&str; 8] = [
            "@system-service",
            "@ipc",
            "@network-io",
            "@io-event",
            "@file-system",
            "memfd_create",
            "ftruncate",
            "sched_yield",
        ];
        let mut is_allowed = None;
        for value in self.values("SystemCallFilter") {
            let mut names = value.trim_start_matches('~').split_whitespace();
            is_allowed = Some(match value.starts_with('~') {
                true => is_allowed.unwrap_or(true) && !names.any(|name| NEEDED.contains(&name)),
                false => is_allowed.unwrap_or(false) || names.any(|name| name == NEEDED[0]),
            });
        }
        is_allowed.unwrap_or(true)
    }

    fn allows_family(&self, family: &str) -> bool {
        let mut is_allowed = None;
        for value in self.values("RestrictAddressFamilies") {
            let (denies, list) = (value.starts_with('~'), value.trim_start_matches('~'));
            let is_named = list.split_whitespace().any(|named| named == family);
            // The first line decides what becomes of the families that none names.
            let so_far = is_allowed.unwrap_or(denies);
            is_allowed = Some(if is_named { !denies } else { so_far });
        }
        is_allowed.unwrap_or(true)
    }

    fn may_execute(&self, file: &Path) -> bool {
        let depth = |key| {
            let as_path = |word: String| PathBuf::from(word.trim_start_matches(['-', '+']));
            let paths = self.words(key).map(as_path);
            let around = paths.filter(|path| file.starts_with(path));
            around.map(|path| path.components().count()).max()
        };
        depth("NoExecPaths") <= depth("ExecPaths")
    }

    /// What would keep the service from loading `library`, or from upgrading once it has.
    pub fn obstacles(&self, library: &Path) -> Vec<Obstacle> {
        let (mut obstacles, path) = (Vec::new(), library.display());
        let mut add = |applies: bool, cause: &str, remedy: &str| {
            let (cause, remedy) = (cause.to_owned(), remedy.to_owned());
            obstacles.extend(applies.then_some(Obstacle { cause, remedy }));
        };
        for family in ["AF_NETLINK", "AF_UNIX"] {
            let cause = format!("RestrictAddressFamilies= denies {family}");
            let remedy = format!("RestrictAddressFamilies={family}");
            add(!self.allows_family(family), &cause, &remedy);
        }
        let cause = "SystemCallFilter= may kill it for a call of the library's";
        let remedy = "SystemCallFilter=@system-service";
        add(!self.allows_calls(), cause, remedy);
        let cause = "PrivateNetwork= keeps it from the peers on this host";
        add(self.is_on("PrivateNetwork"), cause, "PrivateNetwork=no");
        let cause = "PrivateUsers= hides which user a peer is";
        add(self.is_on("PrivateUsers"), cause, "PrivateUsers=no");

        let is_noexec = library.is_absolute() && !self.may_execute(library);
        let cause =
            format!("its execute allow-list, NoExecPaths= and ExecPaths=, leaves out {path}");
        add(is_noexec, &cause, &format!("ExecPaths={path}"));

        let homes = ["/home", "/root", "/run/user"];
        let is_hidden = homes.iter().any(|home| library.starts_with(home))
            && self.is_on("ProtectHome")
            && self.values("ProtectHome").last() != Some(&"read-only");
        let cause = format!("ProtectHome= hides {path}");
        add(is_hidden, &cause, "ProtectHome=read-only");
        obstacles
    }
}

fn assignments(text: &str) -> Vec<(String, String)> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let lines: Vec<_> = lines.filter(|line| !line.starts_with(['#', ';'])).collect();
    let (mut is_service, mut found) = (false, Vec::new());
    for line in lines.join("\n").replace("\\\n", " ").lines() {
        if line.starts_with('[') {
            is_service = line == "[Service]";
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_service) {
            found.push((key.trim().to_owned(), value.trim().to_owned()));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remedies(lines: &str, library: &str) -> Vec<String> {
        let text = format!("[Service]\r\n{lines}\n[Install]\nPrivateUsers=yes");
        let unit = Unit(assignments(&text));
        let obstacles = unit.obstacles(library.as_ref()).into_iter();
        obstacles.map(|obstacle| obstacle.remedy).collect()
    }

    #[test]
    fn address_families_follow_systemds_rules_for_lists() {
        for (lines, is_denied) in [
            ("KEY=AF_UNIX AF_INET", true),
            ("KEY=AF_UNIX \\\n# a comment\n AF_NETLINK", false),
            ("KEY=AF_UNIX\nKEY=AF_NETLINK", false),
            ("KEY=AF_UNIX\nKEY=", false),
            ("KEY=~AF_PACKET", false),
            ("KEY = ~AF_NETLINK\nKEY=AF_INET", true),
            ("KEY=AF_UNIX AF_NETLINK\nKEY=~AF_NETLINK", true),
        ] {
            let found = remedies(&lines.replace("KEY", "RestrictAddressFamilies"), "/x.so");
            let expected = ["RestrictAddressFamilies=AF_NETLINK"];
            assert_eq!(found, expected[..is_denied.into()], "{lines}");
        }
    }

    #[test]
    fn a_filter_of_calls_must_have_the_usual_set() {
        for (lines, is_denied) in [
            ("KEY=@system-service\nKEY=~ @privileged @resources", false),
            ("KEY=~@mount", false),
            ("KEY=~memfd_create", true),
            ("KEY=@basic-io @network-io", true),
            ("KEY=~@ipc\nKEY=@system-service", false),
        ] {
            let found = remedies(&lines.replace("KEY", "SystemCallFilter"), "/x.so");
            assert_eq!(found.len(), usize::from(is_denied), "{lines}");
        }
    }

    #[test]
    fn the_deepest_path_decides_what_may_be_executed() {
        let lines = "NoExecPaths=/ /usr/lib/not\nExecPaths=-/usr/lib";
        assert!(remedies(lines, "/usr/lib/x.so").is_empty());
        for library in ["/usr/lib64/x.so", "/usr/lib/not/x.so"] {
            assert_eq!(remedies(lines, library), [format!("ExecPaths={library}")]);
        }
    }

    #[test]
    fn a_later_switch_wins_and_only_a_library_at_home_is_hidden_there() {
        let lines = "PrivateUsers=true\nPrivateUsers=Off\nProtectHome=yes";
        assert!(remedies(lines, "/x.so").is_empty());
        let at_home = remedies("ProtectHome=yes", "/home/x.so");
        assert_eq!(at_home, ["ProtectHome=read-only"]);
    }
}
