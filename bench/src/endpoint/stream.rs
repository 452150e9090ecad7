//! Blocks one way as fast as they go, on each connection in turn. The clock stops when the
//! receiver confirms the last one.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::pattern::{Pattern, aligned_buffer, has_stamps};
use super::{Plan, Tally, WARM_UP_DIVISOR};

/// Every block's stamps are checked, and one block in this many byte for byte: comparing them
/// all would cost as much as receiving them. A prime, so that it falls on every part of a ring.
const FULL_CHECK_INTERVAL: u64 = 127;

/// Reading the clock after every small block would take longer than sending it.
const BYTES_PER_CLOCK: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
pub struct Timing {
    pub bytes: u64,
    pub blocks: u64,
    pub seconds: f64,
}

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

pub fn drive(sockets: &mut [impl Connection], size: usize, plan: &Plan) -> Result<Tally<Timing>> {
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
    let tcp_before = plan.settle(|slice| Ok(send_for(slice)? * size as u64))?;
    let untimed = send_for(plan.duration / WARM_UP_DIVISOR)?;
    let started = Instant::now();
    let timed = send_for(plan.duration)?;
    sockets.iter().try_for_each(Connection::finish_sending)?;
    let mut receipt = [0; 8];
    let confirmed = sockets[0].read_exact(&mut receipt);
    let seconds = started.elapsed().as_secs_f64();

    confirmed.context("the receiver did not confirm the stream")?;
    let arrived = u64::from_le_bytes(receipt);
    ensure!(arrived == blocks, "{arrived} of {blocks} blocks arrived");
    Ok(Tally {
        timing: Timing {
            bytes: timed * size as u64,
            blocks: timed,
            seconds,
        },
        messages: untimed + timed,
        payload_bytes: (untimed + timed) * size as u64 + receipt.len() as u64,
        tcp_bytes: plan.lane.bytes()?.saturating_sub(tcp_before),
        device: None,
        providers: BTreeSet::new(),
    })
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::thread;

    use super::*;
    use crate::endpoint::tests::{brief_plan, socket_pair};

    fn complaint_about(blocks: &[Vec<u8>]) -> String {
        let (mut client, server) = socket_pair();
        client.write_all(&blocks.concat()).unwrap();
        drop(client);
        serve(&mut [server], 100).unwrap_err().to_string()
    }

    #[test]
    fn the_program_and_the_kernel_count_the_same_bytes() {
        let (client, server) = socket_pair();
        let server = thread::spawn(|| serve(&mut [server], 10_000));
        let plan = brief_plan(&client);
        let mut clients = [client];
        let tally = drive(&mut clients, 10_000, &plan).unwrap();
        server.join().unwrap().unwrap();
        assert_eq!(tally.payload_bytes, tally.messages * 10_000 + 8);
        assert!(tally.timing.bytes < tally.messages * 10_000);
        // The server's FIN may have arrived.
        assert!(matches!(tally.tcp_bytes - tally.payload_bytes, 0 | 1));
    }

    #[test]
    fn a_lost_block_and_a_changed_byte_are_errors() {
        let mut pattern = Pattern::new(100);
        let [mut first, third] = [0, 2].map(|number| pattern.message(number).to_vec());
        let lost = complaint_about(&[first.clone(), third]);
        assert_eq!(lost, "block 1 arrived damaged");
        first[99] ^= 1;
        assert_eq!(complaint_about(&[first]), "block 0 arrived damaged");
    }

    #[test]
    fn a_short_stream_is_an_error() {
        let (client, mut server) = socket_pair();
        thread::spawn(move || {
            io::copy(&mut server, &mut io::sink())?;
            server.write_all(&1u64.to_le_bytes())
        });
        let plan = brief_plan(&client);
        let error = drive(&mut [client], 100, &plan).err().unwrap();
        assert!(error.to_string().starts_with("1 of "), "{error}");
    }
}
