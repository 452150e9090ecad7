//! Memory that the peer writes directly.

use std::io::ErrorKind::*;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;

use rsocket::{Builder, Stream};

use crate::harness::process::without_service;
use crate::harness::{eventually, kind, on_providers, pattern, scaled, until};
use crate::support::{assert_names, contents, pair, pair_from, sleepy};

/// Afterwards `to` has all that `from` did before.
fn tell(mut from: &Stream, mut to: &Stream) {
    from.write_all(b"!").unwrap();
    to.read_exact(&mut [0]).unwrap();
}

fn a_write_lands_with_no_call_by_the_owner() {
    let (writer, owner) = pair();
    let (len, offset) = (scaled(4 << 20, 600_000), 1 << 40);
    let region = owner.map(offset, len).unwrap();
    assert!(region.offset() == offset && contents(region.view()) == vec![0; len]);
    tell(&owner, &writer);
    without_service(|| {
        let bytes = pattern::bytes(0, len);
        assert_eq!(writer.write_mapped(offset, &bytes).unwrap(), len);
        until(|| contents(region.view().slice(len - 8..)) == bytes[len - 8..]);
        until(|| contents(region.view()) == bytes);
    });
}

fn writes_have_landed_once_later_bytes_are_read() {
    let (mut writer, mut owner) = pair_from(&sleepy());
    let (region, turns) = (owner.map(0, 100_000).unwrap(), scaled(500, 20));
    let bytes = |turn| pattern::bytes(turn, pattern::size(turn, 99_000));
    thread::scope(|scope| {
        scope.spawn(|| {
            for turn in 0..turns {
                writer.read_exact(&mut [0]).unwrap();
                let len = writer.write_mapped(turn as u64, &bytes(turn)).unwrap();
                writer.write_all(&len.to_le_bytes()).unwrap();
            }
        });
        for turn in 0..turns {
            let mut len = [0; size_of::<usize>()];
            owner.write_all(b"?").unwrap();
            owner.read_exact(&mut len).unwrap();
            let written = region.view().slice(turn..turn + usize::from_le_bytes(len));
            assert!(contents(written) == bytes(turn), "in turn {turn}");
        }
    });
}

fn a_write_crosses_neighbours_and_stops_where_the_regions_do() {
    let (writer, owner) = pair();
    assert_names(writer.write_mapped(10, b"x"), InvalidInput, "offset 10");
    let last = u64::MAX - 4;
    let regions = [10, 14, 19, last].map(|offset| owner.map(offset, 4).unwrap());
    tell(&owner, &writer);
    assert_eq!(writer.write_mapped(11, b"abcdefghijkl").unwrap(), 7);
    assert_eq!(writer.write_mapped(last + 2, b"wxyz").unwrap(), 2);
    assert_eq!(writer.write_mapped(10, &[]).unwrap(), 0);
    for offset in [0, 9, 18, 23, u64::MAX] {
        assert_eq!(kind(writer.write_mapped(offset, b"x")), InvalidInput);
    }
    assert_eq!(kind(owner.write_mapped(10, b"x")), InvalidInput);
    tell(&writer, &owner);
    let all = regions.map(|region| contents(region.view())).concat();
    assert_eq!(all, b"\0abcdefg\0\0\0\0\0\0wx");
}

fn bad_regions_are_refused_with_their_cause() {
    let (stream, _peer) = pair_from(&Builder::new().mappable_bytes(10_000));
    let first = stream.map(100, 6000).unwrap();
    for (offset, len) in [(0, 0), (0, usize::MAX), (u64::MAX, 2)] {
        assert_names(stream.map(offset, len), InvalidInput, "from 1 byte");
    }
    for (offset, len) in [(99, 2), (6099, 1), (200, 1), (0, 7000)] {
        assert_names(stream.map(offset, len), InvalidInput, "already");
    }
    assert_names(
        stream.map(7000, 4001),
        OutOfMemory,
        "mappable_bytes is 10000",
    );
    drop((stream.map(7000, 4000).unwrap(), first));
    let small: Vec<_> = (0..64)
        .map(|offset| stream.map(offset, 1).unwrap())
        .collect();
    assert_names(stream.map(64, 1), OutOfMemory, "64 mapped regions");
    drop(small);
    stream.map(0, 10_000).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(kind(stream.map(0, 1)), BrokenPipe);
    assert_eq!(kind(stream.write_mapped(0, b"x")), BrokenPipe);
}

