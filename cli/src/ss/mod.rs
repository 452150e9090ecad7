//! `rsocket ss`: lists the listeners and connections of preloaded programs, and why any is on TCP.

mod filter;
mod kernel;
mod process;
pub mod snapshot;
mod view;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

use self::snapshot::Snapshot;
use self::view::View;
use crate::output;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "It shows your own processes, or for root everybody's.")]
pub struct Arguments {
    /// Print JSON instead of a table; with --watch, one object on each line
    #[arg(long)]
    json: bool,
    /// Show rates, again every so many seconds
    #[arg(long, short, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1", value_parser = seconds)]
    watch: Option<Duration>,
    /// Stop watching after so many reports
    #[arg(long, short, requires = "watch", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Accepts and ignores iproute2's `-t`, `-n`, `-p` and `-a`, which this command always implies.
    #[arg(short = 't', short_aliases = ['n', 'p', 'a'], hide = true, action = clap::ArgAction::Count)]
    ignored: u8,
    #[command(flatten)]
    filter: filter::Filter,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds @ 0.01..=86_400.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("use a number of seconds from 0.01 to 86400"),
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut snapshot = Snapshot::of_host()?;
    snapshot.warnings.iter().for_each(output::print_error);
    let Some(interval) = arguments.watch else {
        let view = View::new(&snapshot, &arguments.filter, None);
        output::print(match arguments.json {
            true => format!("{:#}\n", view.to_json()),
            false => view.to_table(),
        })?;
        if view.sockets.is_empty() && !arguments.json {
            output::print_error(why_empty(&snapshot));
        }
        return Ok(());
    };
    let is_terminal = io::stdout().is_terminal();
    let separator = if is_terminal { CLEAR_SCREEN } else { "\n" };
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        std::thread::sleep(interval);
        let previous = std::mem::replace(&mut snapshot, Snapshot::of_host()?);
        let view = View::new(&snapshot, &arguments.filter, Some(&previous));
        output::print(match arguments.json {
            true => format!("{}\n", view.to_json()),
            false => format!("{separator}{}", view.to_table()),
        })?;
    }
    Ok(())
}

fn why_empty(snapshot: &Snapshot) -> String {
    let causes = snapshot.sockets.iter().filter_map(|it| it.cause.as_ref());
    let codes = causes.map(|it| &it.code).sorted().dedup().join(", ");
    let all = output::plural(snapshot.sockets.len() as u64, "socket");
    match snapshot.sockets.len() {
        0 if rustix::process::geteuid().is_root() => "no preloaded program has a TCP socket".into(),
        0 => "no preloaded program of yours has a TCP socket; root can see other users'".into(),
        _ => format!("the filters pass none of {all}, whose reasons are: [{codes}]"),
    }
}
