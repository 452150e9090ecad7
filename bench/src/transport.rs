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
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    /// The kernel's TCP
    Tcp,
    /// The kernel's Unix sockets
    Unix,
    /// Our library in auto mode, which starts on TCP
    #[value(alias = "auto")]
    Rsocket,
    /// Our library in the client alone, so TCP
    ClientOnly,
    /// Our library in the server alone, so TCP
    ServerOnly,
    /// Our library in native mode
    Native,
    /// Our Rust API, with nothing preloaded
    Direct,
    /// The same, through its calls that save a copy
    InPlace,
    /// librdmacm's rsocket, through its librspreload.so
    Librdmacm,
    /// UCX on shared memory, through ucx_perftest
    Ucx,
    /// A bare ring in shared memory, which never sleeps: the floor
    Bare,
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
            Self::Unix => "Unix",
            Self::ClientOnly => "client-only",
            Self::ServerOnly => "server-only",
            Self::InPlace => "in-place",
            Self::Ucx => "UCX",
            Self::Bare => "bare",
        }
    }

    pub fn crosses_hosts(self) -> bool {
        !matches!(self, Self::Unix | Self::Ucx | Self::Bare)
    }

    pub fn is_linked(self) -> bool {
        matches!(self, Self::Direct | Self::InPlace)
    }

    /// Whether the report gives its gain over `baseline`.
    pub fn is_compared_with(self, baseline: Self) -> bool {
        match baseline {
            Self::Tcp => self != Self::Tcp,
            Self::Unix | Self::Librdmacm | Self::Ucx | Self::Bare => {
                self.is_linked() || matches!(self, Self::Rsocket | Self::Native)
            }
            Self::Rsocket | Self::Native => self.is_linked(),
            _ => false,
        }
    }

    /// What it comes to at one end.
    pub fn at(self, end: End) -> Self {
        match (self, end) {
            (Self::ClientOnly, End::Client) | (Self::ServerOnly, End::Server) => Self::Rsocket,
            (Self::ClientOnly | Self::ServerOnly, _) => Self::Tcp,
            _ => self,
        }
    }
}

#[derive(Clone, Copy)]
pub enum End {
    Client,
    Server,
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

    /// Makes `command` use `transport`, as [`Transport::at`] gives it.
    pub fn apply(&self, transport: Transport, command: &mut Command) -> Result<()> {
        let PreloadLists {
            with_library,
            without_library,
        } = &self.lists;
        // Off stops a copy of ours that is loaded under another name, or for the whole system.
        let (list, mode) = match transport {
            Transport::Rsocket => (with_library.clone(), None),
            Transport::Native => (with_library.clone(), Some("native")),
            Transport::Librdmacm => {
                let mut list = without_library.clone();
                list.push(":");
                list.push(self.librdmacm.as_ref().context(NO_LIBRDMACM)?);
                (list, Some("off"))
            }
            _ => (without_library.clone(), Some("off")),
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
