//! Reads a systemd service's files, for what would keep it on TCP. It needs no running systemd.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::library;

/// The first has the last word.
const FOLDERS: &str = "/etc/systemd/system:/run/systemd/system:/usr/local/lib/systemd/system:\
    /usr/lib/systemd/system:/lib/systemd/system";

/// The assignments of its `[Service]` sections, in the order in which they take effect.
pub struct Unit(Vec<(String, String)>);

pub struct Obstacle {
    pub cause: String,
    /// The line of a drop-in that lifts it.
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
    let path = groups
        .lines()
        .find_map(|line| line.split_once("/system.slice/"))?
        .1;
    let name = path.split('/').find(|part| part.ends_with(".service"))?;
    Some(name.to_owned())
}

impl Unit {
    pub fn load(name: &str) -> Option<Self> {
        let template = name
            .split_once('@')
            .map(|(stem, _)| format!("{stem}@.service"));
        let names: Vec<_> = [name].into_iter().chain(template.as_deref()).collect();
        let everywhere = |name: String| folders().into_iter().map(move |at| at.join(&name));
        let main = (names.iter().flat_map(|name| everywhere(name.to_string())))
            .find(|path| path.is_file())?;
        let mut drop_ins = BTreeMap::new();
        let kinds = names.iter().chain(&["service"]);
        for (file, path) in kinds
            .flat_map(|name| everywhere(format!("{name}.d")))
            .flat_map(files_in)
        {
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
        let lines = |text: String| {
            text.lines()
                .map(|line| line.trim().replace(['"', '\''], ""))
                .collect::<Vec<_>>()
        };
        let variables = self.words("Environment").chain(texts.flat_map(lines));
        let mut values =
            variables.filter_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.into()));
        values.next_back()
    }

    /// The copy of the library that its `LD_PRELOAD` names.
    pub fn library(&self) -> Option<PathBuf> {
        library::named_in(&self.variable("LD_PRELOAD")?)
    }

    /// The `rsocket` whose `run` starts its program.
    pub fn wrapper(&self) -> Option<PathBuf> {
        let words: Vec<_> = self.words("ExecStart").collect();
        let is_it = |pair: &&[String]| Path::new(&pair[0]).ends_with("rsocket") && pair[1] == "run";
        Some(
            words.windows(2).find(is_it)?[0]
                .trim_start_matches(['@', '-', ':', '+', '!'])
                .into(),
        )
    }

    /// Whether its filter of system calls surely has those of the rings. It knows only the usual names.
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
            is_allowed = Some(if is_named {
                !denies
            } else {
                is_allowed.unwrap_or(denies)
            });
        }
        is_allowed.unwrap_or(true)
    }

    fn may_execute(&self, file: &Path) -> bool {
        let depth = |key| {
            let paths = self
                .words(key)
                .map(|path| PathBuf::from(path.trim_start_matches(['-', '+'])));
            let around = paths.filter(|path| file.starts_with(path));
            around.map(|path| path.components().count()).max()
        };
        depth("NoExecPaths") <= depth("ExecPaths")
    }

    /// What would keep it from loading `library`, or from upgrading once it has.
    pub fn obstacles(&self, library: &Path) -> Vec<Obstacle> {
        let (mut obstacles, path) = (Vec::new(), library.display());
        let mut add = |cause, remedy| obstacles.push(Obstacle { cause, remedy });
        for family in ["AF_NETLINK", "AF_UNIX"] {
            if !self.allows_family(family) {
                add(
                    format!("RestrictAddressFamilies= denies {family}"),
                    format!("RestrictAddressFamilies={family}"),
                );
            }
        }
        if !self.allows_calls() {
            add(
                "SystemCallFilter= may kill it for a call of the library's".into(),
                "SystemCallFilter=@system-service".into(),
            );
        }
        if self.is_on("PrivateNetwork") {
            add(
                "PrivateNetwork= keeps it from the peers on this host".into(),
                "PrivateNetwork=no".into(),
            );
        }
        if self.is_on("PrivateUsers") {
            add(
                "PrivateUsers= hides which user a peer is".into(),
                "PrivateUsers=no".into(),
            );
        }
        if library.is_absolute() && !self.may_execute(library) {
            add(
                format!("its execute allow-list, NoExecPaths= and ExecPaths=, leaves out {path}"),
                format!("ExecPaths={path}"),
            );
        }
        let is_at_home = ["/home", "/root", "/run/user"]
            .iter()
            .any(|home| library.starts_with(home));
        if is_at_home
            && self.is_on("ProtectHome")
            && self.values("ProtectHome").last() != Some(&"read-only")
        {
            add(
                format!("ProtectHome= hides {path}"),
                "ProtectHome=read-only".into(),
            );
        }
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
        let unit = Unit(assignments(&format!(
            "[Service]\r\n{lines}\n[Install]\nPrivateUsers=yes"
        )));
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
        assert!(
            remedies(
                "PrivateUsers=true\nPrivateUsers=Off\nProtectHome=yes",
                "/x.so"
            )
            .is_empty()
        );
        assert_eq!(
            remedies("ProtectHome=yes", "/home/x.so"),
            ["ProtectHome=read-only"]
        );
    }
}
