//! The report as a table: a block of rows for each case.

use std::collections::BTreeSet;

use crate::measurement::Measurement;
use crate::metric::{Metric, Summary};
use crate::report::Report;
use crate::transport::Transport;

/// Rows of cells. A row of one cell is a heading, which may be of any width.
type Rows = Vec<Vec<String>>;

const UNNAMED: &str = "unnamed processor";
const ON_TCP: &str = "  bytes on TCP";

pub fn render(report: &Report) -> String {
    let blocks = report
        .results
        .chunk_by(|a, b| (a.workload, a.parameters) == (b.workload, b.parameters));
    preamble(report) + &String::from_iter(blocks.map(|sides| align(&block(sides))))
}

fn preamble(report: &Report) -> String {
    let machine = &report.machine;
    let model = machine.cpu_model.as_deref().unwrap_or(UNNAMED);
    let (version, kernel) = (report.rsocket_version, &machine.kernel);
    let (server, client) = (machine.server_cpu, machine.client_cpu);
    let cpus = if report.ends_share_a_cpu() {
        format!("Both ends on CPU {server}")
    } else {
        format!("Server on CPU {server}, client on CPU {client}")
    };
    let rounds = match report.rounds {
        1 => "One round on each transport".to_owned(),
        rounds => format!("Medians (lowest-highest) of {rounds} alternating rounds"),
    };
    let mut text = format!("rsocket {version}, Linux {kernel}, {model}\n");
    if let Some(server) = &report.server {
        let model = server.cpu_model.as_deref().unwrap_or(UNNAMED);
        let (address, version, kernel) = (server.address, &server.rsocket_version, &server.kernel);
        text += &format!("Server at {address}: rsocket {version}, Linux {kernel}, {model}\n");
    }
    text += &format!("{cpus}; CPU time is that of both together.\n{rounds}.\n");
    for (name, value) in &report.settings {
        text += &format!("With {name}={}\n", value.escape_debug());
    }
    for (name, value) in report.server.iter().flat_map(|server| &server.settings) {
        text += &format!("With {name}={} on the server\n", value.escape_debug());
    }
    text
}

fn block(sides: &[Measurement]) -> Rows {
    let mut heading = format!("{}: {}", sides[0].workload, sides[0].about);
    heading += &sides[0].parameters.in_brackets();
    if let Some(device) = sides.iter().find_map(|side| side.device.as_ref()) {
        heading += &format!(", on {device}");
    }
    for side in sides.iter().filter(|side| !side.providers.is_empty()) {
        let providers = Vec::from_iter(side.providers.iter().cloned()).join(" and ");
        heading += &format!("; {} on {providers}", side.transport.name());
    }
    let mut rows = vec![vec![String::new()], vec![heading]];
    rows.extend(match sides {
        [tcp, other] if tcp.transport == Transport::Tcp => side_by_side(tcp, other),
        _ => one_below_another(sides),
    });
    rows
}

fn side_by_side(tcp: &Measurement, other: &Measurement) -> Rows {
    let titles = ["", tcp.transport.name(), other.transport.name(), "gain"];
    let mut rows = vec![titles.map(str::to_owned).to_vec()];
    for (&metric, summary) in &other.metrics {
        rows.push(vec![
            format!("  {}", metric.presentation().label),
            tcp.metrics
                .get(&metric)
                .map_or_else(String::new, |tcp| figure(metric, tcp)),
            figure(metric, summary),
            ratio(summary, Transport::Tcp),
        ]);
    }
    if let (Some(baseline), Some(share)) = (on_tcp(tcp), on_tcp(other)) {
        rows.push(vec![ON_TCP.to_owned(), baseline, share]);
    }
    rows
}

/// A column for each transport and its ratios would not fit a terminal.
fn one_below_another(sides: &[Measurement]) -> Rows {
    let name = |side: &Measurement| format!("    {}", side.transport.name());
    let mut rows = Rows::new();
    for metric in BTreeSet::from_iter(sides.iter().flat_map(|side| side.metrics.keys().copied())) {
        let summaries = || {
            sides
                .iter()
                .filter_map(|side| Some((side, side.metrics.get(&metric)?)))
        };
        let columns =
            BTreeSet::from_iter(summaries().flat_map(|(_, summary)| summary.gains.keys()));
        let mut titles = vec![format!("  {}", metric.presentation().label), String::new()];
        titles.extend(
            columns
                .iter()
                .map(|baseline| format!("over {}", baseline.name())),
        );
        rows.push(titles);
        rows.extend(summaries().map(|(side, summary)| {
            let mut row = vec![name(side), figure(metric, summary)];
            row.extend(columns.iter().map(|&&baseline| ratio(summary, baseline)));
            row
        }));
    }
    let shares: Rows = sides
        .iter()
        .filter_map(|side| Some(vec![name(side), on_tcp(side)?]))
        .collect();
    if !shares.is_empty() {
        rows.push(vec![ON_TCP.to_owned()]);
    }
    [rows, shares].concat()
}

