//! Formats a snapshot of sockets as the table or the JSON of `rsocket ss`.

use std::collections::HashMap;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use rsocket_core::config::stats::Counts;
use serde_json::{Value, json};

use super::filter::Filter;
use super::snapshot::{Snapshot, Socket};
use crate::output::size;

const HEADINGS: [&str; 10] = [
    "State", "Local", "Peer", "Process", "Via", "Ring-out", "Ring-in", "TCP-out", "TCP-in",
    "Reason",
];
const COUNTS: [&str; 4] = ["ring_sent", "ring_received", "tcp_sent", "tcp_received"];

pub struct View<'a> {
    pub sockets: Vec<&'a Socket>,
    /// With `--watch`: each socket's counts in the previous snapshot, and that snapshot's age.
    previous: Option<(HashMap<u64, Counts>, Duration)>,
}

fn columns(it: Counts) -> [u64; 4] {
    [it.ring_sent, it.ring_received, it.tcp_sent, it.tcp_received]
}

impl<'a> View<'a> {
    pub fn new(now: &'a Snapshot, filter: &Filter, previous: Option<&Snapshot>) -> Self {
        let counts = |socket: &Socket| Some((socket.inode, socket.counts?));
        let remember = |then: &Snapshot| {
            let counts = then.sockets.iter().filter_map(counts);
            (counts.collect(), now.taken - then.taken)
        };
        Self {
            sockets: now.sockets.iter().filter(|it| filter.passes(it)).collect(),
            previous: previous.map(remember),
        }
    }

    /// In bytes a second. A new socket has moved all of its bytes since the previous snapshot.
    fn rates(&self, socket: &Socket) -> Option<[u64; 4]> {
        let ((counts, age), now) = (self.previous.as_ref()?, columns(socket.counts?));
        let before = columns(counts.get(&socket.inode).copied().unwrap_or_default());
        let moved = |column: usize| now[column].saturating_sub(before[column]) as f64;
        Some([0, 1, 2, 3].map(|column| (moved(column) / age.as_secs_f64()) as u64))
    }

    pub fn to_table(&self) -> String {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).add_row(HEADINGS);
        table.add_rows(self.sockets.iter().map(|socket| self.row(socket)));
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
            if (5..9).contains(&column.index) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        table.trim_fmt() + "\n"
    }

    fn row(&self, socket: &Socket) -> [String; 10] {
        let (amounts, unit) = match self.previous {
            Some(_) => (self.rates(socket), "/s"),
            None => (socket.counts.map(columns), ""),
        };
        let amount = |column: usize| amounts.map_or("-".into(), |all| size(all[column]) + unit);
        let first = &socket.holders[0];
        let others = match socket.holders.len() - 1 {
            0 => String::new(),
            others => format!("+{others}"),
        };
        let via = match (&socket.provider, &socket.cause) {
            (Some(provider), _) => provider,
            (None, None) => "auto",
            (None, Some(_)) => "tcp",
        };
        let reason = socket.cause.as_ref();
        [
            socket.state.into(),
            socket.local.to_string(),
            socket.peer.map_or("*".into(), |peer| peer.to_string()),
            format!("{}({}){others}", first.name, first.pid),
            via.into(),
            amount(0),
            amount(1),
            amount(2),
            amount(3),
            reason.map_or(String::new(), |it| format!("{} [{}]", it.text, it.code)),
        ]
    }

    pub fn to_json(&self) -> Value {
        let sockets = self.sockets.iter().map(|socket| self.object(socket));
        json!({ "format_version": 1, "sockets": sockets.collect::<Value>() })
    }

    fn object(&self, socket: &Socket) -> Value {
        let named = |amounts: [u64; 4]| COUNTS.into_iter().zip(amounts).collect::<Value>();
        let mut object = json!({
            "state": socket.state,
            "local": socket.local,
            "peer": socket.peer,
            "inode": socket.inode,
            "processes": socket.holders,
            "provider": socket.provider,
            "bytes": socket.counts.map(columns).map(named),
            "reason": socket.cause.as_ref().map(|cause| json!({ "code": cause.code, "text": cause.text })),
        });
        if self.previous.is_some() {
            object["bytes_per_second"] = json!(self.rates(socket).map(named));
        }
        object
    }
}
