//! `redis-benchmark` against `redis-server`: many connections in two event loops.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Kind, Outcome, Parameters, Program, Setup, Work, Workload};
use crate::metric::Metric;

const SERVER: Program = Program {
    name: "redis-server",
    debian_package: "redis-server",
};
const CLIENT: Program = Program {
    name: "redis-benchmark",
    debian_package: "redis-tools",
};
const CLIENTS: usize = 50;

/// `redis-benchmark` runs for a count, not a time. Both transports get the same count, which
/// keeps a fast one busy for about the time asked.
const REQUESTS_PER_SECOND_ASKED: f64 = 400_000.0;

pub static WORKLOAD: Workload = Workload {
    name: "redis",
    about: "redis-benchmark -t get -c 50",
    parameters: Parameters {
        message_bytes: None,
        connections: CLIENTS,
    },
    kind: Kind::External,
    needs: &[SERVER, CLIENT],
    server,
    client: |setup| {
        let (port, requests) = (setup.address.port(), requests(setup));
        CLIENT.command(&format!(
            "-h 127.0.0.1 -p {port} -t get -c {CLIENTS} -n {requests} --csv"
        ))
    },
    read_outcome,
};

fn server(setup: &Setup) -> Command {
    let port = setup.address.port();
    let mut command = SERVER.command(&format!("--bind 127.0.0.1 --port {port} --appendonly no"));
    // Nothing is saved, and no dump in the caller's folder is loaded.
    command.args(["--save", ""]).current_dir("/");
    command
}

fn requests(setup: &Setup) -> u64 {
    (setup.duration.as_secs_f64() * REQUESTS_PER_SECOND_ASKED).round() as u64
}

fn read_outcome(output: &str, setup: &Setup) -> Result<Outcome> {
    let rate = request_rate(output).context("redis-benchmark printed no rate for GET")?;
    let statistics =
        statistics(setup.address.port()).context("cannot ask redis-server for its counts")?;
    Ok(Outcome {
        figures: vec![(Metric::RequestRate, rate)],
        work: Work::Requests(requests(setup)),
        payload_bytes: bytes_moved(&statistics).context("redis-server gave no byte counts")?,
        tcp_bytes: None,
        device: None,
        providers: BTreeSet::new(),
    })
}

fn request_rate(csv: &str) -> Option<f64> {
    let row = csv.lines().find_map(|row| row.strip_prefix("\"GET\","))?;
    row.split(',').next()?.trim_matches('"').parse().ok()
}

fn statistics(port: u16) -> std::io::Result<String> {
    let limit = Duration::from_secs(10);
    let mut server = TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), limit)?;
    server.set_read_timeout(Some(limit))?;
    server.write_all(b"INFO stats\r\nQUIT\r\n")?;
    let mut reply = String::new();
    server.read_to_string(&mut reply)?;
    Ok(reply)
}

fn bytes_moved(statistics: &str) -> Option<u64> {
    let count = |label| -> Option<u64> {
        let mut lines = statistics.lines();
        lines
            .find_map(|line| line.strip_prefix(label))?
            .parse()
            .ok()
    };
    Some(count("total_net_input_bytes:")? + count("total_net_output_bytes:")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_read_with_or_without_latency_columns() {
        let csv = "\"test\",\"rps\",\"avg_latency_ms\"\n\"GET\",\"41152.26\",\"0.625\"\n";
        assert_eq!(request_rate(csv), Some(41_152.26));
        assert_eq!(request_rate("\"GET\",\"5.50\"\n"), Some(5.5));
        assert_eq!(request_rate("\"test\",\"rps\"\n"), None);
    }

    #[test]
    fn both_directions_are_counted() {
        let reply = "$99\r\n# Stats\r\ntotal_net_input_bytes:3600\r\n\
                     total_net_output_bytes:500\r\ntotal_net_repl_input_bytes:7\r\n";
        assert_eq!(bytes_moved(reply), Some(4100));
        assert_eq!(bytes_moved("-ERR unknown command\r\n"), None);
    }
}
