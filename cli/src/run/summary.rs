//! `rsocket run --summary`: stays as the program's parent, and adds up the records that every
//! process under it leaves on one board. The record of one that is killed is still there.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rsocket_core::config::settings::{Mode, SUMMARY, Settings};
use rsocket_core::config::stats::{Board, Cause, Counts, Facts, Flag, NOT_BUSY, Record};
use rsocket_sys::Descriptor;

use crate::output::{complain, escape, plural, size};
use crate::sys::{self, Child};

/// How often the records of connections that have ended are freed for others.
const SWEEP: Duration = Duration::from_millis(100);

/// `execute` returns only if it fails, with the status for that.
pub fn run(execute: impl FnOnce() -> u8) -> io::Result<u8> {
    let (board, low) = Board::create()?;
    // It may have the number of a standard descriptor that the caller has closed.
    let file = Descriptor::transient(rustix::io::fcntl_dupfd_cloexec(&low, 3)?);
    drop(low);
    let own_folder = std::fs::canonicalize("/proc/self")?;
    sys::set_variable(SUMMARY, own_folder.join(format!("fd/{}", file.as_raw_fd())));

    let (child, mut tally) = (Child::start(execute, file.as_raw_fd())?, Tally::default());
    let status = loop {
        if let Some(status) = child.wait(SWEEP)? {
            break status;
        }
        for record in board.records(&file).filter(|record| record.has_ended()) {
            tally.add(record);
            record.free();
        }
    };
    if child.has_started {
        board.records(&file).for_each(|record| tally.add(record));
        complain(tally.report());
    }
    board.abandon();
    Ok(sys::end_like(status))
}

#[derive(Default)]
struct Total {
    connections: u64,
    on_ring: u64,
    on_tcp: u64,
}

#[derive(Default)]
struct Tally {
    /// By whether they were accelerated, and the reason if most of their bytes were not.
    totals: BTreeMap<(bool, Option<Cause>), Total>,
    /// Connections that several processes may report, by inode.
    shared: HashMap<u64, (Facts, Counts)>,
}

impl Tally {
    fn add(&mut self, record: &Record) {
        let counts = record.counts();
        let Some(facts) = record.facts().filter(|facts| !facts.is_listener) else {
            return;
        };
        if !facts.is_shared {
            return self.count(facts, counts);
        }
        let first = || (facts.clone(), counts);
        let known = self.shared.entry(facts.inode).or_insert_with(first);
        known.1 = known.1.or_more(counts);
        if facts.relevance() >= known.0.relevance() {
            known.0 = facts;
        }
    }

    fn count(&mut self, facts: Facts, counts: Counts) {
        let cause = facts.cause.unwrap_or_else(|| NOT_BUSY.into());
        // It may never have connected.
        if counts == Counts::default() && facts.peer.is_none() {
            return;
        }
        let is_accelerated = counts.on_ring() > 0;
        let is_explained =
            !is_accelerated || counts.on_tcp() > counts.on_ring() && cause.code != NOT_BUSY.0;
        let total = self
            .totals
            .entry((is_accelerated, is_explained.then_some(cause)))
            .or_default();
        total.connections += 1;
        total.on_ring = total.on_ring.saturating_add(counts.on_ring());
        total.on_tcp = total.on_tcp.saturating_add(counts.on_tcp());
    }

    fn report(mut self) -> String {
        for (facts, counts) in std::mem::take(&mut self.shared).into_values() {
            self.count(facts, counts);
        }
        if self.totals.is_empty() {
            return match Settings::from_env() {
                Ok(settings) if settings.mode == Mode::Off => {
                    format!("no connection was accelerated, because {}", Flag::Off.cause().1)
                }
                Ok(settings) if !settings.programs.is_everything() => {
                    "no connection was accelerated: none carried data in a program that RSOCKET_PROGRAMS chooses".into()
                }
                _ => "no connection was accelerated: the library saw none carry data".into(),
            };
        }
        let sum =
            |part: fn(&Total) -> u64| self.totals.values().map(part).fold(0, u64::saturating_add);
        let (on_ring, on_tcp) = (sum(|total| total.on_ring), sum(|total| total.on_tcp));
        let all = on_ring.saturating_add(on_tcp);
        // Rounded down, so that 100% means all.
        let permille = u128::from(on_ring) * 1000 / u128::from(all.max(1));
        let mut text = format!(
            "accelerated {} of {}, and {} of {} ({}.{}%)",
            self.totals
                .iter()
                .filter(|(key, _)| key.0)
                .map(|(_, total)| total.connections)
                .sum::<u64>(),
            plural(sum(|total| total.connections), "connection"),
            size(on_ring),
            size(all),
            permille / 10,
            permille % 10
        );
        let rest = self
            .totals
            .iter()
            .filter_map(|((is_accelerated, cause), total)| {
                Some((is_accelerated, cause.as_ref()?, total))
            });
        let mut rest: Vec<_> = rest.collect();
        rest.sort_by_key(|(.., total)| std::cmp::Reverse(total.on_tcp));
        for (&is_accelerated, cause, total) in rest {
            let how = if is_accelerated { "mostly on" } else { "on" };
            let (connections, bytes) =
                (plural(total.connections, "connection"), size(total.on_tcp));
            let (why, code) = (escape(&cause.text), escape(&cause.code));
            let _ = write!(
                text,
                "\n  {connections}, {bytes}, {how} TCP: {why} [{code}]"
            );
        }
        text
    }
}
