//! The tables of mapped regions, and the staging ring.

use std::collections::VecDeque;

use proptest::prelude::*;
use rsocket_core::protocol::{
    Dialect, Endpoint, Hello, MAX_MESSAGE, Mapping, Mappings, Message, STAGING_BYTES,
    STAGING_HEADER, StagingReader, StagingWriter, Violation,
};
use rsocket_verbs::RemoteAddress;

use super::wire::greet;

const MAPPING: Mapping = Mapping {
    offset: 0x0102,
    len: 0x0a0b,
    start: RemoteAddress {
        address: 0x0304,
        key: 0x0506,
    },
    is_staged: false,
};

/// A greeting with these flags and this byte for the size of its table of mappings.
fn hello(flags: u8, slots: u8) -> Hello {
    let (_, mut bytes) = greet(Dialect::Native);
    (bytes[1], bytes[7]) = (flags, slots);
    Hello::parse(&bytes).unwrap()
}

#[test]
fn a_tables_size_is_scaled_as_in_version_1() {
    for (asked, byte, given) in [
        (1, 1, 1),
        (128, 128, 128),
        (129, 129, 256),
        (600, 131, 768),
        (u16::MAX, 255, 32512),
    ] {
        let bytes = hello(0, 0).with_mappings(asked).encode();
        assert_eq!((bytes[1], bytes[7]), (6, byte));
        assert_eq!(
            Mappings::new(0, &Hello::parse(&bytes).unwrap()).capacity(),
            given
        );
    }
    assert_eq!(
        Mappings::new(0, &hello(0, 9)).capacity(),
        0,
        "the flag is missing"
    );
}

#[test]
fn librdmacm_gets_its_slot_in_its_own_byte_order_and_no_message() {
    for (flags, expected) in [
        (
            2,
            [
                [2, 1, 0, 0, 0, 0, 0, 0],
                [4, 3, 0, 0, 0, 0, 0, 0],
                [6, 5, 0, 0, 11, 10, 0, 0],
            ],
        ),
        (
            3,
            [
                [0, 0, 0, 0, 0, 0, 1, 2],
                [0, 0, 0, 0, 0, 0, 3, 4],
                [0, 0, 5, 6, 0, 0, 10, 11],
            ],
        ),
    ] {
        let mut mappings = Mappings::new(0, &hello(flags, 2));
        mappings.set(1, MAPPING);
        let (to, slot, message) = mappings.take_update().unwrap();
        assert_eq!((to.address, message), (0x1000 + 16 * 16 + 24, None));
        assert_eq!(slot[..], expected.concat());
    }
}

#[test]
fn a_writer_knows_a_region_from_its_mapping_to_its_unmapping() {
    let peer = hello(6 | u8::from(cfg!(target_endian = "big")), 1);
    let (mut owner, mut writer) = (Mappings::new(1, &peer), Mappings::new(1, &peer));
    for (mapping, found) in [
        (MAPPING, Some((MAPPING, 0x0a0a))),
        (Mapping::default(), None),
    ] {
        owner.set(0, mapping);
        assert_eq!(owner.vacant_slot().is_none(), found.is_some());
        let Some((_, bytes, Some(Message::Mapping { slot, is_staged }))) = owner.take_update()
        else {
            panic!("there is no news");
        };
        writer.apply_update(slot, is_staged, |_| bytes).unwrap();
        let targets = [0x0101, 0x0b0c, 0x0b0d].map(|offset| writer.find_target(offset));
        assert_eq!(targets, [None, found, None]);
    }
    assert!(matches!(
        writer.apply_update(1, false, |_| unreachable!()),
        Err(Violation::OutOfTurn(_))
    ));
}

#[test]
fn a_staged_record_cannot_be_longer_than_a_message() {
    assert!(
        StagingReader::default()
            .next(MAX_MESSAGE as u32 + 1)
            .is_err()
    );
}

proptest! {
    /// The reader returns credits only when it must, and the writer is stuck only while there is
    /// something to read.
    #[test]
    fn staged_records_are_never_overwritten_unread_and_never_stall(
        steps in prop::collection::vec((prop_oneof![1..100usize, 1..=MAX_MESSAGE, Just(MAX_MESSAGE)], 0..10u8), 0..1500)
    ) {
        let (inbound, greeting) = greet(Dialect::Native);
        let credits = inbound.geometry().credits;
        let mut end = Endpoint::new(inbound, &Hello::parse(&greeting).unwrap()).unwrap();
        let (mut writer, mut reader) = (StagingWriter::default(), StagingReader::default());
        let (mut unread, mut handled, mut credited) = (VecDeque::<(usize, usize)>::new(), 0u16, 0u16);
        for (bytes, choice) in steps {
            let may_write = writer.has_room() && end.outbound.has_credit();
            if may_write && choice > 2 {
                let place = writer.claim(bytes, &mut end.outbound);
                let last = place + STAGING_HEADER + bytes;
                prop_assert!(last <= STAGING_BYTES);
                prop_assert!(unread.iter().all(|&(other, len)| last <= other || other + STAGING_HEADER + len <= place));
                unread.push_back((place, bytes));
            } else if let Some((place, bytes)) = unread.pop_front() {
                prop_assert_eq!(reader.next(bytes as u32), Ok(place));
                handled += 1;
                if reader.take_due() || handled - credited >= credits / 4 {
                    credited = handled;
                    let limit = handled + credits;
                    end.handle(Message::Credits { limit }.encode(), 0, |_| unreachable!()).unwrap();
                    writer.release(&end.outbound);
                }
            } else {
                prop_assert!(may_write);
            }
        }
    }
}
