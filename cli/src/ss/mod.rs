//! `rsocket ss`: each preloaded listener and connection, and why any is on TCP.

mod filter;
mod kernel;
mod process;
pub mod survey;
mod view;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::output;
use survey::Survey;
use view::{Earlier, View};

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
    /// These are what it always does, and are taken because fingers type them.
    #[arg(short = 't', short_aliases = ['n', 'p', 'a'], hide = true, action = clap::ArgAction::Count)]
    habits: u8,
    #[command(flatten)]
    filter: filter::Filter,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("use a number of seconds from 0.01 to 86400")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut survey = Survey::of_host()?;
    survey.warnings.iter().for_each(output::complain);
    let Some(interval) = arguments.watch else {
        let view = View::new(&survey, &arguments.filter, None);
        output::print(match arguments.json {
            true => format!("{:#}\n", view.to_json()),
            false => view.to_table(),
        })?;
        if survey.sockets.is_empty() && !arguments.json {
            output::complain(match rustix::process::geteuid().is_root() {
                true => "no preloaded program has a TCP socket",
                false => {
                    "no preloaded program of yours has a TCP socket; root can see other users'"
                }
            });
        }
        if view.is_empty() && !survey.sockets.is_empty() && !arguments.json {
            let codes = survey
                .sockets
                .iter()
                .filter_map(|socket| Some(&*socket.cause.as_ref()?.code));
            let codes = Vec::from_iter(BTreeSet::from_iter(codes)).join(", ");
            let all = output::plural(survey.sockets.len() as u64, "socket");
            output::complain(format_args!(
                "the filters pass none of {all}, whose reasons are: [{codes}]"
            ));
        }
        return Ok(());
    };
    let separator = if io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        "\n"
    };
    let mut taken = Instant::now();
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        std::thread::sleep(interval);
        let before = std::mem::replace(&mut survey, Survey::of_host()?);
        let earlier = Earlier::new(
            &before,
            std::mem::replace(&mut taken, Instant::now()).elapsed(),
        );
        let view = View::new(&survey, &arguments.filter, Some(earlier));
        output::print(match arguments.json {
            true => format!("{}\n", view.to_json()),
            false => format!("{separator}{}", view.to_table()),
        })?;
    }
    Ok(())
}
