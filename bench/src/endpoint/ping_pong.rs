//! The `ping-pong` workload: one message out and the same message back, with each round trip timed.

use std::io::{Read, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;

use super::connection::read_message;
use super::latency::{histogram, percentiles};
use super::pattern::Pattern;
use super::plan::Plan;
use crate::sample::{Sample, Work};

pub fn serve(mut socket: impl Read + Write, size: usize) -> Result<()> {
    let mut message = vec![0; size];
    while read_message(&mut socket, &mut message)? {
        socket.write_all(&message).context("cannot send")?;
    }
    Ok(())
}

pub fn drive(mut socket: impl Read + Write, size: usize, plan: &Plan) -> Result<Sample> {
    let (mut pattern, mut echo, mut number) = (Pattern::new(size), vec![0; size], 0);
    let mut exchange_for = |duration| -> Result<Histogram<u64>> {
        let mut times = histogram()?;
        let deadline = Instant::now() + duration;
        loop {
            let message = pattern.message(number);
            let sent = Instant::now();
            socket.write_all(message).context("cannot send")?;
            let echoed = socket.read_exact(&mut echo);
            let received = Instant::now();
            echoed.context("cannot receive")?;
            ensure!(echo == message, "message {number} came back damaged");
            times.saturating_record((received - sent).as_nanos() as u64);
            number += 1;
            if received >= deadline {
                return Ok(times);
            }
        }
    };
    let bytes_in = |messages: u64| 2 * messages * size as u64;
    let tcp_before = plan.wait_for_upgrade(|time| Ok(bytes_in(exchange_for(time)?.len())))?;
    let (untimed, times) = (exchange_for(plan.warm_up())?, exchange_for(plan.duration)?);
    let (figures, count) = (percentiles(&times), untimed.len() + times.len());
    let sample = Sample::new(figures, Work::RoundTrips(count), Some(bytes_in(count)));
    Ok(sample.with_tcp_bytes(plan.tcp_bytes_since(tcp_before)?))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::endpoint::plan::tests::socket_pair;

    #[test]
    fn the_program_and_the_kernel_count_the_same_bytes() {
        let (client, server, plan) = socket_pair();
        let server = thread::spawn(|| serve(server, 64));
        let sample = drive(client, 64, &plan).unwrap();
        server.join().unwrap().unwrap();
        let bytes = sample.tcp.unwrap().bytes;
        assert_eq!(sample.payload_bytes, Some(bytes));
        assert_eq!(sample.work, Some(Work::RoundTrips(bytes / 128)));
    }

    #[test]
    fn a_wrong_echo_is_an_error() {
        let (client, mut server, plan) = socket_pair();
        server.write_all(&[0xff; 64]).unwrap();
        let error = drive(&client, 64, &plan).err().unwrap();
        assert_eq!(error.to_string(), "message 0 came back damaged");
    }
}
