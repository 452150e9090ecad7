//! Every socket option that Linux has at the socket, IP, IPv6 and TCP levels, and what it means for
//! the rings. An option that is not here falls back to TCP.
//!
//! The numbers are those of Linux 6.17 on x86-64 and AArch64.

use std::fmt;

use Home::*;
use Off::*;
use Policy::*;
use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, c_int};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// No read, write or wait gives another result for it.
    Harmless,
    /// The library does for ring bytes what the kernel does for its own.
    Emulated,
    /// The option filters, signs, routes or paces packets, which a ring bypasses, so it keeps to TCP.
    ActsOnPackets(Off),
    /// The option changes how the stream is read. Setting it falls back, and gives the kernel the unread bytes.
    ActsOnBytes(Off),
    /// As [`ActsOnBytes`], but `getsockopt` does that too.
    Receives,
}

/// The value with which an option does nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Off {
    /// Zero, or an empty value.
    Zero,
    MinusOne,
    /// No value turns the option off.
    Never,
}

/// Which socket has an option while the program holds a proxy socket, the local one that a relay feeds in place
/// of the real one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    /// The option is copied to the proxy socket, and the relay may need another value on the real one.
    Proxy,
    /// The option is copied to the proxy socket, and each change is made to both.
    Both,
    /// The option describes the real connection, or would break the proxy's. Calls go to the real socket.
    Real,
    /// Each socket has its own, and nothing is copied.
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptionId {
    pub level: c_int,
    pub number: c_int,
}

pub struct Entry {
    pub id: OptionId,
    name: &'static str,
    pub policy: Policy,
    pub home: Home,
}

macro_rules! table {
    ($($level:ident { $($policy:expr, $home:ident => { $($name:ident = $number:literal,)* })* })*) => {
        pub static TABLE: &[Entry] = &[$($($(Entry {
            id: OptionId::new($level, $number),
            name: stringify!($name),
            policy: $policy,
            home: $home,
        },)*)*)*];
    };
}

