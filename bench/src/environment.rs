//! The variables that put a program on each transport.

use std::env;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rsocket_core::config::settings::{MODE, Mode, NETWORKS, Settings};

use crate::transport::Transport;

/// Our library is in one of these two values of `LD_PRELOAD`.
#[derive(Clone)]
pub struct PreloadLists {
    pub with_library: OsString,
    pub without_library: OsString,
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
        ensure!(
            Settings::from_env()?.mode != Mode::Native,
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
        command.envs(mode.map(|mode| (MODE, mode)));
        if let (Transport::Rsocket, Some(peer)) = (transport, self.peer)
            && Settings::from_env()?.networks.is_empty()
        {
            let bits = if peer.is_ipv4() { 32 } else { 128 };
            command.env(NETWORKS, format!("{peer}/{bits}"));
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
