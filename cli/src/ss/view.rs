//! A survey as a table or as JSON.

use std::collections::HashMap;
use std::time::Duration;

use rsocket_core::config::stats::Counts;
use serde_json::{Value, json};

use super::filter::Filter;
use super::survey::{Socket, Survey};
use crate::output::{size, table};

const HEADINGS: [&str; 10] = [
    "State", "Local", "Peer", "Process", "Via", "Ring-out", "Ring-in", "TCP-out", "TCP-in",
    "Reason",
];
const COUNTS: [&str; 4] = ["ring_sent", "ring_received", "tcp_sent", "tcp_received"];

/// The survey before this one, for rates.
pub struct Earlier {
    counts: HashMap<u64, Counts>,
    age: Duration,
}

pub struct View<'a> {
    sockets: Vec<&'a Socket>,
    earlier: Option<Earlier>,
}

fn columns(counts: Counts) -> [u64; 4] {
    [
        counts.ring_sent,
        counts.ring_received,
        counts.tcp_sent,
        counts.tcp_received,
    ]
}

impl Earlier {
    pub fn new(survey: &Survey, age: Duration) -> Self {
        let counts = |socket: &Socket| Some((socket.inode, socket.counts?));
        let counts = survey.sockets.iter().filter_map(counts).collect();
        Self { counts, age }
    }

    /// In bytes a second. A socket that is new has moved all of its bytes since then.
    fn rates(&self, socket: &Socket) -> Option<[u64; 4]> {
        let now = columns(socket.counts?);
        let before = self
            .counts
            .get(&socket.inode)
            .copied()
            .map(columns)
            .unwrap_or_default();
        let moved = |column: usize| now[column].saturating_sub(before[column]) as f64;
        Some(std::array::from_fn(|column| {
            (moved(column) / self.age.as_secs_f64()) as u64
        }))
    }
}

impl<'a> View<'a> {
    pub fn new(survey: &'a Survey, filter: &Filter, earlier: Option<Earlier>) -> Self {
        let sockets = survey
            .sockets
            .iter()
            .filter(|socket| filter.passes(socket))
            .collect();
        Self { sockets, earlier }
    }

    pub fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    pub fn to_table(&self) -> String {
        let rows = self.sockets.iter().map(|socket| self.row(socket));
        let rows: Vec<_> = [HEADINGS.map(String::from)]
            .into_iter()
            .chain(rows)
            .collect();
        table(&rows, 5..9)
    }

    fn row(&self, socket: &Socket) -> [String; 10] {
        let (amounts, unit) = match &self.earlier {
            Some(earlier) => (earlier.rates(socket), "/s"),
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
        let reason = socket
            .cause
            .as_ref()
            .map(|cause| format!("{} [{}]", cause.text, cause.code));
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
            reason.unwrap_or_default(),
        ]
    }

    pub fn to_json(&self) -> Value {
        let sockets = self.sockets.iter().map(|socket| self.object(socket));
        json!({ "format_version": 1, "sockets": sockets.collect::<Value>() })
    }

    fn object(&self, socket: &Socket) -> Value {
        let named = |amounts: [u64; 4]| COUNTS.into_iter().zip(amounts).collect::<Value>();
        let holders = socket.holders.iter();
        let holders =
            holders.map(|each| json!({ "pid": each.pid, "name": each.name, "fd": each.fd }));
        let mut object = json!({
            "state": socket.state,
            "local": socket.local,
            "peer": socket.peer,
            "inode": socket.inode,
            "processes": holders.collect::<Value>(),
            "provider": socket.provider,
            "bytes": socket.counts.map(columns).map(named),
            "reason": socket.cause.as_ref().map(|cause| json!({ "code": cause.code, "text": cause.text })),
        });
        if let Some(earlier) = &self.earlier {
            object["bytes_per_second"] = json!(earlier.rates(socket).map(named));
        }
        object
    }
}