// Options are copied in this order. `SO_PRIORITY` must follow `IP_TOS`, which changes it.
table! {
    IPPROTO_IP {
        Harmless, Both => {
            IP_TOS = 1, IP_TTL = 2, IP_MTU_DISCOVER = 10, IP_RECVERR = 11, IP_FREEBIND = 15,
            IP_TRANSPARENT = 19, IP_BIND_ADDRESS_NO_PORT = 24, IP_RECVERR_RFC4884 = 26,
            IP_MULTICAST_LOOP = 34, IP_MULTICAST_ALL = 49, IP_LOCAL_PORT_RANGE = 51,
        }
        // TCP puts none of these in the control messages of a read.
        Harmless, Both => {
            IP_RECVOPTS = 6, IP_RETOPTS = 7, IP_PKTINFO = 8, IP_RECVTTL = 12, IP_RECVTOS = 13,
            IP_PASSSEC = 18, IP_RECVORIGDSTADDR = 20, IP_CHECKSUM = 23,
        }
        Harmless, Real => {
            IP_PKTOPTIONS = 9, IP_MTU = 14, IP_UNICAST_IF = 50, IP_PROTOCOL = 52,
            SO_ORIGINAL_DST = 80,
        }
        // These are about the firewall's tables, and any socket serves for them.
        Harmless, Local => {
            IPT_SO_GET_INFO = 64, IPT_SO_GET_ENTRIES = 65, IPT_SO_GET_REVISION_MATCH = 66,
            IPT_SO_GET_REVISION_TARGET = 67,
        }
        // For other kinds of socket.
        Harmless, Local => {
            IP_HDRINCL = 3, IP_ROUTER_ALERT = 5, IP_NODEFRAG = 22, IP_RECVFRAGSIZE = 25,
            IP_MULTICAST_IF = 32, IP_MULTICAST_TTL = 33, IP_ADD_MEMBERSHIP = 35,
            IP_DROP_MEMBERSHIP = 36, IP_UNBLOCK_SOURCE = 37, IP_BLOCK_SOURCE = 38,
            IP_ADD_SOURCE_MEMBERSHIP = 39, IP_DROP_SOURCE_MEMBERSHIP = 40, IP_MSFILTER = 41,
            MCAST_JOIN_GROUP = 42, MCAST_BLOCK_SOURCE = 43, MCAST_UNBLOCK_SOURCE = 44,
            MCAST_LEAVE_GROUP = 45, MCAST_JOIN_SOURCE_GROUP = 46, MCAST_LEAVE_SOURCE_GROUP = 47,
            MCAST_MSFILTER = 48,
        }
        ActsOnPackets(Zero), Real => {
            IP_OPTIONS = 4, IP_MINTTL = 21,
        }
        ActsOnPackets(Never), Real => {
            IP_IPSEC_POLICY = 16, IP_XFRM_POLICY = 17,
        }
    }
    IPPROTO_IPV6 {
        Harmless, Both => {
            IPV6_UNICAST_HOPS = 16, IPV6_MULTICAST_LOOP = 19, IPV6_MTU_DISCOVER = 23,
            IPV6_RECVERR = 25, IPV6_MULTICAST_ALL = 29, IPV6_ROUTER_ALERT_ISOLATE = 30,
            IPV6_RECVERR_RFC4884 = 31, IPV6_FLOWINFO_SEND = 33, IPV6_DONTFRAG = 62,
            IPV6_TCLASS = 67, IPV6_AUTOFLOWLABEL = 70, IPV6_ADDR_PREFERENCES = 72,
            IPV6_TRANSPARENT = 75, IPV6_FREEBIND = 78,
        }
        // TCP puts none of these in the control messages of a read.
        Harmless, Both => {
            IPV6_2292PKTINFO = 2, IPV6_2292HOPOPTS = 3, IPV6_2292DSTOPTS = 4, IPV6_2292RTHDR = 5,
            IPV6_2292HOPLIMIT = 8, IPV6_FLOWINFO = 11, IPV6_RECVPKTINFO = 49,
            IPV6_RECVHOPLIMIT = 51, IPV6_RECVHOPOPTS = 53, IPV6_RECVRTHDR = 56,
            IPV6_RECVDSTOPTS = 58, IPV6_RECVPATHMTU = 60, IPV6_RECVTCLASS = 66,
            IPV6_RECVORIGDSTADDR = 74, IPV6_RECVFRAGSIZE = 77,
        }
        Harmless, Real => {
            IPV6_MTU = 24, IPV6_V6ONLY = 26, IPV6_FLOWLABEL_MGR = 32, IPV6_PKTINFO = 50,
            IPV6_PATHMTU = 61, IPV6_UNICAST_IF = 76, IP6T_SO_ORIGINAL_DST = 80,
        }
        // For other kinds of socket, or only for control messages.
        Harmless, Local => {
            IPV6_CHECKSUM = 7, IPV6_NEXTHOP = 9, IPV6_AUTHHDR = 10, IPV6_MULTICAST_IF = 17,
            IPV6_MULTICAST_HOPS = 18, IPV6_ADD_MEMBERSHIP = 20, IPV6_DROP_MEMBERSHIP = 21,
            IPV6_ROUTER_ALERT = 22, IPV6_JOIN_ANYCAST = 27, IPV6_LEAVE_ANYCAST = 28,
            IPV6_HDRINCL = 36, MCAST_JOIN_GROUP = 42, MCAST_BLOCK_SOURCE = 43,
            MCAST_UNBLOCK_SOURCE = 44, MCAST_LEAVE_GROUP = 45, MCAST_JOIN_SOURCE_GROUP = 46,
            MCAST_LEAVE_SOURCE_GROUP = 47, MCAST_MSFILTER = 48, IPV6_HOPLIMIT = 52,
        }
        ActsOnPackets(Zero), Real => {
            IPV6_HOPOPTS = 54, IPV6_RTHDRDSTOPTS = 55, IPV6_RTHDR = 57, IPV6_DSTOPTS = 59,
            IPV6_MINHOPCOUNT = 73,
        }
        ActsOnPackets(Never), Real => {
            IPV6_ADDRFORM = 1, IPV6_2292PKTOPTIONS = 6, IPV6_IPSEC_POLICY = 34,
            IPV6_XFRM_POLICY = 35,
        }
    }
    IPPROTO_TCP {
        Harmless, Both => {
            TCP_KEEPIDLE = 4, TCP_KEEPINTVL = 5, TCP_KEEPCNT = 6, TCP_SYNCNT = 7, TCP_LINGER2 = 8,
            TCP_DEFER_ACCEPT = 9, TCP_CONGESTION = 13, TCP_THIN_LINEAR_TIMEOUTS = 16,
            TCP_THIN_DUPACK = 17, TCP_USER_TIMEOUT = 18, TCP_SAVE_SYN = 27, TCP_RTO_MAX_MS = 44,
            TCP_RTO_MIN_US = 45, TCP_DELACK_MAX_US = 46,
        }
        Harmless, Proxy => {
            TCP_NODELAY = 1, TCP_CORK = 3, TCP_NOTSENT_LOWAT = 25,
        }
        Harmless, Real => {
            TCP_MAXSEG = 2, TCP_WINDOW_CLAMP = 10, TCP_FASTOPEN = 23, TCP_CC_INFO = 26,
            TCP_SAVED_SYN = 28, TCP_FASTOPEN_CONNECT = 30, TCP_FASTOPEN_KEY = 33,
            TCP_FASTOPEN_NO_COOKIE = 34, TCP_AO_GET_KEYS = 41, TCP_IS_MPTCP = 43,
        }
        Harmless, Local => {
            TCP_QUICKACK = 12,
        }
        // These can be set only under `TCP_REPAIR`.
        Harmless, Local => {
            TCP_REPAIR_QUEUE = 20, TCP_QUEUE_SEQ = 21, TCP_REPAIR_OPTIONS = 22, TCP_TIMESTAMP = 24,
            TCP_REPAIR_WINDOW = 29, TCP_AO_REPAIR = 42,
        }
        Emulated, Proxy => {
            TCP_INQ = 36,
        }
        Emulated, Local => {
            TCP_INFO = 11,
        }
        ActsOnPackets(Zero), Real => {
            TCP_TX_DELAY = 37,
        }
        ActsOnPackets(Never), Real => {
            TCP_MD5SIG = 14, TCP_MD5SIG_EXT = 32, TCP_AO_ADD_KEY = 38, TCP_AO_DEL_KEY = 39,
            TCP_AO_INFO = 40,
        }
        ActsOnBytes(Zero), Local => {
            TCP_REPAIR = 19, TCP_ULP = 31,
        }
        Receives, Local => {
            TCP_ZEROCOPY_RECEIVE = 35,
        }
    }
    SOL_SOCKET {
        Harmless, Both => {
            SO_DEBUG = 1, SO_REUSEADDR = 2, SO_DONTROUTE = 5, SO_BROADCAST = 6, SO_KEEPALIVE = 9,
            SO_NO_CHECK = 11, SO_PRIORITY = 12, SO_REUSEPORT = 15, SO_MARK = 36, SO_NOFCS = 43,
            SO_BUSY_POLL = 46, SO_PREFER_BUSY_POLL = 69, SO_TXREHASH = 74,
        }
        Harmless, Proxy => {
            SO_SELECT_ERR_QUEUE = 45, SO_RESERVE_MEM = 73,
        }
        // This only permits `MSG_ZEROCOPY`, and a send with that flag falls back.
        Harmless, Proxy => {
            SO_ZEROCOPY = 60,
        }
        // TCP puts none of these in the control messages of a read.
        Harmless, Proxy => {
            SO_PASSCRED = 16, SO_PASSSEC = 34, SO_RXQ_OVFL = 40, SO_RCVMARK = 75, SO_PASSPIDFD = 76,
            SO_RCVPRIORITY = 82, SO_PASSRIGHTS = 83,
        }
        Harmless, Real => {
            SO_BINDTODEVICE = 25, SO_DETACH_FILTER = 27, SO_PEERNAME = 28, SO_PEERSEC = 31,
            SO_LOCK_FILTER = 44, SO_INCOMING_CPU = 49, SO_ATTACH_REUSEPORT_CBPF = 51,
            SO_ATTACH_REUSEPORT_EBPF = 52, SO_CNX_ADVICE = 53, SO_INCOMING_NAPI_ID = 56,
            SO_COOKIE = 57, SO_BINDTOIFINDEX = 62, SO_DETACH_REUSEPORT_BPF = 68,
            SO_NETNS_COOKIE = 71,
        }
        // Setting a buffer's size fixes it, so only those that are fixed are copied.
        Harmless, Both => {
            SO_SNDBUF = 7, SO_RCVBUF = 8, SO_SNDBUFFORCE = 32, SO_RCVBUFFORCE = 33,
            SO_BUF_LOCK = 72,
        }
        Harmless, Local => {
            SO_TYPE = 3, SO_BSDCOMPAT = 14, SO_PEERCRED = 17, SO_SNDLOWAT = 19,
            SO_SECURITY_AUTHENTICATION = 22, SO_SECURITY_ENCRYPTION_TRANSPORT = 23,
            SO_SECURITY_ENCRYPTION_NETWORK = 24, SO_PROTOCOL = 38, SO_DOMAIN = 39,
            SO_BPF_EXTENSIONS = 48, SO_MEMINFO = 55, SO_PEERGROUPS = 59, SO_BUSY_POLL_BUDGET = 70,
            SO_PEERPIDFD = 77, SO_DEVMEM_LINEAR = 78, SO_DEVMEM_DMABUF = 79,
            SO_DEVMEM_DONTNEED = 80,
        }
        Emulated, Proxy => {
            SO_OOBINLINE = 10, SO_LINGER = 13, SO_RCVLOWAT = 18, SO_RCVTIMEO_OLD = 20,
            SO_SNDTIMEO_OLD = 21, SO_RCVTIMEO_NEW = 66, SO_SNDTIMEO_NEW = 67,
        }
        Emulated, Local => {
            SO_ERROR = 4, SO_ACCEPTCONN = 30,
        }
        ActsOnPackets(Zero), Real => {
            SO_WIFI_STATUS = 41,
        }
        ActsOnPackets(MinusOne), Real => {
            SO_MAX_PACING_RATE = 47,
        }
        ActsOnPackets(Never), Real => {
            SO_ATTACH_FILTER = 26, SO_ATTACH_BPF = 50, SO_TXTIME = 61,
        }
        ActsOnBytes(Zero), Proxy => {
            SO_TIMESTAMP_OLD = 29, SO_TIMESTAMPNS_OLD = 35, SO_TIMESTAMPING_OLD = 37,
            SO_TIMESTAMP_NEW = 63, SO_TIMESTAMPNS_NEW = 64, SO_TIMESTAMPING_NEW = 65, SO_INQ = 84,
        }
        ActsOnBytes(MinusOne), Proxy => {
            SO_PEEK_OFF = 42,
        }
    }
}

