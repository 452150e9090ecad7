//! Copying into and out of memory that a peer can reach.

use std::io::{self, Read, Write};
use std::ops::Bound::{Excluded, Included};

use crate::harness::on_providers;
use crate::support::{assert_panics, contents, pair};

fn slices_and_copies_reach_just_their_range() {
    let region = pair().0.map(0, 8).unwrap();
    let view = region.view();
    view.write_at(0, b"abcdefgh");
    assert_eq!(contents(view.slice(2..5)), b"cde");
    assert_eq!(contents(view.slice(2..).slice(..=1)), b"cd");
    assert_eq!(contents(view.slice((Excluded(5), Included(7)))), b"gh");
    assert!(view.slice(8..).is_empty() && !view.slice(..).is_empty());
    view.write_at(8, &[]);
    view.copy_at(1, view.slice(..4));
    view.slice(5..).write_at(1, b"!");
    assert_eq!(contents(view), b"aabcdf!h");
}

fn a_range_outside_panics_and_changes_nothing() {
    let region = pair().0.map(0, 16).unwrap();
    let view = region.view().slice(4..12);
    let (outside, far) = ("is not inside a view of 8 bytes", usize::MAX);
    assert_panics("7..9 is not inside", || view.write_at(7, b"ab"));
    assert_panics(outside, || view.write_at(far, b"ab"));
    assert_panics(outside, || view.read_at(0, &mut [0; 9]));
    assert_panics(outside, || view.read_at(9, &mut []));
    assert_panics(outside, || view.copy_at(1, view));
    assert_panics(outside, || view.slice(..9));
    assert_panics(outside, || view.slice(9..));
    assert_panics(outside, || view.slice((Included(5), Excluded(4))));
    assert_panics(outside, || view.slice(..=far));
    assert_panics(outside, || view.slice((Excluded(far), Included(far))));
    assert_eq!(contents(region.view()), [0; 16]);
}

fn bytes_pass_from_a_pipe_through_two_streams_to_a_pipe() {
    let ((mut first, mut second), (mut third, mut fourth)) = (pair(), pair());
    let (mut reader, mut writer) = io::pipe().unwrap();
    writer.write_all(b"through").unwrap();
    let room = first.reserve(100).unwrap();
    assert!(room.view().read_from(&writer).is_err() && room.view().write_to(&reader).is_err());
    let len = room.view().read_from(&reader).unwrap();
    room.commit(len).unwrap();

    let (loan, room) = (
        second.borrow_received().unwrap().unwrap(),
        third.reserve(len).unwrap(),
    );
    room.view().copy_at(0, loan.view());
    room.commit(len).unwrap();

    let loan = fourth.borrow_received().unwrap().unwrap();
    assert_eq!(loan.view().write_to(writer).unwrap(), len);
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text, "through");
}

on_providers! {
    always: [],
    others: [
        slices_and_copies_reach_just_their_range,
        a_range_outside_panics_and_changes_nothing,
        bytes_pass_from_a_pipe_through_two_streams_to_a_pipe,
    ],
}
