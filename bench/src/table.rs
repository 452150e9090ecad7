//! The report as a table: a block of rows for each workload, a column for each transport.

use crate::metric::{Metric, Summary};
use crate::report::{Measurement, Path, Report};
use crate::transport::Transport;

/// Rows of cells. A row of one cell is a heading, which may be of any width.
type Rows = Vec<Vec<String>>;

pub fn render(report: &Report) -> String {
    let blocks = report
        .results
        .chunk_by(|a, b| (a.workload, a.parameters) == (b.workload, b.parameters));
    let rows: Rows = blocks.flat_map(block).collect();
    preamble(report) + &align(&rows)
}

fn preamble(report: &Report) -> String {
    let machine = &report.machine;
    let model = machine.cpu_model.as_deref().unwrap_or("unnamed processor");
    let (version, kernel) = (report.rsocket_version, &machine.kernel);
    let (server, client) = (machine.server_cpu, machine.client_cpu);
    let cpus = if machine.ends_share_a_cpu() {
        format!("Both ends on CPU {server}")
    } else {
        format!("Server on CPU {server}, client on CPU {client}")
    };
    let rounds = match report.rounds {
        1 => "One round on each transport".to_owned(),
        rounds => format!("Medians (lowest-highest) of {rounds} alternating rounds"),
    };
    let mut text = format!(
        "rsocket {version}, Linux {kernel}, {model}\n\
         {cpus}; CPU time is that of both together.\n{rounds}.\n"
    );
    for (name, value) in &report.settings {
        text += &format!("With {name}={}\n", value.escape_debug());
    }
    text
}

fn block(sides: &[Measurement]) -> Rows {
    let first = &sides[0];
    let mut rows = vec![
        vec![String::new()],
        vec![format!("{}: {}", first.workload, first.about)],
        row(sides, "", |side| {
            (side.transport.name().to_owned(), "gain".to_owned())
        }),
    ];
    for &metric in first.metrics.keys() {
        rows.push(row(sides, metric.presentation().label, |side| {
            let summary = side.metrics.get(&metric);
            let gain = summary.and_then(|summary| summary.gain_over_tcp);
            (
                summary.map_or_else(String::new, |summary| figure(metric, summary)),
                gain.map_or_else(String::new, |gain| format!("{}x", three_digits(gain))),
            )
        }));
    }
    rows.push(row(sides, "bytes on TCP", |side| {
        let alarm = match (side.transport, side.path) {
            (Transport::Rsocket, Path::Tcp) => "  STAYED ON TCP",
            (Transport::Rsocket, Path::Mixed) => "  PARTLY ON TCP",
            _ => "",
        };
        (side.tcp_share() + alarm, String::new())
    }));
    rows
}

/// `cells` gives a side's value and its gain. TCP has no column for the gain.
fn row(
    sides: &[Measurement],
    label: &str,
    cells: impl Fn(&Measurement) -> (String, String),
) -> Vec<String> {
    let mut row = vec![format!("  {label}")];
    for side in sides {
        let (value, gain) = cells(side);
        row.push(value);
        if side.transport != Transport::Tcp {
            row.push(gain);
        }
    }
    row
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

fn three_digits(value: f64) -> String {
    let decimals = match value {
        99.95.. => 0,
        9.995.. => 1,
        _ => 2,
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
    use crate::report::tests::example;

    #[test]
    fn the_table_has_medians_spreads_gains_and_the_path() {
        let expected = "\
rsocket 0.1.0, Linux 6.1.0, Some CPU
Server on CPU 0, client on CPU 1; CPU time is that of both together.
Medians (lowest-highest) of 2 alternating rounds.
With RSOCKET_UPGRADE=eager

ping-pong: 64-byte messages, one at a time
                  TCP                  rsocket              gain
  round trip p50  20.0 us (18.0-22.0)  0.80 us (0.70-0.90)  25.0x
  bytes on TCP    100%                 0.25%
";
        assert_eq!(render(&example(25)), expected);
    }

    #[test]
    fn staying_on_tcp_shows_in_the_table_itself() {
        assert!(render(&example(10_000)).ends_with("100%  STAYED ON TCP\n"));
    }

    #[test]
    fn rounding_never_adds_a_digit() {
        let shown = [0.678, 9.994, 9.996, 99.96, 1234.5678].map(three_digits);
        assert_eq!(shown, ["0.68", "9.99", "10.0", "100", "1235"]);
    }
}
