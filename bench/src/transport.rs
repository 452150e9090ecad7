//! The ways of carrying a workload's bytes that are compared.

use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// Our library is in one of these two values of `LD_PRELOAD`.
#[derive(Clone)]
pub struct PreloadLists {
    pub with_library: OsString,
    pub without_library: OsString,
}

/// In the order of the rounds and of the report.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Transport {
    /// The kernel's TCP
    Tcp,
    /// Our library in auto mode, which starts on TCP
    #[value(alias = "auto")]
    Rsocket,
    /// Our library in native mode
    Native,
    /// Our Rust API, with nothing preloaded
    Direct,
    /// librdmacm's rsocket, through its librspreload.so
    Librdmacm,
    #[value(skip)]
    Verbs,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Rsocket => "rsocket",
            Self::Native => "native",
            Self::Direct => "direct",
            Self::Librdmacm => "librdmacm",
            Self::Verbs => "verbs",
        }
    }
}

pub const NO_LIBRDMACM: &str =
    "librspreload.so was not found; Debian has it in librdmacm1, and --librdmacm can name it";

/// What one host needs to put its end of a workload on each transport.
#[derive(Clone)]
pub struct Environment {
    lists: PreloadLists,
    librdmacm: Option<PathBuf>,
    /// The other end's host, which auto mode is told to trust.
    pub peer: Option<IpAddr>,
}

impl Environment {
    pub fn new(lists: &PreloadLists, librdmacm: Option<&Path>) -> Result<Self> {
        let mode = env::var("RSOCKET_MODE").unwrap_or_default();
        ensure!(
            !mode.trim().eq_ignore_ascii_case("native"),
            "with RSOCKET_MODE=native, native mode would be reported as auto mode; \
             unset it and use --transports native"
        );
        Ok(Self {
            lists: lists.clone(),
            librdmacm: librdmacm
                .map(check_named)
                .transpose()?
                .or_else(find_librdmacm),
            peer: None,
        })
    }

    pub fn has_librdmacm(&self) -> bool {
        self.librdmacm.is_some()
    }

    /// Makes `command` use `transport`.
    pub fn apply(&self, transport: Transport, command: &mut Command) -> Result<()> {
        let PreloadLists {
            with_library,
            without_library,
        } = &self.lists;
        // Off stops a copy of ours that is loaded under another name, or for the whole system.
        let (list, mode) = match transport {
            Transport::Tcp | Transport::Direct | Transport::Verbs => {
                (without_library.clone(), Some("off"))
            }
            Transport::Rsocket => (with_library.clone(), None),
            Transport::Native => (with_library.clone(), Some("native")),
            Transport::Librdmacm => {
                let mut list = without_library.clone();
                list.push(":");
                list.push(self.librdmacm.as_ref().context(NO_LIBRDMACM)?);
                (list, Some("off"))
            }
        };
        command.env("LD_PRELOAD", list);
        command.envs(mode.map(|mode| ("RSOCKET_MODE", mode)));
        if let (Transport::Rsocket, Some(peer)) = (transport, self.peer)
            && env::var_os("RSOCKET_NETWORKS").is_none_or(|networks| networks.is_empty())
        {
            let bits = if peer.is_ipv4() { 32 } else { 128 };
            command.env("RSOCKET_NETWORKS", format!("{peer}/{bits}"));
        }
        Ok(())
    }
}

fn check_named(library: &Path) -> Result<PathBuf> {
    ensure!(
        library.is_file(),
        "--librdmacm: {} is not a file",
        library.display()
    );
    let library = path::absolute(library)?;
    ensure!(
        !library.to_string_lossy().contains([' ', ':', '$']),
        "LD_PRELOAD cannot name {}, because the path has a space, a colon or a dollar sign",
        library.display()
    );
    Ok(library)
}

/// rdma-core installs it in a folder that the loader does not search.
fn find_librdmacm() -> Option<PathBuf> {
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let places = ["/usr/local", "/usr"].into_iter().flat_map(|prefix| {
        [&multiarch, "lib64", "lib"]
            .map(|folder| format!("{prefix}/{folder}/rsocket/librspreload.so"))
    });
    places.map(PathBuf::from).find(|path| path.is_file())
}
