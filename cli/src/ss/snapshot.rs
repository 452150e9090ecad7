//! A snapshot of the preloaded processes' TCP sockets. It joins the kernel's socket table with the
//! statistics that each process publishes in shared memory, into one entry for each socket.

use std::fs;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result};
use itertools::Itertools;
use rsocket_core::config::stats::{
    Counts, FallbackCause, NOT_BUSY, ProcessFlag, SocketStatus, UNSEEN_CALLS,
};

use super::kernel::{CLOSED, ESTABLISHED, LISTEN, Tables, TcpSocket};
use super::process::Process;
use crate::output::escape;

/// A process that has a socket open.
#[derive(serde::Serialize)]
pub struct Holder {
    pub pid: u32,
    pub name: String,
    pub fd: i32,
}

/// One TCP socket. Its strings have been escaped for a terminal.
pub struct Socket {
    pub inode: u64,
    pub state: &'static str,
    pub local: SocketAddr,
    pub peer: Option<SocketAddr>,
    pub holders: Vec<Holder>,
    pub provider: Option<String>,
    /// `None` for a listener, and if neither the kernel nor a record tells.
    pub counts: Option<Counts>,
    pub cause: Option<FallbackCause>,
}

pub struct Snapshot {
    pub sockets: Vec<Socket>,
    pub warnings: Vec<String>,
    pub taken: Instant,
}

impl Snapshot {
    pub fn of_host() -> Result<Self> {
        fs::read_link("/proc/self").context("/proc is not mounted")?;
        let processes = procfs::process::all_processes().context("cannot list /proc")?;
        Ok(Self::of(processes.flatten().map(|it| it.pid as u32)))
    }

    pub fn of(pids: impl IntoIterator<Item = u32>) -> Self {
        let processes: Vec<_> = pids.into_iter().filter_map(Process::inspect).collect();
        let each = processes.iter();
        let pairs = each.flat_map(|it| it.sockets.keys().map(move |&inode| (inode, it)));
        let holders = pairs.into_group_map();
        let mut tables = Tables::default();
        let join = |(inode, holders): (u64, Vec<&Process>)| {
            Socket::join(inode, &holders, tables.find(inode, holders[0].pid))
        };
        let mut sockets: Vec<_> = holders.into_iter().filter_map(join).collect();
        sockets.sort_by_key(|it| (it.holders[0].pid, !it.is_listener(), it.holders[0].fd));
        let warning = |process: &Process| {
            let (name, pid, error) = (&process.name, process.pid, process.board_error?);
            let what = format_args!("the status of {name} ({pid})");
            Some(format!("warning: {what} cannot be read: {error}"))
        };
        let warnings = processes.iter().filter_map(warning).collect();
        Self {
            sockets,
            warnings,
            taken: Instant::now(),
        }
    }
}

impl Socket {
    pub fn is_listener(&self) -> bool {
        self.state == LISTEN
    }

    /// `None` if the socket is not a TCP socket, or has neither listened nor connected.
    fn join(inode: u64, holders: &[&Process], kernel: Option<&TcpSocket>) -> Option<Self> {
        let records = holders.iter().filter_map(|it| it.records.get(&inode));
        let record = records.max_by_key(|(status, counts)| (status.relevance(), counts.on_tcp()));
        let status = record.map(|(status, _)| status);
        let state = match (kernel, status) {
            (Some(kernel), _) => kernel.state,
            (None, Some(status)) if status.is_listener => LISTEN,
            (None, Some(status)) if status.provider.is_some() => ESTABLISHED,
            (None, status) => status?.peer.map(|_| CLOSED)?,
        };
        // The record comes first: for a proxy socket, the kernel has only the proxy's addresses.
        let recorded = status.and_then(|it| it.local);
        let local = recorded.or(kernel.map(|it| it.local))?;
        let peer = status.and_then(|it| it.peer).or(kernel.map(|it| it.peer));
        let counts = [record.map(|it| it.1), kernel.and_then(|it| it.counts)];
        let counts = counts.into_iter().flatten().reduce(Counts::max_each);
        let holder = |process: &&Process| Holder {
            pid: process.pid,
            name: process.name.clone(),
            fd: process.sockets[&inode],
        };
        let escaped = |cause: FallbackCause| (&*escape(cause.code), &*escape(cause.text)).into();
        let cause = cause(holders, status, kernel).map(escaped);
        let is_stopped = holders.iter().all(|holder| holder.cause_for_all.is_some());
        let provider = status.and_then(|status| status.provider.as_ref());
        Some(Self {
            inode,
            state,
            local,
            peer: peer.filter(|_| state != LISTEN),
            holders: holders.iter().map(holder).collect(),
            provider: provider.filter(|_| !is_stopped).map(escape),
            counts: counts.filter(|_| state != LISTEN),
            cause,
        })
    }
}

/// Why a socket is on TCP: as its processes state it, or else as inferred from its traffic.
fn cause(
    holders: &[&Process],
    status: Option<&SocketStatus>,
    kernel: Option<&TcpSocket>,
) -> Option<FallbackCause> {
    if holders.iter().all(|holder| holder.cause_for_all.is_some()) {
        return holders[0].cause_for_all.clone();
    }
    if let Some(status) = status {
        return status.cause.clone();
    }
    let kernel = kernel.filter(|kernel| kernel.state != LISTEN)?;
    let stated = |it: &&Process| it.cause_for_all.clone().or(it.cause_for_rest.clone());
    let stated = holders.iter().find_map(stated);
    let has_received = holders.iter().any(|holder| holder.has_received);
    let inferred = match (kernel.is_surely_busy, has_received) {
        (false, _) => NOT_BUSY,
        (true, true) => ProcessFlag::HasReceived.cause(),
        (true, false) => UNSEEN_CALLS,
    };
    Some(stated.unwrap_or_else(|| inferred.into()))
}
