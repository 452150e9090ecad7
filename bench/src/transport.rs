//! The transports: the ways of carrying a workload's bytes that a run compares.

use serde::{Deserialize, Serialize};

/// The variants are in the order of the rounds and of the report.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, clap::ValueEnum)]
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

    pub fn is_rust_api(self) -> bool {
        matches!(self, Self::Direct | Self::InPlace)
    }

    /// Whether the report gives this transport's gain over `baseline`.
    pub fn is_compared_with(self, baseline: Self) -> bool {
        match baseline {
            Self::Tcp => self != Self::Tcp,
            Self::Unix | Self::Librdmacm | Self::Ucx | Self::Bare => {
                self.is_rust_api() || matches!(self, Self::Rsocket | Self::Native)
            }
            Self::Rsocket | Self::Native => self.is_rust_api(),
            _ => false,
        }
    }

    /// The transport that one end is started on, which differs for the two one-sided transports.
    pub fn at(self, end: End) -> Self {
        match (self, end) {
            (Self::ClientOnly, End::Client) | (Self::ServerOnly, End::Server) => Self::Rsocket,
            (Self::ClientOnly | Self::ServerOnly, _) => Self::Tcp,
            _ => self,
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum End {
    Client,
    Server,
}
