//! The flags of `rsocket bench`. They are a stable interface: none may be removed or renamed.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use rsocket_core::config::settings;

use crate::transport::Transport;
use crate::workload::{self, Workload};

/// The flags that conflict with `--server`, because the client half decides them.
const CLIENT_FLAGS: [&str; 13] = [
    "workloads",
    "all",
    "transports",
    "sizes",
    "sweep",
    "connections",
    "one_core",
    "save",
    "rounds",
    "duration",
    "upgrade_wait",
    "json",
    "client",
];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("half").args(["server", "client"]))]
pub struct Options {
    /// What to measure [default: ping-pong stream]
    #[arg(value_name = "WORKLOAD", value_parser = workload_parser())]
    pub(crate) workloads: Vec<&'static Workload>,

    /// Run every workload whose programs are installed, in all its cases and beside its peers
    #[arg(long, conflicts_with = "workloads")]
    pub(crate) all: bool,

    /// What to compare [default: tcp,rsocket, or for tokio tcp,direct; with --client, all that work]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub(crate) transports: Vec<Transport>,

    /// Sizes of a message, such as 64,4K,1M
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = settings::size)]
    pub(crate) sizes: Vec<usize>,

    /// Sizes from 16 bytes to 1 MiB
    #[arg(long, conflicts_with = "sizes")]
    pub(crate) sweep: bool,

    /// Numbers of parallel streams or clients
    #[arg(long, short = 'P', value_name = "LIST", value_delimiter = ',')]
    pub(crate) connections: Vec<usize>,

    /// Run both ends on one core
    #[arg(long, conflicts_with = "client")]
    pub(crate) one_core: bool,

    /// Rounds of each workload on each transport
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(crate) rounds: u32,

    /// Length of one round; most real programs round it up to whole seconds
    #[arg(long = "seconds", value_name = "SECONDS", default_value = "0.7")]
    #[arg(value_parser = parse_seconds, allow_negative_numbers = true)]
    pub(crate) duration: Duration,

    /// Print JSON in place of the table
    #[arg(long)]
    pub(crate) json: bool,

    /// Also write the table, the JSON and SVG plots into FOLDER, which must be new or empty
    #[arg(long, value_name = "FOLDER")]
    pub(crate) save: Option<PathBuf>,

    /// Be the server half: wait for clients on other hosts, one at a time
    #[arg(long, conflicts_with_all = CLIENT_FLAGS)]
    pub server: bool,

    /// End the server half after one client
    #[arg(long, requires = "half", conflicts_with = "client")]
    pub(crate) once: bool,

    /// Be the client half: measure against the server half on HOST
    #[arg(long, value_name = "HOST")]
    pub(crate) client: Option<String>,

    /// The server half's TCP port; with 0 it picks a free one
    #[arg(long, default_value_t = 18530, requires = "half")]
    pub(crate) port: u16,

    /// The address to listen on [default: 127.0.0.1; with --server, all]
    #[arg(long, value_name = "ADDRESS", conflicts_with = "client")]
    pub(crate) bind: Option<IpAddr>,

    /// With --client or --bind, how long a round of rsocket may take to leave TCP
    #[arg(long, value_name = "SECONDS", default_value = "20")]
    #[arg(value_parser = parse_seconds, allow_negative_numbers = true)]
    pub(crate) upgrade_wait: Duration,

    /// librdmacm's librspreload.so, if it is not in a usual place
    #[arg(long, value_name = "FILE")]
    pub(crate) librdmacm: Option<PathBuf>,
}

impl Options {
    pub(crate) fn leaves_loopback(&self) -> bool {
        self.client.is_some() || self.bind.is_some()
    }
}

fn workload_parser() -> impl TypedValueParser<Value = &'static Workload> {
    let choices = workload::ALL.map(|known| PossibleValue::new(known.name).help(known.about));
    PossibleValuesParser::new(choices)
        .try_map(|name| workload::named(&name).ok_or("no such workload"))
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse() {
        Ok(seconds @ 0.01..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds from 0.01 to 3600"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_may_be_fractions() {
        assert_eq!(parse_seconds("0.25"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_seconds("3"), Ok(Duration::from_secs(3)));
    }

    #[test]
    fn seconds_outside_the_range_are_refused() {
        for text in ["", "0", "-1", "3601", "NaN", "inf", "1s"] {
            assert!(parse_seconds(text).is_err(), "{text:?}");
        }
    }
}
