//! The one table of settings. It drives their parsing, the flags of `rsocket run` and the manual.

use std::net::IpAddr;

use ipnet::IpNet;
use rsocket_providers::{ProviderKind, Selection};

use super::filter::{EVERYTHING, Ports, Programs};
use super::text::{choose, count, size, words};
use super::values::{InlineCalls, Level, Mode, Settings, Upgrade};

/// One environment variable.
pub struct Variable {
    pub name: &'static str,
    /// The matching flag of `rsocket run`, without its dashes.
    pub flag: &'static str,
    pub placeholder: &'static str,
    pub meaning: &'static str,
    /// The value that is the same as leaving the variable unset, or empty if there is none.
    pub default: &'static str,
    /// Stores a value, or says what was expected in its place.
    pub(super) parse: fn(&mut Settings, &str) -> Result<(), String>,
}

impl Variable {
    /// Whether the value is a list of what to accelerate, which may have exclusions.
    pub fn is_filter(&self) -> bool {
        self.default == EVERYTHING
    }
}

pub const MODE: &str = "RSOCKET_MODE";
pub const INLINE_CALLS: &str = "RSOCKET_INLINE_CALLS";
pub const PROVIDERS: &str = "RSOCKET_PROVIDERS";
pub const NETWORKS: &str = "RSOCKET_NETWORKS";
pub const KEY_FILE: &str = "RSOCKET_KEY_FILE";
pub const LOG: &str = "RSOCKET_LOG";

pub static VARIABLES: [Variable; 11] = [
    Variable {
        name: MODE,
        flag: "mode",
        placeholder: "MODE",
        meaning: "`auto` starts on TCP and upgrades; `native` uses RDMA alone; `off` leaves everything to the kernel",
        default: "auto",
        parse: |settings, text| choose(text, &MODES).map(|mode| settings.mode = mode),
    },
    Variable {
        name: "RSOCKET_UPGRADE",
        flag: "upgrade",
        placeholder: "WHEN",
        meaning: "`busy` upgrades within 64 round trips or 4 MiB read; `eager` within a few calls",
        default: "busy",
        parse: |settings, text| choose(text, &UPGRADES).map(|when| settings.upgrade = when),
    },
    Variable {
        name: "RSOCKET_PORTS",
        flag: "ports",
        placeholder: "LIST",
        meaning: "the servers' ports to accelerate, and after `-` or `!` those to leave: `6379,8000-8100,-8080`",
        default: EVERYTHING,
        parse: |settings, text| Ports::parse(text).map(|ports| settings.ports = ports),
    },
    Variable {
        name: "RSOCKET_PROGRAMS",
        flag: "programs",
        placeholder: "LIST",
        meaning: "the programs to accelerate, and after `-` or `!` those to leave: `redis-*,-redis-cli`",
        default: EVERYTHING,
        parse: |settings, text| Programs::parse(text).map(|names| settings.programs = names),
    },
    Variable {
        name: INLINE_CALLS,
        flag: "inline-calls",
        placeholder: "POLICY",
        meaning: "`check` keeps a program on TCP if it makes system calls without libc; `trust` is your word that those touch no socket",
        default: "check",
        parse: |settings, text| {
            choose(text, &POLICIES).map(|policy| settings.inline_calls = policy)
        },
    },
    Variable {
        name: PROVIDERS,
        flag: "providers",
        placeholder: "LIST",
        meaning: "any of `shm`, `ibverbs` and `rxe`, in order of preference; unset, `shm,ibverbs` without Soft-RoCE",
        default: "",
        parse: |settings, text| providers_named(text).map(|named| settings.providers = named),
    },
    Variable {
        name: NETWORKS,
        flag: "networks",
        placeholder: "LIST",
        meaning: "the networks or addresses whose hosts are trusted: `192.0.2.0/24,2001:db8::1`",
        default: "",
        parse: parse_networks,
    },
    Variable {
        name: KEY_FILE,
        flag: "key-file",
        placeholder: "FILE",
        meaning: "a key from `rsocket keygen`, which peers on other hosts must have too",
        default: "",
        parse: |settings, text| {
            settings.key_file = Some(text.into());
            Ok(())
        },
    },
    Variable {
        name: "RSOCKET_MAX_CONNECTIONS",
        flag: "max-connections",
        placeholder: "COUNT",
        meaning: "how many connections a process may have upgraded at once",
        default: "16384",
        parse: |settings, text| count(text).map(|most| settings.max_connections = most),
    },
    Variable {
        name: "RSOCKET_MAX_MEMORY",
        flag: "max-memory",
        placeholder: "SIZE",
        meaning: "how much memory their rings may take",
        default: "1G",
        parse: |settings, text| size(text).map(|most| settings.max_memory = most),
    },
    Variable {
        name: LOG,
        flag: "log",
        placeholder: "LEVEL[:FILE]",
        meaning: "`off`, `error`, `warn`, `info` or `debug`, and optionally a file: `info:/tmp/rsocket.log`",
        default: "off",
        parse: parse_log,
    },
];

const MODES: [(&str, Mode); 3] = [
    ("auto", Mode::Auto),
    ("native", Mode::Native),
    ("off", Mode::Off),
];
const UPGRADES: [(&str, Upgrade); 2] = [("busy", Upgrade::Busy), ("eager", Upgrade::Eager)];
const POLICIES: [(&str, InlineCalls); 2] =
    [("check", InlineCalls::Check), ("trust", InlineCalls::Trust)];
const LEVELS: [(&str, Level); 5] = [
    ("off", Level::Off),
    ("error", Level::Error),
    ("warn", Level::Warn),
    ("info", Level::Info),
    ("debug", Level::Debug),
];

pub(super) fn names() -> String {
    VARIABLES.each_ref().map(|each| each.name).join(", ")
}

/// The providers in a list, or what was expected in place of one of them. No name means the default.
pub fn providers_named(text: &str) -> Result<Selection, String> {
    let choices = Vec::from_iter(ProviderKind::ALL.iter().map(|&kind| (kind.name(), kind)));
    let providers = words(text).map(|word| choose(word, &choices));
    let providers = providers.collect::<Result<Vec<_>, _>>()?;
    Ok(match providers.is_empty() {
        true => Selection::default(),
        false => Selection::named(providers),
    })
}

fn parse_networks(settings: &mut Settings, text: &str) -> Result<(), String> {
    let parse = |word: &str| {
        word.parse()
            .or_else(|_| word.parse::<IpAddr>().map(IpNet::from))
            .map_err(|_| format!("{word:?} is not an address or a network such as 192.0.2.0/24"))
    };
    settings.networks = words(text).map(parse).collect::<Result<_, _>>()?;
    Ok(())
}

fn parse_log(settings: &mut Settings, text: &str) -> Result<(), String> {
    let (level, file) = text.split_once([':', ',', ';']).unwrap_or((text, ""));
    settings.log_level =
        choose(level, &LEVELS).map_err(|choices| format!("{choices}, and optionally :FILE"))?;
    let file = file.trim();
    settings.log_file = (!file.is_empty()).then(|| file.into());
    Ok(())
}
