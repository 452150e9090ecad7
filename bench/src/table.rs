//! Formats the report as text: a preamble, and then a table for each case.

use comfy_table::{Table, presets};
use itertools::Itertools;

use crate::measurement::{Measurement, metrics_of};
use crate::metric::{Metric, Summary};
use crate::report::Report;
use crate::transport::Transport;

const UNNAMED: &str = "unnamed processor";
const ON_TCP: &str = "  bytes on TCP";

pub fn render(report: &Report) -> String {
    let case = |result: &Measurement| (result.workload, result.parameters);
    let cases = report.results.chunk_by(|a, b| case(a) == case(b));
    preamble(report) + &cases.map(render_case).join("")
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

fn render_case(results: &[Measurement]) -> String {
    let mut heading = format!("{}: {}", results[0].workload, results[0].about);
    heading += &results[0].parameters.in_brackets();
    if let Some(device) = results.iter().find_map(|result| result.device.as_ref()) {
        heading += &format!(", on {device}");
    }
    for result in results.iter().filter(|it| !it.providers.is_empty()) {
        let providers = result.providers.iter().join(" and ");
        heading += &format!("; {} on {providers}", result.transport.name());
    }
    let mut table = Table::new();
    match results {
        [tcp, other] if tcp.transport == Transport::Tcp => side_by_side(&mut table, tcp, other),
        _ => row_per_transport(&mut table, results),
    }
    for column in table.load_style(presets::NOTHING).column_iter_mut() {
        column.set_padding((0, 2));
    }
    format!("\n{heading}\n{}\n", table.trim_fmt())
}

fn side_by_side(table: &mut Table, tcp: &Measurement, other: &Measurement) {
    table.add_row(["", tcp.transport.name(), other.transport.name(), "gain"]);
    for (&metric, summary) in &other.metrics {
        let baseline = tcp.metrics.get(&metric).map(|tcp| figure(metric, tcp));
        table.add_row([
            format!("  {}", metric.info().label),
            baseline.unwrap_or_default(),
            figure(metric, summary),
            ratio(summary, Transport::Tcp),
        ]);
    }
    if let (Some(baseline), Some(share)) = (on_tcp(tcp), on_tcp(other)) {
        table.add_row([ON_TCP, &baseline, &share]);
    }
}

/// The layout for many transports, whose columns and ratios would not fit a terminal.
fn row_per_transport(table: &mut Table, results: &[Measurement]) {
    let name = |result: &Measurement| format!("    {}", result.transport.name());
    for metric in metrics_of(results) {
        let summaries = results.iter().filter_map(|it| it.metrics.get(&metric));
        let baselines = summaries.flat_map(|summary| summary.gains.keys().copied());
        let baselines = baselines.sorted().dedup().collect_vec();
        let mut titles = vec![format!("  {}", metric.info().label), String::new()];
        titles.extend(baselines.iter().map(|it| format!("over {}", it.name())));
        table.add_row(titles);
        table.add_rows(results.iter().filter_map(|result| {
            let summary = result.metrics.get(&metric)?;
            let mut row = vec![name(result), figure(metric, summary)];
            row.extend(baselines.iter().map(|&baseline| ratio(summary, baseline)));
            Some(row)
        }));
    }
    if results.iter().any(|result| result.traffic.is_some()) {
        let row = |result| Some([name(result), on_tcp(result)?]);
        table.add_row([ON_TCP]);
        table.add_rows(results.iter().filter_map(row));
    }
}

fn on_tcp(result: &Measurement) -> Option<String> {
    let share = result.traffic.as_ref()?.tcp_share();
    let label = result.wrong_path().map(|label| format!("  {label}"));
    Some(share + &label.unwrap_or_default())
}

fn ratio(summary: &Summary, baseline: Transport) -> String {
    let gain = summary.gains.get(&baseline);
    gain.map_or_else(String::new, |&gain| format!("{}x", three_digits(gain)))
}

fn figure(metric: Metric, summary: &Summary) -> String {
    let (unit, scale) = (metric.info().unit, metric.info().scale);
    let [median, min, max] =
        [summary.median, summary.min, summary.max].map(|value| three_digits(value / scale));
    match summary.rounds.len() {
        1 => format!("{median} {unit}"),
        _ => format!("{median} {unit} ({min}-{max})"),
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
        Measurement::add_gains(&mut report.results);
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
        Measurement::add_gains(&mut report.results);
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