impl OptionId {
    pub const fn new(level: c_int, number: c_int) -> Self {
        Self { level, number }
    }

    /// The option's place in [`TABLE`].
    pub fn index(self) -> Option<usize> {
        TABLE.iter().position(|entry| entry.id == self)
    }

    pub fn rules(self) -> (Policy, Home) {
        let entry = self.index().map(|index| &TABLE[index]);
        let unknown = match self.level {
            // IP never sees the stream.
            IPPROTO_IP | IPPROTO_IPV6 => (ActsOnPackets(Never), Real),
            _ => (Receives, Local),
        };
        entry.map_or(unknown, |entry| (entry.policy, entry.home))
    }

    /// Whether turning the option off leaves no trace. Repair mode and an upper layer protocol may leave some.
    pub fn is_reversible(self) -> bool {
        let (policy, home) = self.rules();
        policy.can_be_off() && home != Local
    }
}

impl fmt::Display for OptionId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index() {
            Some(index) => formatter.write_str(TABLE[index].name.trim_end_matches("_OLD")),
            None => write!(formatter, "option {} at level {}", self.number, self.level),
        }
    }
}

impl Policy {
    /// Whether the rings can go on beside an option whose value starts with these bytes.
    pub fn allows(self, value: &[u8]) -> bool {
        match self {
            Harmless | Emulated => true,
            ActsOnPackets(Zero) | ActsOnBytes(Zero) => value.iter().all(|&byte| byte == 0),
            ActsOnPackets(MinusOne) | ActsOnBytes(MinusOne) => value.starts_with(&[0xff; 4]),
            ActsOnPackets(Never) | ActsOnBytes(Never) | Receives => false,
        }
    }

