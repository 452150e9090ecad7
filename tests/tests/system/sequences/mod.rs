//! Seeded random sequences of calls give the same transcript under the library as on kernel TCP.
//!
//! Each of `TEST_SEEDS` stands for a batch of sequences. `TEST_SEED=N` runs one sequence alone, and
//! `TEST_FIRST_SEED=N` starts the batches there.

mod generate;
mod judge;
mod regressions;
mod search;

use std::ops::Range;

use judge::Subject;
use rsocket_tests::harness::{Setting, Turn};
use rsocket_tests::number_setting;
use search::search;

const ON_ONE_HOST: [Subject; 3] = [
    Subject::KernelTcp,
    Subject::Library(Setting::Default),
    Subject::Library(Setting::Eager),
];

const BATCH: u64 = 30;

/// A run stops at this many, since each takes a while to shrink.
const MOST_FAILURES: usize = 3;

fn seeds(batch: u64) -> Range<u64> {
    let first = number_setting("TEST_FIRST_SEED").unwrap_or(0);
    match number_setting("TEST_SEED") {
        Some(seed) => seed..seed + 1,
        None => first..first + batch * rsocket_tests::seeds(),
    }
}

fn agree(subjects: &[Subject], seeds: Range<u64>) {
    let _turn = Turn::shared();
    let (mut total, mut on_ring, mut mostly, mut accelerated, mut failures) = (0, 0, 0, 0, 0);
    for outcome in search(subjects, seeds) {
        total += 1;
        match outcome {
            Ok(agreement) => {
                on_ring += usize::from(agreement.used_the_ring);
                mostly += usize::from(agreement.mostly_on_the_ring);
                accelerated += usize::from(agreement.ended_accelerated);
            }
            Err(failure) => {
                println!("{}", failure.shrink());
                failures += 1;
            }
        }
        if failures == MOST_FAILURES {
            break;
        }
    }
    println!(
        "of {total} sequences, {on_ring} used the ring, {mostly} for most of their bytes, and {accelerated} ended on it"
    );
    assert_eq!(failures, 0, "sequences that differ from kernel TCP");
    // About three quarters and two fifths do. A few seeds, or one that is replayed, need not.
    if total >= BATCH as usize {
        assert!(2 * on_ring >= total, "under half used the ring");
        assert!(
            2 * mostly >= total,
            "under half sent most of their bytes on the ring"
        );
        assert!(5 * accelerated >= total, "under a fifth ended on the ring");
    } else if total > 1 {
        assert!(on_ring > 0, "none used the ring");
    }
}

#[test]
fn random_sequences_agree_with_kernel_tcp() {
    agree(&ON_ONE_HOST, seeds(BATCH));
}

/// The fault cuts a peek to nine bytes, so the least that shows it sends ten and peeks at ten.
#[test]
fn a_planted_fault_is_found_and_shrunk() {
    let _turn = Turn::shared();
    let failure = search(&[Subject::PlantedFault], 0..100).find_map(Result::err);
    let failure = failure.expect("no sequence found the fault").shrink();
    println!("{failure}");
    assert!(failure.original.len() > 10);
    let [send, peek] = &failure.shrunk[..] else {
        panic!("more steps than the fault needs");
    };
    assert!(send.contains(" send ") && send.ends_with(" 10"));
    assert!(peek.contains("+peek") && peek.ends_with(" 10"));
}

mod on_device_of_either_host {
    use super::*;

    const THROUGH_THE_NIC: [Subject; 1] = [Subject::Library(Setting::Nic)];

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_few_random_sequences_agree_with_kernel_tcp() {
        agree(&THROUGH_THE_NIC, 0..2);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn random_sequences_agree_with_kernel_tcp_full_run() {
        agree(&THROUGH_THE_NIC, seeds(1));
    }
}
