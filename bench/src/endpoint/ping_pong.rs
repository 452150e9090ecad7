//! One message out, the same message back, each round trip timed.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::pattern::Pattern;
use super::{Plan, Tally, WARM_UP_DIVISOR, read_message};
use crate::metric::Metric;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
}

impl Timing {
    pub fn figures(&self) -> Vec<(Metric, f64)> {
        vec![
            (Metric::RoundTripP50, self.p50_ns as f64),
            (Metric::RoundTripP99, self.p99_ns as f64),
            (Metric::RoundTripP999, self.p999_ns as f64),
        ]
    }
}

pub fn serve(mut socket: impl Read + Write, size: usize) -> Result<()> {
    let mut message = vec![0; size];
    while read_message(&mut socket, &mut message)? {
        socket.write_all(&message).context("cannot send")?;
    }
    Ok(())
}

pub fn drive(socket: impl Read + Write, size: usize, plan: &Plan) -> Result<Tally<Timing>> {
    let mut client = Client {
        socket,
        pattern: Pattern::new(size),
        echo: vec![0; size],
        messages: 0,
    };
    let bytes_in = |messages: u64| 2 * messages * size as u64;
    let tcp_before = plan.settle(|slice| Ok(bytes_in(client.exchange_for(slice)?.len())))?;
    let uncounted = client.messages;
    client.exchange_for(plan.duration / WARM_UP_DIVISOR)?;
    let times = client.exchange_for(plan.duration)?;
    let messages = client.messages - uncounted;
    Ok(Tally {
        timing: percentiles(&times),
        messages,
        payload_bytes: bytes_in(messages),
        tcp_bytes: plan.lane.bytes()?.saturating_sub(tcp_before),
        device: None,
        providers: BTreeSet::new(),
    })
}

struct Client<Socket> {
    socket: Socket,
    pattern: Pattern,
    echo: Vec<u8>,
    messages: u64,
}

impl<Socket: Read + Write> Client<Socket> {
    fn exchange_for(&mut self, duration: Duration) -> Result<Histogram<u64>> {
        let mut times = histogram()?;
        let deadline = Instant::now() + duration;
        loop {
            let number = self.messages;
            let message = self.pattern.message(number);
            let sent = Instant::now();
            self.socket.write_all(message).context("cannot send")?;
            let echoed = self.socket.read_exact(&mut self.echo);
            let received = Instant::now();
            echoed.context("cannot receive")?;
            ensure!(self.echo == message, "message {number} came back damaged");
            times.saturating_record((received - sent).as_nanos() as u64);
            self.messages += 1;
            if received >= deadline {
                return Ok(times);
            }
        }
    }
}

/// Nanoseconds up to a minute, to three digits. With fixed bounds, recording never allocates.
pub fn histogram() -> Result<Histogram<u64>> {
    Ok(Histogram::new_with_max(60_000_000_000, 3)?)
}

pub fn percentiles(times: &Histogram<u64>) -> Timing {
    Timing {
        p50_ns: times.value_at_quantile(0.5),
        p99_ns: times.value_at_quantile(0.99),
        p999_ns: times.value_at_quantile(0.999),
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::endpoint::tests::{brief_plan, socket_pair};

    #[test]
    fn percentiles_are_those_of_the_recorded_times() {
        let mut times = histogram().unwrap();
        (1..=2000).for_each(|time| times.saturating_record(time));
        let expected = Timing {
            p50_ns: 1000,
            p99_ns: 1980,
            p999_ns: 1998,
        };
        assert_eq!(percentiles(&times), expected);
    }

    #[test]
    fn the_program_and_the_kernel_count_the_same_bytes() {
        let (client, server) = socket_pair();
        let server = thread::spawn(|| serve(server, 64));
        let plan = brief_plan(&client);
        let tally = drive(client, 64, &plan).unwrap();
        server.join().unwrap().unwrap();
        assert_eq!(tally.payload_bytes, tally.messages * 128);
        assert_eq!(tally.tcp_bytes, tally.payload_bytes);
    }

    #[test]
    fn a_wrong_echo_is_an_error() {
        let (client, mut server) = socket_pair();
        server.write_all(&[0xff; 64]).unwrap();
        let error = drive(&client, 64, &brief_plan(&client)).err().unwrap();
        assert_eq!(error.to_string(), "message 0 came back damaged");
    }
}
