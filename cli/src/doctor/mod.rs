//! `rsocket doctor`: checks and tries what acceleration depends on, and gives a fix for each problem.

mod finding;
mod host;
mod nics;
mod probe;
mod services;
mod transfers;

use anyhow::Result;

use self::finding::Findings;
pub use self::probe::Probe;
use crate::settings::SettingFlags;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 1 if there is a problem. To test the path between two \
    hosts, run `rsocket doctor --listen` on one and `rsocket doctor ITS_ADDRESS` on the other, each \
    with the settings that its programs will have."
)]
pub struct Arguments {
    /// Also test the path to this host, where `rsocket doctor --listen` is waiting
    #[arg(value_name = "HOST[:PORT]")]
    peer: Option<String>,
    /// Wait for one other host's doctor, and test the path with it
    #[arg(long, value_name = "ADDRESS[:PORT]", num_args = 0..=1, default_missing_value = "", conflicts_with = "peer")]
    listen: Option<String>,
    /// Also check this systemd service, though it does not preload the library yet
    #[arg(long, value_name = "NAME")]
    service: Vec<String>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: SettingFlags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.flags.export();
    let mut all = Findings::default();
    all.is_json = arguments.json;
    let findings = &mut all;
    host::check_system(findings);
    let library = host::check_library(findings);
    let settings = host::check_settings(findings);
    host::check_permissions(findings);
    let nics = nics::check(findings, &settings);
    host::check_limits(findings, &settings, !nics.is_empty());
    services::check(findings, &arguments.service);
    if let Some(library) = &library {
        transfers::on_this_host(findings, library, &settings, &nics);
        if let Some(peer) = &arguments.peer {
            transfers::connect_to_peer(findings, library, &settings, peer);
        } else if let Some(address) = &arguments.listen {
            transfers::wait_for_peer(findings, library, address);
        }
    }
    all.finish()
}
