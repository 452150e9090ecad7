//! What a peer can read in the memory that it is given.

use crate::memory::Memory;
use crate::rogue::Role;
use crate::victim::{BYSTANDERS_SECRET, Victim};

against! {
    [threads epoll native_epoll]
    no_byte_of_another_connection_and_no_address_of_the_server_shows
}

const SECRET: &[u8] = b"an earlier client's password, ";

fn holds(memory: &Memory, text: &[u8]) -> bool {
    let bytes = memory.read(0, memory.len());
    bytes.windows(16).any(|window| window == &text[..16])
}

fn no_byte_of_another_connection_and_no_address_of_the_server_shows(victim: &mut Victim) {
    let mut earlier = victim.upgraded_rogue();
    // This much traffic makes the server take its large ring too.
    (0..40).for_each(|_| earlier.echo(&SECRET.repeat(250)));
    assert!(holds(&earlier.theirs, SECRET) && holds(&earlier.ours, SECRET));
    let kept = Memory::map(earlier.theirs.file.try_clone().unwrap());
    drop(earlier);
    victim.assert_recovers();

    let mut rogue = victim.visit(Role::Caller).link().upgrade();
    let own = b"the rogue's own bytes".repeat(300);
    for _ in 0..3 {
        rogue.echo(&own);
        victim.bystander.echo(BYSTANDERS_SECRET);
    }
    assert!(!holds(&kept, &own) && !holds(&kept, BYSTANDERS_SECRET));

    let maps = victim.server.process_info().file("maps");
    let range = |line: &str| {
        let mut ends = line
            .split(['-', ' '])
            .map(|end| u64::from_str_radix(end, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    let mapped: Vec<_> = maps.lines().map(range).collect();
    for memory in [&rogue.theirs, &rogue.ours] {
        assert!(!holds(memory, SECRET) && !holds(memory, BYSTANDERS_SECRET));
        for offset in (0..memory.len()).step_by(8) {
            let word = memory.get(offset);
            assert!(
                !mapped.iter().any(|range| range.contains(&word)),
                "{word:#x} at {offset}"
            );
        }
    }
}