fn room_that_was_unmapped_can_be_mapped_whatever_its_shape() {
    let part = scaled(1 << 20, 1 << 16);
    let (stream, _peer) = pair_from(&Builder::new().mappable_bytes(16 * part));
    let map = |index: usize, len| stream.map((index as u64) << 32, len).unwrap();
    let mut regions: Vec<_> = (0..16).map(|index| map(index, part)).collect();
    regions.retain(|region| (region.offset() >> 32) % 2 == 0);
    assert_eq!(map(16, 8 * part).view().len(), 8 * part);
}

fn an_unmapped_offset_is_refused_and_comes_back_zeroed() {
    let (writer, owner) = pair();
    for turn in 0..scaled(300, 8) {
        let region = owner.map(0, 5000 + turn).unwrap();
        assert_eq!(contents(region.view()), vec![0; 5000 + turn]);
        tell(&owner, &writer);
        assert_eq!(writer.write_mapped(0, &[7; 6000]).unwrap(), 5000 + turn);
        tell(&writer, &owner);
        assert_eq!(contents(region.view()), vec![7; 5000 + turn]);
        drop(region);
        if turn % 2 == 0 {
            tell(&owner, &writer);
            assert_eq!(kind(writer.write_mapped(0, b"x")), InvalidInput);
        }
    }
}

fn a_mapping_is_known_after_more_changes_than_there_are_credits() {
    let (mut writer, mut owner) = pair();
    for _ in 0..scaled(3000, 300) {
        drop(owner.map(0, 10).unwrap());
    }
    let region = owner.map(5, 1).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| owner.write_all(b"!").unwrap());
        writer.read_exact(&mut [0]).unwrap();
    });
    assert_eq!(kind(writer.write_mapped(0, b"x")), InvalidInput);
    assert_eq!(writer.write_mapped(5, b"x").unwrap(), 1);
    until(|| contents(region.view()) == b"x");
}

fn a_region_has_the_last_write_and_outlives_both_ends() {
    let (writer, mut owner) = pair();
    let region = owner.map(0, 200_000).unwrap();
    tell(&owner, &writer);
    let bytes = pattern::bytes(0, 200_000);
    assert_eq!(writer.write_mapped(0, &bytes).unwrap(), bytes.len());
    drop(writer);
    assert_eq!(owner.read(&mut [0]).unwrap(), 0);
    drop(owner);
    assert!(contents(region.view()) == bytes);
}

fn a_region_keeps_its_stream_no_longer_open_and_takes_no_more() {
    let (mut writer, owner) = pair();
    let region = owner.map(0, 1).unwrap();
    tell(&owner, &writer);
    drop(owner);
    assert_eq!(writer.read(&mut [0]).unwrap(), 0);
    let error = eventually(|| writer.write_mapped(0, b"x").err());
    assert_eq!(
        (error.kind(), contents(region.view())),
        (BrokenPipe, vec![0])
    );
}

fn a_write_that_races_an_unmapping_reaches_no_other_region() {
    const LEN: usize = 100_000;
    for _ in 0..scaled(100, 4) {
        let (writer, owner) = pair();
        let first = owner.map(0, LEN).unwrap();
        tell(&owner, &writer);
        let second = thread::scope(|scope| {
            let hammer = scope.spawn(|| while writer.write_mapped(0, &[7; LEN]).is_ok() {});
            until(|| contents(first.view().slice(..1)) == [7]);
            drop(first);
            let second = owner.map(1 << 20, LEN);
            hammer.join().unwrap();
            second
        });
        match second {
            Ok(region) => assert!(contents(region.view()) == [0; LEN]),
            Err(error) => assert_eq!(error.kind(), BrokenPipe),
        }
    }
}

on_providers! {
    always: [a_write_lands_with_no_call_by_the_owner],
    others: [
        writes_have_landed_once_later_bytes_are_read,
        a_write_crosses_neighbours_and_stops_where_the_regions_do,
        bad_regions_are_refused_with_their_cause,
        room_that_was_unmapped_can_be_mapped_whatever_its_shape,
        an_unmapped_offset_is_refused_and_comes_back_zeroed,
        a_mapping_is_known_after_more_changes_than_there_are_credits,
        a_region_has_the_last_write_and_outlives_both_ends,
        a_region_keeps_its_stream_no_longer_open_and_takes_no_more,
        a_write_that_races_an_unmapping_reaches_no_other_region,
    ],
}
