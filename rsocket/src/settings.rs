//! The `RSOCKET_` environment variables. One table names them and parses them.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use rsocket_providers::{ProviderKind, Selection};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Start on TCP and upgrade.
    #[default]
    Auto,
    /// RDMA alone, as librdmacm does.
    Native,
    Off,
}

/// When a connection starts to look for its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Upgrade {
    #[default]
    Busy,
    Eager,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    Off,
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub mode: Mode,
    pub upgrade: Upgrade,
    pub providers: Selection,
    /// Where peers are trusted to be who their addresses say.
    pub networks: Vec<IpNet>,
    /// With it a peer on another host must show the key, and `networks` only narrows who is asked.
    pub key_file: Option<PathBuf>,
    pub log_level: Level,
    /// Standard error when `None`.
    pub log_file: Option<PathBuf>,
    /// How many connections a process may upgrade, and how many bytes their rings may take.
    pub max_connections: usize,
    pub max_memory: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::default(),
            upgrade: Upgrade::default(),
            providers: Selection::default(),
            networks: Vec::new(),
            key_file: None,
            log_level: Level::default(),
            log_file: None,
            // Each has two mappings, which leaves the program half of the usual `vm.max_map_count`.
            max_connections: 16_384,
            max_memory: 1 << 30,
        }
    }
}

/// A variable whose value is not one of its choices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?} is not valid: {expected}")]
pub struct SettingError {
    name: &'static str,
    value: String,
    expected: String,
}

impl SettingError {
    /// The variable's name.
    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// Stores a value, or says what was expected in its place.
type Parser = fn(&mut Settings, &str) -> Result<(), String>;

const PROVIDERS: &str = "RSOCKET_PROVIDERS";
pub const KEY_FILE: &str = "RSOCKET_KEY_FILE";
const VARIABLES: [(&str, Parser); 8] = [
    ("RSOCKET_MODE", parse_mode),
    ("RSOCKET_UPGRADE", parse_upgrade),
    (PROVIDERS, parse_providers),
    ("RSOCKET_NETWORKS", parse_networks),
    (KEY_FILE, parse_key_file),
    ("RSOCKET_LOG", parse_log),
    ("RSOCKET_MAX_CONNECTIONS", parse_max_connections),
    ("RSOCKET_MAX_MEMORY", parse_max_memory),
];

pub fn variable_names() -> impl Iterator<Item = &'static str> {
    VARIABLES.into_iter().map(|(name, _)| name)
}

impl Settings {
    pub fn from_env() -> Result<Self, SettingError> {
        Self::from_lookup(variable)
    }

    /// What one variable gives. A mistake in another is no concern of a linked program's.
    pub fn from_variable(only: &str) -> Result<Self, SettingError> {
        Self::from_lookup(|name| variable(name).filter(|_| name == only))
    }

    pub fn providers_from_env() -> Result<Selection, SettingError> {
        Self::from_variable(PROVIDERS).map(|settings| settings.providers)
    }

    /// An empty value means the default, as an unset one does.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        for (name, parse) in VARIABLES {
            let Some(value) = lookup(name) else { continue };
            let parsed = match value.to_str().map(str::trim) {
                Some("") => Ok(()),
                Some(text) => parse(&mut settings, text),
                None => Err("use UTF-8 text".to_owned()),
            };
            parsed.map_err(|expected| SettingError {
                name,
                value: value.to_string_lossy().into_owned(),
                expected,
            })?;
        }
        Ok(settings)
    }

    /// Whether any connection may upgrade through an RDMA device.
    pub fn allows_other_hosts(&self) -> bool {
        self.key_file.is_some() || !self.networks.is_empty()
    }

    /// Whether a connection to `peer` may.
    pub fn trusts(&self, peer: IpAddr) -> bool {
        let peer = peer.to_canonical();
        self.networks.iter().any(|network| network.contains(&peer))
            || self.networks.is_empty() && self.key_file.is_some()
    }
}

/// The environment of a set-user-ID program is its caller's, and not to be obeyed.
#[allow(unsafe_code)]
fn variable(name: &str) -> Option<OsString> {
    // SAFETY: it only reads the auxiliary vector.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    std::env::var_os(name).filter(|_| !is_privileged)
}

fn parse_mode(settings: &mut Settings, text: &str) -> Result<(), String> {
    let modes = [
        ("auto", Mode::Auto),
        ("native", Mode::Native),
        ("off", Mode::Off),
    ];
    settings.mode = choose(text, &modes)?;
    Ok(())
}

fn parse_upgrade(settings: &mut Settings, text: &str) -> Result<(), String> {
    settings.upgrade = choose(text, &[("busy", Upgrade::Busy), ("eager", Upgrade::Eager)])?;
    Ok(())
}

fn parse_providers(settings: &mut Settings, text: &str) -> Result<(), String> {
    settings.providers = providers_named(text)?;
    Ok(())
}

/// The providers in a list, or what was expected in place of one of them. No name means the default.
pub fn providers_named(text: &str) -> Result<Selection, String> {
    let choices: Vec<_> = ProviderKind::ALL
        .iter()
        .map(|&kind| (kind.name(), kind))
        .collect();
    let providers: Vec<_> = words(text)
        .map(|word| choose(word, &choices))
        .collect::<Result<_, _>>()?;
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

fn parse_key_file(settings: &mut Settings, text: &str) -> Result<(), String> {
    settings.key_file = Some(text.into());
    Ok(())
}

fn parse_log(settings: &mut Settings, text: &str) -> Result<(), String> {
    const LEVELS: [(&str, Level); 5] = [
        ("off", Level::Off),
        ("error", Level::Error),
        ("warn", Level::Warn),
        ("info", Level::Info),
        ("debug", Level::Debug),
    ];
    let (level, file) = text.split_once([':', ',', ';']).unwrap_or((text, ""));
    settings.log_level =
        choose(level, &LEVELS).map_err(|choices| format!("{choices}, and optionally :FILE"))?;
    settings.log_file = Some(file.trim())
        .filter(|file| !file.is_empty())
        .map(PathBuf::from);
    Ok(())
}

fn parse_max_connections(settings: &mut Settings, text: &str) -> Result<(), String> {
    settings.max_connections = text
        .parse()
        .map_err(|_| "use a whole number, in digits alone")?;
    Ok(())
}

fn parse_max_memory(settings: &mut Settings, text: &str) -> Result<(), String> {
    let digits = text.find(|letter: char| !letter.is_ascii_digit());
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let shift = match &*unit.trim_start().to_ascii_lowercase() {
        "" | "b" => Some(0),
        "k" | "kb" | "ki" | "kib" => Some(10),
        "m" | "mb" | "mi" | "mib" => Some(20),
        "g" | "gb" | "gi" | "gib" => Some(30),
        _ => None,
    };
    settings.max_memory = (number.parse::<usize>().ok().zip(shift))
        .and_then(|(number, shift)| number.checked_mul(1 << shift))
        .ok_or("use a whole number of bytes, or of K, M or G, such as 256M")?;
    Ok(())
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(|letter: char| letter.is_whitespace() || [',', ';'].contains(&letter))
        .filter(|word| !word.is_empty())
}

fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, String> {
    choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(word.trim()))
        .map(|&(_, value)| value)
        .ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("choose from {}", names.join(", "))
        })
}
