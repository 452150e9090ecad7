//! Replays the inputs that are kept: those that reach each goal, and those that once found a fault.

use std::fs;

#[test]
fn the_seeds_pass_and_reach_every_goal() {
    let mut all_missed = Vec::new();
    for target in rsocket_fuzz::TARGETS {
        let folder = format!("{}/seeds/{}", env!("CARGO_MANIFEST_DIR"), target.name);
        let mut missed = target.goals.to_vec();
        for seed in fs::read_dir(folder).unwrap().flatten() {
            println!("{}", seed.path().display());
            let reached = target.run(&fs::read(seed.path()).unwrap());
            missed.retain(|goal| !reached.contains(goal));
        }
        all_missed.extend(missed.iter().map(|goal| (target.name, *goal)));
    }
    assert_eq!(all_missed, [], "run tests/fuzz/run to find new seeds");
}
