//! The `nginx` workload: `wrk` fetches one file, on connections that are kept alive.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::definition::{Parameters, Programs, Server, Setup, Workload};
use super::external::{Executable, number_after, whole_seconds};
use crate::metric::Metric;
use crate::sample::{Sample, Work};

const NGINX: Executable = Executable("nginx", "nginx");
const WRK: Executable = Executable("wrk", "wrk");

/// No worker processes, which could outlive the master. Paths are relative to the case's folder.
const CONFIGURATION: &str = "
daemon off;
master_process off;
pid pid;
events { worker_connections 10000; }
http {
    access_log off;
    keepalive_requests 1000000000;
    open_file_cache max=16;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server { listen 127.0.0.1:PORT backlog=4096; root .; }
}";

pub static WORKLOAD: Workload = Workload {
    cases: &[Parameters::of_size(1 << 10).times(64)],
    sizes: Some(1..=16 << 20),
    connections: Some(1..=9000),
    ..Workload::new("nginx", "wrk against nginx, one file", PROGRAMS)
};

const PROGRAMS: Programs = Programs {
    needs: &[NGINX, WRK],
    prepare: Some(|setup| {
        let contents = vec![b'x'; setup.parameters.size()];
        Ok(fs::write(setup.folder.join("file"), contents)?)
    }),
    server: Some(Server::new(server)),
    client,
    parse_output: |output, setup| parse_output(output, setup.address.port()),
};

fn server(setup: &Setup) -> Command {
    let configuration = CONFIGURATION.replace("PORT", &setup.address.port().to_string());
    // If this fails, nginx says that it cannot open the file.
    let _ = fs::write(setup.folder.join("nginx.conf"), configuration);
    let mut command = NGINX.command("-e stderr -c nginx.conf -p");
    command.arg(&setup.folder);
    command
}

fn client(setup: &Setup) -> Command {
    let (port, seconds) = (setup.address.port(), whole_seconds(setup.duration));
    let connections = setup.parameters.connections;
    WRK.command(&format!(
        "-t 1 -c {connections} -d {seconds} http://127.0.0.1:{port}/file"
    ))
}

fn parse_output(output: &str, port: u16) -> Result<Sample> {
    let is_error = |line: &&str| line.contains("Socket errors") || line.contains("Non-2xx");
    if let Some(error) = output.lines().find(is_error) {
        bail!("wrk reported: {}", error.trim());
    }
    let (requests, read) = totals(output).context("wrk printed no totals")?;
    let request = format!("GET /file HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n");
    let figures = vec![(Metric::RequestRate, number_after(output, "Requests/sec:")?)];
    let bytes = read + requests * request.len() as u64;
    Ok(Sample::new(figures, Work::Requests(requests), Some(bytes)))
}

/// The requests and the bytes in a line like "9 requests in 1.00s, 2.50KB read".
fn totals(output: &str) -> Option<(u64, u64)> {
    let mut lines = output.lines();
    let (requests, rest) = lines.find_map(|line| line.split_once(" requests in "))?;
    let amount = rest.split_once(", ")?.1.strip_suffix("B read")?;
    let number = amount.trim_end_matches(char::is_alphabetic);
    let mut prefixes = ["", "K", "M", "G", "T"].into_iter();
    let power = prefixes.position(|prefix| prefix == &amount[number.len()..])?;
    let bytes = number.parse::<f64>().ok()? * 1024f64.powi(power as i32);
    Some((requests.trim().parse().ok()?, bytes as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUT: &str = "  10 requests in 1.10s, 2.50KB read\nRequests/sec:      9.09\n";

    #[test]
    fn requests_and_replies_both_count_as_bytes() {
        let figures = vec![(Metric::RequestRate, 9.09)];
        let expected = Sample::new(figures, Work::Requests(10), Some(2560 + 10 * 42));
        assert_eq!(parse_output(OUTPUT, 80).unwrap(), expected);
    }

    #[test]
    fn a_failed_request_fails_the_round() {
        let error = parse_output(&format!("{OUTPUT}  Non-2xx or 3xx responses: 1\n"), 80);
        let expected = "wrk reported: Non-2xx or 3xx responses: 1";
        assert_eq!(error.unwrap_err().to_string(), expected);
    }
}