    /// Whether `getsockopt` shows if the option is in force.
    pub fn can_be_off(self) -> bool {
        matches!(self, ActsOnPackets(off) | ActsOnBytes(off) if off != Never)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::process::Command;

    use super::*;

    /// The numeric macros of a header, and the aliases of those.
    fn macros_of(header: &str) -> BTreeMap<String, c_int> {
        let arguments = ["-E", "-dM", "-xc", "/dev/null", "-include", header];
        let output = Command::new("cc").args(arguments).output().unwrap();
        assert!(output.status.success(), "{header} does not compile");
        let text = String::from_utf8(output.stdout).unwrap();
        let definitions = text.lines().filter_map(|line| line[8..].split_once(' '));
        let definitions = BTreeMap::from_iter(definitions);
        let numbers = definitions.iter().filter_map(|(&name, value)| {
            let number = definitions.get(value).unwrap_or(value).parse().ok()?;
            Some((name.to_owned(), number))
        });
        numbers.collect()
    }

    #[test]
    fn it_has_each_option_of_the_systems_headers_under_the_same_number() {
        // Macros with these parts in their names are values, and not options.
        let values = "_PMTUDISC_ _DEFAULT _MSS_ _FLAG_ _MAXKEYLEN _KEYF_ _FL_ _TLV_ _PREFER_SRC_ \
                      _CA_ _ACCECN_ TCP_REPAIR_ON TCP_REPAIR_OFF";
        for (level, header, prefix) in [
            (SOL_SOCKET, "asm/socket.h", "SO_"),
            (IPPROTO_IP, "linux/in.h", "IP_"),
            (IPPROTO_IPV6, "linux/in6.h", "IPV6_"),
            (IPPROTO_TCP, "linux/tcp.h", "TCP_"),
        ] {
            let macros = macros_of(header);
            let entries = TABLE.iter().filter(|entry| entry.id.level == level);
            let known = entries.filter_map(|entry| Some((entry, *macros.get(entry.name)?)));
            assert!(known.clone().count() > 30, "{header} has too few options");
            known.for_each(|(entry, number)| assert_eq!(entry.id.number, number, "{}", entry.name));
            for (name, &number) in &macros {
                let is_option =
                    name.starts_with(prefix) && !values.split(' ').any(|part| name.contains(part));
                let is_listed = OptionId::new(level, number).index().is_some();
                assert!(is_listed || !is_option, "{name} is not in the table");
            }
        }
    }

    #[test]
    fn no_option_is_decided_twice() {
        for (index, entry) in TABLE.iter().enumerate() {
            assert_eq!(entry.id.index(), Some(index), "{}", entry.name);
        }
    }
}
