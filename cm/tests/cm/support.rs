//! What the tests share: macros that run a test on each provider, and the steps of a handshake.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rsocket_cm::{Address, Error, Event, Id, Rejection, Setting};
use rsocket_providers::{Any, ProviderKind, Selection};
use rsocket_verbs::{CompletionKind, Operation, Sharing};

pub use self::verbs_fixture::Side;

#[allow(dead_code, reason = "these tests use only a part")]
#[path = "../../../providers/tests/providers/conformance/fixture.rs"]
mod verbs_fixture;

pub const TIMEOUT: Option<Duration> = Some(Duration::from_secs(20));
/// How long to watch before concluding that nothing comes.
pub const QUIET: Option<Duration> = Some(Duration::from_millis(30));
pub const SEND: Operation = Operation::Send { immediate: None };

/// Makes a test of each function for each provider of devices.
macro_rules! on_every_device_provider {
    ($($test:ident),* $(,)?) => {
        on_every_device_provider!(@on_device_ibverbs, Ibverbs, $($test)*);
        on_every_device_provider!(@on_device_rxe, Rxe, $($test)*);
    };
    (@$module:ident, $kind:ident, $($test:ident)*) => {
        mod $module {
            $(
                #[test]
                #[ignore = "needs an RDMA device"]
                fn $test() {
                    super::$test($crate::support::Fixture(rsocket_providers::ProviderKind::$kind));
                }
            )*
        }
    };
}

/// Makes a test of each function for every provider, shared memory included.
macro_rules! on_every_provider {
    ($($test:ident),* $(,)?) => {
        on_every_device_provider!($($test),*);
        mod shm {
            $(
                #[test]
                fn $test() {
                    super::$test($crate::support::SHM);
                }
            )*
        }
    };
}

/// The provider that a test runs on, and so its back end.
#[derive(Clone, Copy)]
pub struct Fixture(pub ProviderKind);

pub const SHM: Fixture = Fixture(ProviderKind::Shm);

impl Fixture {
    pub fn is_local(self) -> bool {
        self.0 == ProviderKind::Shm
    }

    pub fn ipv4(self) -> IpAddr {
        match self.is_local() {
            true => Ipv4Addr::LOCALHOST.into(),
            false => variable("TEST_ADDRESS").parse().unwrap(),
        }
    }

    pub fn ipv6(self) -> IpAddr {
        match self.is_local() {
            true => Ipv6Addr::LOCALHOST.into(),
            false => variable("TEST_ADDRESS6").parse().unwrap(),
        }
    }

    pub fn mapped(self) -> IpAddr {
        format!("::ffff:{}", self.ipv4()).parse().unwrap()
    }

    pub fn id(self, settings: &[Setting]) -> Id {
        let mut id = Id::with_providers(Selection::named([self.0]));
        for &setting in settings {
            id.set(setting).unwrap();
        }
        id
    }

    pub fn listener(self) -> (Id, SocketAddr) {
        listen(self.id(&[]), self.ipv4())
    }

    /// An address that is ours for as long as the id lives, and that nobody listens on.
    pub fn reserved(self) -> (Id, SocketAddr) {
        let mut id = self.id(&[]);
        id.bind(SocketAddr::new(self.ipv4(), 0)).unwrap();
        let address = id.local_address().unwrap();
        (id, address)
    }

    pub fn call(self, to: impl Into<Address>, private_data: &[u8]) -> End {
        call(self.id(&[]), to, private_data)
    }

    /// A client and a server, whose listener has gone.
    pub fn connected(self) -> (End, End) {
        let (mut listener, address) = self.listener();
        join(self.call(address, &[]), &mut listener)
    }

    /// How `sent` arrives in a message that has room for `limit` bytes.
    pub fn padded(self, sent: &[u8], limit: usize) -> Vec<u8> {
        let mut bytes = sent.to_vec();
        if !self.is_local() {
            bytes.resize(limit, 0);
        }
        bytes
    }
}

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("this test needs {name}"))
}

/// An id and its verbs objects. Two receives are posted, for 4 KiB at 0 and at 4 KiB.
pub struct End {
    pub id: Id,
    pub side: Side<Any>,
}

