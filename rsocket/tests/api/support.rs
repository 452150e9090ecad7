//! What the cases share that only `rsocket` can run.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rsocket::{Builder, Event, Poller, Stream, View};

use crate::harness::{Carried, any_port};
pub use crate::rsocket_net::support::{fill, join, listen, pair};

pub fn pair_from(builder: &Builder) -> (Stream, Stream) {
    let listener = builder.bind(any_port()).unwrap();
    let client = builder.connect(listener.local_addr().unwrap()).unwrap();
    (client.proven(), listener.accept().unwrap().0.proven())
}

/// Streams that sleep at once, and that soon have to.
pub fn sleepy() -> Builder {
    Builder::new().spin(Duration::ZERO).receive_ring(8192)
}

pub fn contents(view: View<'_>) -> Vec<u8> {
    let mut bytes = vec![0; view.len()];
    view.read_at(0, &mut bytes);
    bytes
}

/// In the order of their tokens.
pub fn events(poller: &Poller, timeout: Option<Duration>) -> Vec<Event> {
    let mut events = Vec::new();
    poller.wait(&mut events, timeout).unwrap();
    events.sort_by_key(Event::token);
    events
}

pub fn tokens(poller: &Poller, timeout: Option<Duration>) -> Vec<u64> {
    events(poller, timeout).iter().map(Event::token).collect()
}

#[track_caller]
pub fn assert_names<T: Debug>(result: io::Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(cause), "{error}");
}

#[track_caller]
pub fn assert_panics<T: Debug>(message: &str, call: impl FnOnce() -> T) {
    let payload = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
    let said = payload.downcast_ref::<String>().unwrap();
    assert!(said.contains(message), "{said}");
}
