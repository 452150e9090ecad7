//! Fuzzes the scan of ELF objects for inline system calls.

use std::cell::Cell;

use rsocket_intercept::scan::{Progress, Scan, ScanError, Site, Source};
use rustix::io::Errno;

use crate::target::{Target, reach, reach_if};

pub const TARGET: Target = Target {
    name: "scanner",
    goals: &[
        "a file is refused",
        "a call is excused",
        "a call is found",
        "a number is unknown",
        "a wrapper is unused",
        "an Arm call is found",
    ],
    body: |input| {
        let outcome = scan(&input);
        let slow = Slow {
            bytes: input,
            is_ready: Cell::new(false),
        };
        assert_eq!(
            scan(&slow),
            outcome,
            "waiting for a read changed the outcome"
        );
        let Ok(sites) = outcome else {
            return reach("a file is refused");
        };
        assert!(sites.is_sorted_by(|one, next| one.address() < next.address()));
        for site in sites {
            let text = site.to_string();
            if text.starts_with("an unknown") {
                assert!(site.matters());
                reach("a number is unknown");
            } else if text.starts_with("an unused") {
                reach("a wrapper is unused");
            } else if site.matters() {
                reach("a call is found");
                reach_if(input[MACHINE] == AARCH64, "an Arm call is found");
            } else {
                reach("a call is excused");
            }
        }
    },
};

/// The offset of `e_machine`.
const MACHINE: usize = 18;
const AARCH64: u8 = 183;

fn scan(file: &dyn Source) -> Result<Vec<Site>, ScanError> {
    let (mut scan, mut sites) = (Scan::with_harmless_sites(), Vec::new());
    loop {
        match scan.step(file) {
            Ok(Progress::More) | Err(ScanError::Read(Errno::AGAIN)) => {}
            Ok(Progress::Found(site)) => sites.push(site),
            Ok(Progress::Clean) => return Ok(sites),
            Err(error) => return Err(error),
        }
    }
}

/// A file whose every read must be tried twice.
struct Slow<'a> {
    bytes: &'a [u8],
    is_ready: Cell<bool>,
}

impl Source for Slow<'_> {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> rustix::io::Result<()> {
        if self.is_ready.replace(!self.is_ready.get()) {
            self.bytes.read_at(offset, into)
        } else {
            Err(Errno::AGAIN)
        }
    }
}