fn on_tcp(side: &Measurement) -> Option<String> {
    let share = side.route.as_ref()?.tcp_share();
    Some(match side.alarm() {
        Some(alarm) => format!("{share}  {alarm}"),
        None => share,
    })
}

fn ratio(summary: &Summary, baseline: Transport) -> String {
    let gain = summary.gains.get(&baseline);
    gain.map_or_else(String::new, |&gain| format!("{}x", three_digits(gain)))
}

fn figure(metric: Metric, summary: &Summary) -> String {
    let shown = metric.presentation();
    let [median, min, max] =
        [summary.median, summary.min, summary.max].map(|value| three_digits(value / shown.scale));
    match summary.rounds.len() {
        1 => format!("{median} {}", shown.unit),
        _ => format!("{median} {} ({min}-{max})", shown.unit),
    }
}

pub fn three_digits(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        0.0995.. => 2,
        _ => 4,
    };
    format!("{value:.decimals$}")
}

fn align(rows: &Rows) -> String {
    let width = |column: usize| {
        let cells = rows.iter().filter(|row| row.len() > 1);
        cells
            .filter_map(|row| row.get(column).map(String::len))
            .max()
    };
    let line = |row: &Vec<String>| {
        let cells = row.iter().enumerate();
        let padded: Vec<_> = cells
            .map(|(column, cell)| format!("{cell:0$}", width(column).unwrap_or(0)))
            .collect();
        padded.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measurement::tests::measurement;
    use crate::report::tests::example;

    #[test]
    fn the_table_has_medians_spreads_gains_and_the_path() {
        let expected = "\
rsocket 0.1.0, Linux 6.1.0, Some CPU
Server on CPU 0, client on CPU 1; CPU time is that of both together.
Medians (lowest-highest) of 2 alternating rounds.
With RSOCKET_UPGRADE=eager

ping-pong: messages there and back, one at a time (64 B)
                  TCP                  rsocket              gain
  round trip p50  20.0 us (18.0-22.0)  0.80 us (0.70-0.90)  25.0x
  bytes on TCP    100%                 0.25%
";
        assert_eq!(render(&example(25)), expected);
    }

    #[test]
    fn more_transports_get_a_row_each_and_both_ratios() {
        let mut report = example(0);
        report.results = vec![
            measurement(Transport::Tcp, &[(1e3, 10_000)]),
            measurement(Transport::Rsocket, &[(1e3, 10_000)]),
            measurement(Transport::Native, &[(2e3, 0)]),
            measurement(Transport::Librdmacm, &[(4e3, 0)]),
        ];
        Measurement::compare(&mut report.results);
        let expected = "
  round trip p50                       over TCP  over librdmacm
    TCP           1.00 us
    rsocket       1.00 us              1.00x
    native        2.00 us              0.50x     2.00x
    librdmacm     4.00 us              0.25x
  bytes on TCP
    TCP           100%
    rsocket       100%  STAYED ON TCP
    native        under 0.01%
    librdmacm     under 0.01%
";
        let table = render(&report);
        assert!(table.ends_with(expected), "{table}");
    }

    #[test]
    fn the_direct_api_has_its_provider_and_its_ratios_to_the_preload() {
        let mut report = example(0);
        report.results = vec![
            measurement(Transport::Rsocket, &[(3e3, 0)]),
            measurement(Transport::Native, &[(2e3, 0)]),
            measurement(Transport::Direct, &[(1e3, 0)]),
        ];
        Measurement::compare(&mut report.results);
        let expected = "
ping-pong: messages there and back, one at a time (64 B); direct on shm
  round trip p50               over rsocket  over native
    rsocket       3.00 us
    native        2.00 us
    direct        1.00 us      3.00x         2.00x
";
        let table = render(&report);
        assert!(table.contains(expected), "{table}");
    }

    #[test]
    fn staying_on_tcp_shows_in_the_table_itself() {
        assert!(render(&example(10_000)).ends_with("100%  STAYED ON TCP\n"));
    }

    #[test]
    fn rounding_never_adds_a_digit() {
        let shown = [0.0812, 0.678, 9.994, 9.996, 99.96, 1234.5678].map(three_digits);
        assert_eq!(shown, ["0.0812", "0.68", "9.99", "10.0", "100", "1235"]);
    }
}
