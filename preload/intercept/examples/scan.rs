//! Prints every inline system call in the ELF files that are named, and its processor time.
//!
//! usage: cargo run --release -p rsocket-intercept --example scan FILE...

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rsocket_intercept::scan::{Progress, Scan, Source};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

struct OnDisk(File);

impl Source for OnDisk {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> rustix::io::Result<()> {
        let result = self.0.read_exact_at(into, offset);
        result.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

fn scan(path: &str) -> Result<(), Box<dyn std::error::Error>> {
    let file = OnDisk(File::open(path)?);
    let mut scan = Scan::with_harmless_sites();
    let (mut steps, mut total, mut longest) = (0, Duration::ZERO, Duration::ZERO);
    loop {
        let start = processor_time();
        let progress = scan.step(&file)?;
        let time = processor_time() - start;
        (steps, total, longest) = (steps + 1, total + time, longest.max(time));
        match progress {
            Progress::More => {}
            Progress::Found(site) if site.matters() => println!("{path}: matters: {site}"),
            Progress::Found(site) => println!("{path}: harmless: {site}"),
            Progress::Clean => break,
        }
    }
    let (total, longest) = (total.as_micros(), longest.as_micros());
    println!("{path}: cost: {total} us in {steps} steps, the longest {longest} us");
    Ok(())
}

fn main() {
    for path in std::env::args().skip(1) {
        if let Err(error) = scan(&path) {
            println!("{path}: error: {error}");
        }
    }
}