impl End {
    pub fn new(id: Id) -> Self {
        let mut side = Side::new(id.device().unwrap(), Sharing::Dedicated);
        id.prepare(&mut side.pair).unwrap();
        side.receive(1, 0, 4096);
        side.receive(2, 4096, 4096);
        Self { id, side }
    }

    pub fn accept(id: Id, private_data: &[u8]) -> Self {
        let mut end = Self::new(id);
        end.id.accept(&mut end.side.pair, private_data).unwrap();
        end
    }

    /// Waits for the reply, and returns its private data.
    #[track_caller]
    pub fn establish(&mut self) -> Vec<u8> {
        let private_data = match event(&mut self.id) {
            Event::ConnectResponse { private_data, .. } => private_data,
            other => panic!("expected a response, got {other:?}"),
        };
        self.id.establish(&mut self.side.pair).unwrap();
        private_data
    }

    pub fn disconnect(&mut self) {
        self.id.disconnect(&mut self.side.pair).unwrap();
    }

    pub fn provider(&self) -> &'static str {
        self.id.device().unwrap().attributes().provider
    }

    /// Sends a message of several packets into the first receive of `other`.
    #[track_caller]
    pub fn reaches(&mut self, other: &mut Self) {
        let message: Vec<u8> = (0..3000).map(|index| (index % 251) as u8).collect();
        self.side.fill(8192, &message);
        self.side.post(9, SEND, 8192, 3000);
        let received = other.side.completion();
        assert!(
            matches!(
                received.outcome,
                Ok(CompletionKind::Received { bytes: 3000, .. })
            ),
            "{received:?}"
        );
        assert_eq!((received.id, other.side.bytes(0, 3000)), (1, message));
        assert_eq!(self.side.completion().outcome, Ok(CompletionKind::Sent));
    }
}

#[track_caller]
pub fn event(id: &mut Id) -> Event {
    id.wait(TIMEOUT).unwrap().expect("no event came")
}

/// Fails unless the id's next event matches.
macro_rules! expect {
    ($id:expr, $pattern:pat) => {{
        let event = $crate::support::event(&mut $id);
        assert!(matches!(event, $pattern), "got {event:?}");
    }};
}

#[track_caller]
pub fn expect_nothing(id: &mut Id) {
    let event = id.wait(QUIET).unwrap();
    assert!(event.is_none(), "got {event:?}");
}

pub fn listen(mut id: Id, ip: IpAddr) -> (Id, SocketAddr) {
    id.bind(SocketAddr::new(ip, 0)).unwrap();
    id.listen(8).unwrap();
    let address = id.local_address().unwrap();
    (id, address)
}

#[track_caller]
pub fn resolve(mut id: Id, to: impl Into<Address>) -> Id {
    id.resolve_address(to).unwrap();
    expect!(id, Event::AddressResolved);
    id
}

#[track_caller]
pub fn route(mut id: Id) -> Id {
    id.resolve_route().unwrap();
    expect!(id, Event::RouteResolved);
    id
}

pub fn connect(id: Id, private_data: &[u8]) -> End {
    let mut end = End::new(id);
    end.id.connect(&end.side.pair, private_data).unwrap();
    end
}

/// Resolves and sends a request.
#[track_caller]
pub fn call(id: Id, to: impl Into<Address>, private_data: &[u8]) -> End {
    connect(route(resolve(id, to)), private_data)
}

/// Completes the handshake of a client that has called `listener`.
#[track_caller]
pub fn join(mut client: End, listener: &mut Id) -> (End, End) {
    let mut server = End::accept(request(listener).0, &[]);
    client.establish();
    expect!(server.id, Event::Established);
    (client, server)
}

#[track_caller]
pub fn request(listener: &mut Id) -> (Id, Vec<u8>) {
    match event(listener) {
        Event::ConnectRequest {
            id, private_data, ..
        } => (*id, private_data),
        other => panic!("expected a request, got {other:?}"),
    }
}

#[track_caller]
pub fn rejection(id: &mut Id) -> (Rejection, Vec<u8>) {
    match event(id) {
        Event::Rejected {
            reason,
            private_data,
            ..
        } => (reason, private_data),
        other => panic!("expected a rejection, got {other:?}"),
    }
}

#[track_caller]
pub fn failure(id: &mut Id) -> Error {
    match event(id) {
        Event::Failed(error) => error,
        other => panic!("expected a failure, got {other:?}"),
    }
}
