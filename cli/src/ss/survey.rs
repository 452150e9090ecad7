//! Joins what the kernel and each process's board say into one entry for each socket.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use rsocket_core::config::stats::{Cause, Counts, Facts, Flag, NOT_BUSY, UNSEEN_CALLS};

use super::kernel::{CLOSED, ESTABLISHED, LISTEN, Tables, TcpSocket};
use super::process::Process;
use crate::output::escape;

pub struct Holder {
    pub pid: u32,
    pub name: String,
    pub fd: i32,
}

/// Its text has been escaped.
pub struct Socket {
    pub inode: u64,
    pub state: &'static str,
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
    pub holders: Vec<Holder>,
    pub provider: Option<String>,
    /// `None` for a listener, and if neither the kernel nor a record tells.
    pub counts: Option<Counts>,
    pub cause: Option<Cause>,
}

pub struct Survey {
    pub sockets: Vec<Socket>,
    pub warnings: Vec<String>,
}

impl Survey {
    pub fn of_host() -> Result<Self> {
        fs::read_link("/proc/self").context("/proc is not mounted")?;
        let entries = fs::read_dir("/proc")
            .context("cannot list /proc")?
            .flatten();
        Ok(Self::of(entries.filter_map(|entry| {
            entry.file_name().to_str()?.parse().ok()
        })))
    }

    pub fn of(pids: impl IntoIterator<Item = u32>) -> Self {
        let processes: Vec<_> = pids.into_iter().filter_map(Process::inspect).collect();
        let mut holders = BTreeMap::<u64, Vec<&Process>>::new();
        for process in &processes {
            for &inode in process.sockets.keys() {
                holders.entry(inode).or_default().push(process);
            }
        }
        let mut tables = Tables::default();
        let join = |(inode, holders): (u64, Vec<&Process>)| {
            Socket::join(inode, &holders, tables.find(inode, holders[0].pid))
        };
        let mut sockets: Vec<_> = holders.into_iter().filter_map(join).collect();
        sockets.sort_by_key(|socket| {
            (
                socket.holders[0].pid,
                !socket.is_listener(),
                socket.holders[0].fd,
            )
        });
        let warning = |process: &Process| {
            let Process { name, pid, .. } = process;
            Some(format!(
                "warning: the status of {name} ({pid}) cannot be read: {}",
                process.board_error?
            ))
        };
        let warnings = processes.iter().filter_map(warning).collect();
        Self { sockets, warnings }
    }
}

impl Socket {
    pub fn is_listener(&self) -> bool {
        self.state == LISTEN
    }

    /// `None` if it is not a TCP socket, or has neither listened nor connected.
    fn join(inode: u64, holders: &[&Process], kernel: Option<&TcpSocket>) -> Option<Self> {
        let records = holders
            .iter()
            .filter_map(|holder| holder.records.get(&inode));
        let record = records.max_by_key(|(facts, counts)| (facts.relevance(), counts.on_tcp()));
        let facts = record.map(|(facts, _)| facts);
        let state = match (kernel, facts) {
            (Some(kernel), _) => kernel.state,
            (None, Some(facts)) if facts.is_listener => LISTEN,
            (None, Some(facts)) if facts.provider.is_some() => ESTABLISHED,
            (None, facts) => facts?.peer.map(|_| CLOSED)?,
        };
        // The kernel's are a stand-in's, if the socket has one.
        let local = facts
            .and_then(|facts| facts.local)
            .or(kernel.map(|kernel| kernel.local))?;
        let peer = facts
            .and_then(|facts| facts.peer)
            .or(kernel.map(|kernel| kernel.peer));
        let counts = [
            record.map(|record| record.1),
            kernel.and_then(|kernel| kernel.counts),
        ];
        let holder = |process: &&Process| Holder {
            pid: process.pid,
            name: process.name.clone(),
            fd: process.sockets[&inode],
        };
        let cause = cause(holders, facts, kernel).map(|Cause { code, text }| Cause {
            code: escape(code),
            text: escape(text),
        });
        let is_stopped = holders.iter().all(|holder| holder.cause_for_all.is_some());
        let provider = facts.and_then(|facts| facts.provider.as_ref());
        Some(Self {
            inode,
            state,
            local,
            peer: peer.filter(|_| state != LISTEN),
            holders: holders.iter().map(holder).collect(),
            provider: provider.filter(|_| !is_stopped).map(escape),
            counts: counts
                .into_iter()
                .flatten()
                .reduce(Counts::or_more)
                .filter(|_| state != LISTEN),
            cause,
        })
    }
}

fn cause(holders: &[&Process], facts: Option<&Facts>, kernel: Option<&TcpSocket>) -> Option<Cause> {
    if holders.iter().all(|holder| holder.cause_for_all.is_some()) {
        return holders[0].cause_for_all.clone();
    }
    if let Some(facts) = facts {
        return facts.cause.clone();
    }
    let kernel = kernel.filter(|kernel| kernel.state != LISTEN)?;
    let stated = holders.iter().find_map(|holder| {
        holder
            .cause_for_all
            .as_ref()
            .or(holder.cause_for_rest.as_ref())
    });
    let inferred = match (
        kernel.is_surely_busy,
        holders.iter().any(|holder| holder.has_received),
    ) {
        (false, _) => NOT_BUSY,
        (true, true) => Flag::HasReceived.cause(),
        (true, false) => UNSEEN_CALLS,
    };
    Some(stated.cloned().unwrap_or_else(|| inferred.into()))
}
