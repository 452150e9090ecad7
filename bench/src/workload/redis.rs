//! The `redis` workload: `redis-benchmark` against `redis-server`, an event loop at each end.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::definition::{Parameters, Programs, Server, Setup, Workload};
use super::external::{Executable, number_after};
use crate::metric::Metric;
use crate::sample::{Sample, Work};
use crate::transport::Transport::{ClientOnly, Rsocket, ServerOnly, Tcp, Unix};

const SERVER: Executable = Executable("redis-server", "redis-server");
const CLIENT: Executable = Executable("redis-benchmark", "redis-tools");
const ONE: Parameters = Parameters::ONE_CONNECTION;

/// `redis-benchmark` runs for a count, not a time. Every transport gets the same count, which
/// keeps a fast one busy for about the time asked, unless that leaves too few for each client.
const REQUESTS_PER_SECOND_ASKED: usize = 400_000;
const EACH_PER_SECOND_ASKED: usize = 1200;

pub static WORKLOAD: Workload = Workload {
    cases: &[ONE.times(50), ONE, ONE.times(3000)],
    // redis-server accepts 10,000 clients by default.
    connections: Some(1..=9000),
    transports: &[Tcp, Rsocket, Unix, ClientOnly, ServerOnly],
    ..Workload::new("redis", "redis-benchmark -t get", PROGRAMS)
};

const PROGRAMS: Programs = Programs {
    needs: &[SERVER, CLIENT],
    // The folder starts empty, and is only for the Unix socket.
    prepare: Some(|_| Ok(())),
    server: Some(Server::new(server)),
    client,
    parse_output,
};

fn server(setup: &Setup) -> Command {
    let port = setup.address.port();
    let mut command = SERVER.command(&format!(
        "--bind 127.0.0.1 --port {port} --tcp-backlog 4096 --unixsocket socket --appendonly no"
    ));
    command.args(["--save", ""]).current_dir(&setup.folder);
    command
}

fn client(setup: &Setup) -> Command {
    let server = match setup.transport {
        Unix => "-s socket".to_owned(),
        _ => format!("-h 127.0.0.1 -p {}", setup.address.port()),
    };
    let (clients, requests) = (setup.parameters.connections, requests(setup));
    let mut command = CLIENT.command(&format!("{server} -t get -c {clients} -n {requests} --csv"));
    command.current_dir(&setup.folder);
    command
}

fn requests(setup: &Setup) -> u64 {
    let rate = REQUESTS_PER_SECOND_ASKED.max(EACH_PER_SECOND_ASKED * setup.parameters.connections);
    (setup.duration.as_secs_f64() * rate as f64).round() as u64
}

fn parse_output(output: &str, setup: &Setup) -> Result<Sample> {
    let rate = request_rate(output).context("redis-benchmark printed no rate for GET")?;
    let statistics =
        statistics(setup.address.port()).context("cannot ask redis-server for its counts")?;
    let bytes = bytes_moved(&statistics).context("redis-server gave no byte counts")?;
    let (figures, count) = (vec![(Metric::RequestRate, rate)], requests(setup));
    Ok(Sample::new(figures, Work::Requests(count), Some(bytes)))
}

fn request_rate(csv: &str) -> Option<f64> {
    let row = csv.lines().find_map(|row| row.strip_prefix("\"GET\","))?;
    row.split(',').next()?.trim_matches('"').parse().ok()
}

fn statistics(port: u16) -> std::io::Result<String> {
    let timeout = Duration::from_secs(10);
    let mut server = TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), timeout)?;
    server.set_read_timeout(Some(timeout))?;
    server.write_all(b"INFO stats\r\nQUIT\r\n")?;
    let mut reply = String::new();
    server.read_to_string(&mut reply)?;
    Ok(reply)
}

fn bytes_moved(statistics: &str) -> Option<u64> {
    let count = |label| number_after::<u64>(statistics, label).ok();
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
