//! `rsocket run --summary`: stays as the program's parent, and adds up the per-connection
//! statistics that every process under it writes to one shared memory file. A killed process's
//! records remain.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rsocket_core::config::settings::{Mode, SUMMARY, Settings};
use rsocket_core::config::stats::{
    Board, Counts, FallbackCause, NOT_BUSY, ProcessFlag, Record, SocketStatus,
};
use rsocket_sys::Descriptor;

use crate::output::{escape, plural, print_error, size};
use crate::sys::{self, Child};

/// How often the records of connections that have ended are freed for others.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// Calls `execute` in a child, where it returns only if it fails, with the exit status for that.
pub fn run(execute: impl FnOnce() -> u8) -> io::Result<u8> {
    let (board, low) = Board::create()?;
    // The new file may have taken a standard fd that the caller had closed.
    let file = Descriptor::transient(rustix::io::fcntl_dupfd_cloexec(&low, 3)?);
    drop(low);
    let own_folder = std::fs::canonicalize("/proc/self")?;
    sys::set_variable(SUMMARY, own_folder.join(format!("fd/{}", file.as_raw_fd())));

    let (child, mut tally) = (Child::start(execute, file.as_raw_fd())?, Tally::default());
    let status = loop {
        if let Some(status) = child.relay_signal_and_poll(SWEEP_INTERVAL)? {
            break status;
        }
        for record in board.records(&file).filter(|record| record.has_ended()) {
            tally.add(record);
            record.free();
        }
    };
    if child.has_started {
        board.records(&file).for_each(|record| tally.add(record));
        print_error(tally.report());
    }
    board.stop_collecting();
    Ok(sys::mirror_exit(status))
}

#[derive(Default)]
struct Total {
    connections: u64,
    on_ring: u64,
    on_tcp: u64,
}

impl Total {
    fn add(&mut self, connections: u64, on_ring: u64, on_tcp: u64) {
        self.connections += connections;
        self.on_ring = self.on_ring.saturating_add(on_ring);
        self.on_tcp = self.on_tcp.saturating_add(on_tcp);
    }
}

#[derive(Default)]
struct Tally {
    /// Keyed by whether the connections were accelerated, and the reason if they were mostly on TCP.
    totals: BTreeMap<(bool, Option<FallbackCause>), Total>,
    /// Connections that several processes may report, by inode.
    shared: HashMap<u64, (SocketStatus, Counts)>,
}

impl Tally {
    fn add(&mut self, record: &Record) {
        let counts = record.counts();
        let Some(status) = record.status().filter(|status| !status.is_listener) else {
            return;
        };
        if !status.is_shared {
            return self.count(status, counts);
        }
        let first = || (status.clone(), counts);
        let known = self.shared.entry(status.inode).or_insert_with(first);
        known.1 = known.1.max_each(counts);
        if status.relevance() >= known.0.relevance() {
            known.0 = status;
        }
    }

    fn count(&mut self, status: SocketStatus, counts: Counts) {
        let cause = status.cause.unwrap_or_else(|| NOT_BUSY.into());
        // Such a socket may never have connected.
        if counts == Counts::default() && status.peer.is_none() {
            return;
        }
        let is_accelerated = counts.on_ring() > 0;
        let is_explained =
            !is_accelerated || counts.on_tcp() > counts.on_ring() && cause.code != NOT_BUSY.0;
        let key = (is_accelerated, is_explained.then_some(cause));
        let total = self.totals.entry(key).or_default();
        total.add(1, counts.on_ring(), counts.on_tcp());
    }

    fn report(mut self) -> String {
        for (status, counts) in std::mem::take(&mut self.shared).into_values() {
            self.count(status, counts);
        }
        if self.totals.is_empty() {
            return format!("no connection was accelerated{}", why_no_records());
        }
        let (mut all, mut accelerated, mut reasons) = (Total::default(), 0, Vec::new());
        for ((is_accelerated, cause), total) in self.totals {
            all.add(total.connections, total.on_ring, total.on_tcp);
            accelerated += if is_accelerated { total.connections } else { 0 };
            reasons.extend(cause.map(|cause| (is_accelerated, cause, total)));
        }
        let bytes = all.on_ring.saturating_add(all.on_tcp);
        // Rounded down, so that 100% means all.
        let percent = (u128::from(all.on_ring) * 1000 / u128::from(bytes.max(1))) as f64 / 10.0;
        let (count, part) = (plural(all.connections, "connection"), size(all.on_ring));
        let mut text = format!("accelerated {accelerated} of {count}, ");
        text += &format!("and {part} of {} ({percent:.1}%)", size(bytes));
        reasons.sort_by_key(|(.., total)| std::cmp::Reverse(total.on_tcp));
        for (is_accelerated, cause, total) in reasons {
            let how = if is_accelerated { "mostly on" } else { "on" };
            let (count, bytes) = (plural(total.connections, "connection"), size(total.on_tcp));
            let (why, code) = (escape(&cause.text), escape(&cause.code));
            text += &format!("\n  {count}, {bytes}, {how} TCP: {why} [{code}]");
        }
        text
    }
}

fn why_no_records() -> String {
    match Settings::from_env().unwrap_or_default() {
        settings if settings.mode == Mode::Off => {
            format!(", because {}", ProcessFlag::Off.cause().1)
        }
        settings if settings.programs.is_everything() => ": the library saw none carry data".into(),
        _ => ": none carried data in a program that RSOCKET_PROGRAMS chooses".into(),
    }
}
