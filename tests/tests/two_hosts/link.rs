//! Harm to a Soft-RoCE link, undone on drop. A card's own traffic never passes through `tc`.

use crate::host::{BOTH_HOSTS, Host, eventually, variable};
use crate::program::Program;

const ROCE: &str = "protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff";

/// A change to one host, and the command that undoes it.
struct Change {
    host: Host,
    undo: String,
}

impl Change {
    #[track_caller]
    fn make(host: Host, command: &str, undo: String) -> Self {
        host.run(command);
        Self { host, undo }
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        // A second panic would abort the process before the first is reported.
        let undone = std::thread::scope(|scope| scope.spawn(|| self.host.run(&self.undo)).join());
        assert!(
            undone.is_ok() || std::thread::panicking(),
            "`{}` failed",
            self.undo
        );
    }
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
pub struct Loss([Change; 2]);

impl Loss {
    pub fn of_percent(percent: u32) -> Self {
        let place = format!("dev {} root", variable("TEST_NETDEV"));
        let add = format!("tc qdisc add {place} netem limit 100000 loss {percent}%");
        Self(BOTH_HOSTS.map(|host| Change::make(host, &add, format!("tc qdisc del {place}"))))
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
        let undo = format!("tc qdisc del {place}");
        let change = Change::make(host, &format!("tc qdisc add {place}"), undo);
        host.run(&format!("tc filter add {place} {ROCE} {rule}"));
        Self(change)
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
        let undo = format!(
            "rdma link add {name} type rxe netdev {}",
            variable("TEST_NETDEV")
        );
        let deletion = host.start(&[], &format!("rdma link delete {name}"));
        self.deletion = Some((deletion, Change { host, undo }));
    }

    #[track_caller]
    pub fn finish_deleting(&mut self) {
        self.deletion.as_mut().expect("a deletion").0.succeeds();
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.deletion.take().is_some() && !std::thread::panicking() {
            let show = format!("rdma link show {}/1", variable("TEST_DEVICE"));
            eventually("the device is back", || {
                self.host.run(&show).contains("ACTIVE")
            });
        }
    }
}
