//! The `stream` and `messages` workloads: blocks go one way as fast as they can, on each connection
//! in turn. The clock stops when the receiver confirms the last one.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::connection::Connection;
use super::pattern::{Pattern, aligned_buffer, has_stamps};
use super::plan::Plan;
use crate::metric::Metric;
use crate::sample::{Sample, Work};

/// Every block's stamps (see `pattern`) are checked, and one block in this many byte for byte:
/// comparing them all would cost as much as receiving them. The interval is a prime, so that the
/// check falls on every part of a ring.
const FULL_CHECK_INTERVAL: u64 = 127;

/// Reading the clock after every small block would take longer than sending it.
const BYTES_PER_CLOCK: usize = 16 << 10;

/// The receiver confirms the stream with its count of blocks.
const RECEIPT_BYTES: usize = size_of::<u64>();

pub fn serve(sockets: &mut [impl Connection], size: usize) -> Result<()> {
    let mut pattern = Pattern::new(size);
    let mut block = aligned_buffer(size);
    let mut blocks = 0;
    for turn in (0..sockets.len()).cycle() {
        let stamps_suffice = blocks % FULL_CHECK_INTERVAL != 0;
        if !sockets[turn].receive_block(&mut block, stamps_suffice)? {
            break;
        }
        let intact = match stamps_suffice {
            true => has_stamps(&block, blocks),
            false => *block == *pattern.message(blocks),
        };
        ensure!(intact, "block {blocks} arrived damaged");
        blocks += 1;
    }
    let receipt = blocks.to_le_bytes();
    sockets[0].write_all(&receipt).context("cannot send")
}

/// `metric` is `Throughput` or `MessageRate`.
pub fn drive(
    sockets: &mut [impl Connection],
    size: usize,
    metric: Metric,
    plan: &Plan,
) -> Result<Sample> {
    let mut pattern = Pattern::new(size);
    let (mut blocks, mut turns) = (0, (0..sockets.len()).cycle());
    let mut send_for = |duration| -> Result<u64> {
        let deadline = Instant::now() + duration;
        let first = blocks;
        loop {
            for turn in turns.by_ref().take(BYTES_PER_CLOCK.div_ceil(size).min(64)) {
                let block = pattern.message(blocks);
                sockets[turn].write_all(block).context("cannot send")?;
                blocks += 1;
            }
            if Instant::now() >= deadline {
                return Ok(blocks - first);
            }
        }
    };
    let tcp_before = plan.wait_for_upgrade(|slice| Ok(send_for(slice)? * size as u64))?;
    let untimed = send_for(plan.warm_up())?;
    let started = Instant::now();
    let timed = send_for(plan.duration)?;
    sockets.iter().try_for_each(Connection::finish_sending)?;
    let mut receipt = [0; RECEIPT_BYTES];
    let confirmed = sockets[0].read_exact(&mut receipt);
    let seconds = started.elapsed().as_secs_f64();

    confirmed.context("the receiver did not confirm the stream")?;
    let arrived = u64::from_le_bytes(receipt);
    ensure!(arrived == blocks, "{arrived} of {blocks} blocks arrived");
    let sample = summarize(metric, size as u64, [untimed, timed], seconds);
    Ok(sample.with_tcp_bytes(plan.tcp_bytes_since(tcp_before)?))
}

/// The rate covers only the timed blocks. The work also covers the warm-up, as CPU time does.
fn summarize(metric: Metric, size: u64, [untimed, timed]: [u64; 2], seconds: f64) -> Sample {
    let bytes = (untimed + timed) * size + RECEIPT_BYTES as u64;
    let (amount, work) = match metric {
        Metric::Throughput => (8 * timed * size, Work::Bytes(bytes)),
        _ => (timed, Work::Messages(untimed + timed)),
    };
    Sample::new(vec![(metric, amount as f64 / seconds)], work, Some(bytes))
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::thread;

    use super::*;
    use crate::endpoint::plan::tests::socket_pair;

    fn error_for(blocks: &[Vec<u8>]) -> String {
        let (mut client, server, _) = socket_pair();
        client.write_all(&blocks.concat()).unwrap();
        drop(client);
        serve(&mut [server], 100).unwrap_err().to_string()
    }

    #[test]
    fn the_program_and_the_kernel_count_the_same_bytes() {
        let (client, server, plan) = socket_pair();
        let server = thread::spawn(|| serve(&mut [server], 10_000));
        let mut clients = [client];
        let sample = drive(&mut clients, 10_000, Metric::Throughput, &plan).unwrap();
        server.join().unwrap().unwrap();
        // The server's FIN may have arrived.
        let extra = sample.tcp.unwrap().bytes - sample.payload_bytes.unwrap();
        assert!(matches!(extra, 0 | 1));
    }

    #[test]
    fn the_rate_leaves_the_warm_up_out_and_the_work_keeps_it_in() {
        for (metric, rate, work) in [
            (Metric::Throughput, 16_000.0, Work::Bytes(1108)),
            (Metric::MessageRate, 20.0, Work::Messages(11)),
        ] {
            let expected = Sample::new(vec![(metric, rate)], work, Some(1108));
            assert_eq!(summarize(metric, 100, [1, 10], 0.5), expected);
        }
    }

    #[test]
    fn a_lost_block_and_a_changed_byte_are_errors() {
        let mut pattern = Pattern::new(100);
        let [mut first, third] = [0, 2].map(|number| pattern.message(number).to_vec());
        let lost = error_for(&[first.clone(), third]);
        assert_eq!(lost, "block 1 arrived damaged");
        first[99] ^= 1;
        assert_eq!(error_for(&[first]), "block 0 arrived damaged");
    }

    #[test]
    fn a_short_stream_is_an_error() {
        let (client, mut server, plan) = socket_pair();
        thread::spawn(move || {
            io::copy(&mut server, &mut io::sink())?;
            server.write_all(&1u64.to_le_bytes())
        });
        let error = drive(&mut [client], 100, Metric::Throughput, &plan).unwrap_err();
        assert!(error.to_string().starts_with("1 of "), "{error}");
    }
}
