//! Broken files, slow files, and the size of a step.

use std::cell::{Cell, RefCell};

use rsocket_intercept::scan::{Progress, Scan, ScanError, Source};
use rustix::io::Errno;

use crate::support::{finish, names};
use crate::x86_64::assemble;

const PROGRAM: &str = "nop; function raw; mov rax, rdi; syscall; ret; done
    function f; mov edi, 3; call raw; xor eax, eax; syscall; ret; done";

fn outcome(object: &[u8]) -> Result<Vec<String>, ScanError> {
    finish(Scan::default(), &object).map(|sites| names(&sites))
}

fn word(object: &[u8], at: usize) -> usize {
    u64::from_le_bytes(*object[at..].first_chunk().unwrap()) as usize
}

/// The file offset and size of each `PT_LOAD` segment.
fn loaded(object: &[u8]) -> Vec<std::ops::Range<usize>> {
    let headers = (0..usize::from(object[56])).map(|index| 64 + 56 * index);
    let loads = headers.filter(|&at| word(object, at) as u32 == libc::PT_LOAD);
    loads
        .map(|at| word(object, at + 8)..word(object, at + 8) + word(object, at + 32))
        .collect()
}

/// Notes each read, and fails every other one if `is_slow`.
#[derive(Default)]
struct Watched {
    object: Vec<u8>,
    is_slow: bool,
    has_failed: Cell<bool>,
    reads: RefCell<Vec<std::ops::Range<usize>>>,
}

impl Source for Watched {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> rustix::io::Result<()> {
        if self.is_slow && !self.has_failed.replace(!self.has_failed.get()) {
            into.fill(0xff);
            return Err(Errno::AGAIN);
        }
        self.reads
            .borrow_mut()
            .push(offset as usize..offset as usize + into.len());
        self.object.as_slice().read_at(offset, into)
    }
}

#[test]
fn a_truncated_file_is_an_error() {
    let object = assemble("function f; ret; done");
    let end = loaded(&object).last().unwrap().end;
    assert_eq!(outcome(&object[..end]), Ok(vec![]));
    for length in (0..end).rev().step_by(37) {
        assert_eq!(
            outcome(&object[..length]),
            Err(ScanError::Read(Errno::IO)),
            "{length}"
        );
    }
}

#[test]
fn a_corrupt_header_is_an_error_and_stays_one() {
    let object = assemble(PROGRAM);
    for (at, byte, error) in [
        (0, 0, ScanError::NotElf),
        (4, 1, ScanError::NotElf),
        (5, 2, ScanError::NotElf),
        (18, 3, ScanError::Machine(3)),
        (39, 0xff, ScanError::Headers),
        (54, 1, ScanError::Headers),
        (56, 0, ScanError::Headers),
        (57, 0xff, ScanError::Headers),
        (64 + 23, 0xff, ScanError::Headers),
        (64 + 33, 0x7f, ScanError::Headers),
    ] {
        let mut object = object.clone();
        object[at] = byte;
        let mut scan = Scan::default();
        for _ in 0..2 {
            assert_eq!(scan.step(&&object[..]), Err(error.clone()), "{at}");
        }
    }
}

#[test]
fn corrupt_unwind_tables_hide_no_site() {
    let object = assemble(PROGRAM);
    let tables = loaded(&object)[2].clone();
    assert_eq!(object[tables.start..][..4], [1, 0x1b, 3, 0x3b]);
    for at in tables {
        for byte in [0, 0x7f, 0xff] {
            let mut object = object.clone();
            object[at] = byte;
            assert_ne!(outcome(&object), Ok(vec![]), "{byte} at {at}");
        }
    }
}

#[test]
fn a_read_that_must_wait_loses_nothing_and_only_loaded_bytes_are_read() {
    let file = Watched {
        object: assemble(PROGRAM),
        is_slow: true,
        ..Watched::default()
    };
    let (mut scan, mut sites, mut waits) = (Scan::default(), Vec::new(), 0);
    loop {
        match scan.step(&file) {
            Ok(Progress::Clean) => break,
            Ok(Progress::Found(site)) => sites.push(site),
            Ok(Progress::More) => {}
            Err(error) => {
                assert_eq!(error, ScanError::Read(Errno::AGAIN));
                waits += 1;
            }
        }
    }
    assert_eq!(names(&sites), ["close", "read"]);
    assert_eq!(waits, file.reads.borrow().len());
    let segments = loaded(&file.object);
    for read in file.reads.take() {
        assert!(
            segments
                .iter()
                .any(|it| it.start <= read.start && read.end <= it.end),
            "{read:?}"
        );
    }
}

#[test]
fn a_small_object_takes_one_step() {
    let object = assemble("function f; mov eax, 39; syscall; ret; done");
    assert_eq!(Scan::default().step(&&object[..]), Ok(Progress::Clean));
}

#[test]
fn long_searches_and_long_functions_take_many_steps() {
    for (source, most_per_step) in [
        (".fill 2000000, 1, 0x90", 256 * 1024),
        // The search reads it in one chunk. The small reads that decode it are spread out.
        (
            "function f; .fill 30000, 1, 0x90; mov eax, 39; syscall; ret; done",
            36 * 1024,
        ),
    ] {
        let file = Watched {
            object: assemble(source),
            ..Watched::default()
        };
        let mut scan = Scan::default();
        while {
            let progress = scan.step(&file).unwrap();
            let bytes: usize = file.reads.take().iter().map(|read| read.len()).sum();
            assert!(bytes <= most_per_step, "{bytes}");
            progress != Progress::Clean
        } {}
    }
}

#[test]
fn a_scan_can_move_to_another_thread() {
    let object = assemble(PROGRAM);
    let mut scan = Scan::default();
    while scan.step(&&object[..]) == Ok(Progress::More) {}
    let rest = std::thread::spawn(move || finish(scan, &&object[..]));
    assert_eq!(names(&rest.join().unwrap().unwrap()), ["read"]);
}
