//! Faults on a Soft-RoCE link, undone on drop. A hardware NIC's RDMA traffic never passes through `tc`.

use crate::host::{BOTH_HOSTS, Host, eventually, variable};
use crate::program::{Program, TIME_LIMIT};

const ROCE: &str = "protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff";

/// The queue is long enough never to overflow.
const NETEM: &str = "netem limit 100000";

/// A change to one host, and the commands that undo it.
struct Change {
    host: Host,
    undo: Vec<String>,
}

impl Change {
    #[track_caller]
    fn make(host: Host, command: &str, undo: Vec<String>) -> Self {
        host.run(command);
        Self { host, undo }
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let undo = || {
            for command in &self.undo {
                self.host.run(command);
            }
            let show = format!("rdma link show {}/1", variable("TEST_DEVICE"));
            eventually("the port is active", || {
                self.host.run(&show).contains("ACTIVE")
            });
        };
        // A second panic on this thread would abort the process before the first is reported.
        let undone = std::thread::scope(|scope| scope.spawn(undo).join());
        assert!(
            undone.is_ok() || std::thread::panicking(),
            "the link is not restored"
        );
    }
}

fn add_device() -> String {
    let (name, netdev) = (variable("TEST_DEVICE"), variable("TEST_NETDEV"));
    format!("rdma link add {name} type rxe netdev {netdev}")
}

#[track_caller]
fn number_after(label: &str, text: &str) -> u64 {
    let mut words = text
        .split([' ', ',', '('])
        .skip_while(|word| *word != label);
    let number = words.nth(1).and_then(|word| word.parse().ok());
    number.unwrap_or_else(|| panic!("no number after {label} in:\n{text}"))
}

/// Random loss of every kind of packet, in both directions.
///
/// Make this before the programs. While a queueing discipline is put in or taken out, sending
/// fails, and Soft-RoCE then gives the queue pair up: even the connection manager's own.
pub struct Loss([Change; 2]);

impl Loss {
    pub fn none_yet() -> Self {
        let (name, netdev) = (variable("TEST_DEVICE"), variable("TEST_NETDEV"));
        let add = format!("tc qdisc add dev {netdev} root {NETEM}");
        // The connection manager may still be retrying at the end, so the device is made anew.
        let undo = vec![
            format!("rdma link delete {name}"),
            format!("tc qdisc del dev {netdev} root"),
            add_device(),
        ];
        Self(BOTH_HOSTS.map(|host| Change::make(host, &add, undo.clone())))
    }

    pub fn set_percent(&self, percent: u32) {
        let netdev = variable("TEST_NETDEV");
        for host in BOTH_HOSTS {
            host.run(&format!(
                "tc qdisc change dev {netdev} root {NETEM} loss {percent}%"
            ));
        }
    }

    pub fn packets_lost(&self) -> u64 {
        let show = format!("tc -s qdisc show dev {} root", variable("TEST_NETDEV"));
        let lost = |change: &Change| number_after("dropped", &change.host.run(&show));
        self.0.iter().map(lost).sum()
    }
}

/// A rule for the RoCE packets that arrive at a host over IPv4.
pub struct Filter(Change);

impl Filter {
    pub fn dropping_all(host: Host) -> Self {
        Self::add(host, "action drop")
    }

    pub fn counting_tos(host: Host, tos: u8) -> Self {
        // The low bits are for congestion notices.
        Self::add(host, &format!("match ip tos {tos:#x} 0xfc action pass"))
    }

    pub fn packets(&self) -> u64 {
        let show = format!("tc -s filter show dev {} ingress", variable("TEST_NETDEV"));
        number_after("bytes", &self.0.host.run(&show))
    }

    fn add(host: Host, rule: &str) -> Self {
        let place = format!("dev {} ingress", variable("TEST_NETDEV"));
        let undo = vec![format!("tc qdisc del {place}")];
        let change = Change::make(host, &format!("tc qdisc add {place}"), undo);
        host.run(&format!("tc filter add {place} {ROCE} {rule}"));
        Self(change)
    }
}

/// Drops the RoCE packets that arrive at a host, while TCP goes on. A NIC retransmits for only a few
/// seconds, so one `tc` is kept running: starting another to end the outage could take longer.
pub struct Outage {
    tc: Program,
    place: String,
    _queue: Change,
}

impl Outage {
    pub fn start(host: Host) -> Self {
        let place = format!("dev {} ingress", variable("TEST_NETDEV"));
        let undo = vec![format!("tc qdisc del {place}")];
        let mut outage = Self {
            _queue: Change::make(host, &format!("tc qdisc add {place}"), undo),
            tc: host.start(&[], "tc -batch -"),
            place,
        };
        outage.filter("add", &format!("{ROCE} action drop"));
        outage
    }

    pub fn end(&mut self) {
        self.filter("del", "");
    }

    /// Returns once the change has been made.
    fn filter(&mut self, verb: &str, rule: &str) {
        let Self { tc, place, .. } = self;
        tc.type_line(&format!("filter {verb} {place} {rule}"));
        tc.type_line("qdisc show");
        tc.next_line("qdisc ingress", TIME_LIMIT);
    }
}

/// A host's device, which is put back on drop. Make this before the programs that use the device,
/// so that they are killed first: the kernel holds a deletion up until they let go.
pub struct Device {
    host: Host,
    deletion: Option<(Program, Change)>,
}

impl Device {
    pub fn on(host: Host) -> Self {
        Self {
            host,
            deletion: None,
        }
    }

    pub fn start_deleting(&mut self) {
        let (host, name) = (self.host, variable("TEST_DEVICE"));
        let undo = vec![add_device()];
        let deletion = host.start(&[], &format!("rdma link delete {name}"));
        self.deletion = Some((deletion, Change { host, undo }));
    }

    #[track_caller]
    pub fn finish_deleting(&mut self) {
        self.deletion.as_mut().expect("a deletion").0.succeeds();
    }
}
