//! A peer that writes anything anywhere in the memory of its connection.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_tests::{Random, seeds};
use rustix::fs::{FallocateFlags, fallocate, ftruncate};

use crate::memory::Memory;
use crate::rogue::{RING, Rogue, WINDOW};
use crate::victim::Victim;
use crate::wire;

against! {
    [threads poll epoll edge native_threads native_epoll]
    every_word_at_once
    random_words_in_mid_stream
    the_files_themselves
}

against! {
    [threads native_epoll]
    each_word_in_use_in_turn
}

/// Gives the server something to read, write and wake for, however things stand.
fn stir(rogue: &mut Rogue) {
    rogue.post(wire::DATA + 100);
    rogue.ring();
}

fn survives(victim: &mut Victim, scribble: impl FnOnce(&mut Rogue)) {
    let mut rogue = victim.upgraded_rogue();
    scribble(&mut rogue);
    (0..3).for_each(|_| stir(&mut rogue));
    victim.assert_well();
    drop(rogue);
    victim.assert_recovers();
}

fn every_word_at_once(victim: &mut Victim) {
    // The first byte of a slot is its lap and its kind.
    let slots = (0..8).map(|kind| 1 << 61 | kind << 58 | 0xff);
    for value in slots.chain([0, u64::MAX, 1 << 63]) {
        for side in 0..2 {
            survives(victim, |rogue| {
                let words = [&rogue.theirs, &rogue.ours][side].words();
                words.iter().for_each(|word| word.store(value, Relaxed));
            });
        }
    }
}

/// All but the rings: the key tables, inboxes, tables of windows and cursors.
fn control_words(rogue: &Rogue) -> Vec<&AtomicU64> {
    fn up_to(memory: &Memory, end: usize) -> &[AtomicU64] {
        &memory.words()[..end / 8]
    }
    let theirs = up_to(&rogue.theirs, rogue.table.address as usize + 512);
    theirs.iter().chain(up_to(&rogue.ours, RING)).collect()
}

fn each_word_in_use_in_turn(victim: &mut Victim) {
    let rogue = victim.upgraded_rogue();
    victim.server.assert_rests();
    let words = control_words(&rogue);
    // The neighbour of a word in use is the next slot, or the next row.
    let is_used = |index: &usize| {
        words[index.saturating_sub(1)..=*index]
            .iter()
            .any(|word| word.load(Relaxed) != 0)
    };
    let used: Vec<_> = (0..words.len()).filter(is_used).collect();
    assert!(used.len() > 40, "{used:?}");
    drop(rogue);
    let changes: [fn(u64) -> u64; _] = [
        |_| u64::MAX,
        |word| word ^ 0xf000_0000_f000,
        |_| 0,
        |word| word.wrapping_add(1),
    ];
    for index in used {
        for change in changes.iter().take(seeds() as usize) {
            survives(victim, |rogue| {
                let word = control_words(rogue)[index];
                word.store(change(word.load(Relaxed)), Relaxed);
            });
        }
    }
}

fn random_words_in_mid_stream(victim: &mut Victim) {
    for seed in 0..seeds() * 10 {
        println!("seed {seed}");
        let mut random = Random(seed);
        survives(victim, |rogue| {
            for _ in 0..200 {
                rogue.offer(&[7; 3000][..random.below(3000)]);
                if random.below(16) == 0 {
                    rogue.grant(WINDOW);
                }
                let words = control_words(rogue);
                for _ in 0..4 {
                    let word = words[random.below(words.len())];
                    let flipped = word.load(Relaxed) ^ 1 << random.below(64);
                    word.store([flipped, random.word()][random.below(2)], Relaxed);
                }
                std::thread::yield_now();
            }
        });
    }
}

fn the_files_themselves(victim: &mut Victim) {
    survives(victim, |rogue| {
        for memory in [&rogue.theirs, &rogue.ours] {
            assert!(ftruncate(&memory.file, 0).is_err());
            assert!(ftruncate(&memory.file, 1 << 40).is_err());
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&memory.file, hole, 0, memory.len() as u64).unwrap();
        }
    });
}
