//! `RSOCKET_KEY_FILE`. The engine's own tests have the replays and forgeries.

use rsocket_tests::harness::rsocket_command;
use rsocket_tests::wait_until;

use super::staying_on_tcp::{assert_stays, chat_without_a_stall, connect};
use crate::host::Family::{self, V4, V6};
use crate::host::Host::{self, Far, Near};
use crate::host::fresh_port;
use crate::library::{Provider, Settings, without};
use crate::peer::{MIB, Pair};

const KEY: &str = "0123456789abcdef0123456789abcdef";

cases! {
    one_key_is_enough [ibverbs, rxe_full_run] |provider| upgrades(provider, V4);
    one_key_is_enough_on_ipv6 [ibverbs_full_run] |provider| upgrades(provider, V6);
    the_keys_differ [ibverbs, rxe_full_run] different_keys;
    only_the_client_has_a_key [ibverbs_full_run] |provider| one_key(provider, Near, Far);
    only_the_server_has_a_key [ibverbs_full_run] |provider| one_key(provider, Far, Near);
    others_can_read_the_clients_key [ibverbs_full_run] |provider| exposed(provider, Near, Far);
    others_can_read_the_servers_key [ibverbs_full_run] |provider| exposed(provider, Far, Near);
}

struct KeyFile(Host, String);

impl KeyFile {
    fn new(host: Host, key: &str, mode: &str) -> Self {
        let path = format!("/tmp/rsocket-test-key-{}", fresh_port());
        let script = format!("umask 77 && echo {key} > {path} && chmod {mode} {path}");
        host.start_words(&[], &["sh", "-c", &script]).succeeds();
        Self(host, path)
    }

    fn added_to(&self, mut settings: Settings) -> Settings {
        settings.push(format!("RSOCKET_KEY_FILE={}", self.1));
        settings
    }
}

impl Drop for KeyFile {
    fn drop(&mut self) {
        self.0.run(&format!("rm {}", self.1));
    }
}

fn upgrades(provider: Provider, family: Family) {
    let files = [Near, Far].map(|host| KeyFile::new(host, KEY, "600"));
    let settings = without("RSOCKET_NETWORKS", provider.auto(family));
    let [client, server] = files.each_ref().map(|file| file.added_to(settings.clone()));
    let mut pair = Pair::start(&client, &server).connect(family);
    pair.upgrade(provider);
    pair.exchange(MIB);
    pair.close();
}

/// Both ends also trust each other's network, which must not be enough.
#[track_caller]
fn stays(provider: Provider, own: &KeyFile, other: Option<&KeyFile>, reason: &str) -> Pair {
    let trusting = provider.auto(V4);
    let other = other.map_or(trusting.clone(), |file| file.added_to(trusting.clone()));
    let mut pair = connect(own.0, &own.added_to(trusting), &other);
    assert_stays(&mut pair, own.0, reason);
    pair
}

fn different_keys(provider: Provider) {
    const REASON: &str = "the peer's key is not the one in RSOCKET_KEY_FILE";
    let (near, far) = (
        KeyFile::new(Near, KEY, "600"),
        KeyFile::new(Far, &KEY.replace('0', "1"), "600"),
    );
    let [ours, theirs] = [&near, &far].map(|file| file.added_to(provider.auto(V4)));
    let mut pair = connect(Near, &ours, &theirs);
    let ss = format!("{} ss --port {}", rsocket_command().display(), pair.port);
    wait_until("`rsocket ss` gives the reason", || {
        chat_without_a_stall(&mut pair);
        Near.run(&ss).contains(&format!("{REASON} [distrust]"))
    });
    assert_stays(&mut pair, Near, REASON);
    assert_ne!(pair.server.program.count(REASON), 0);
}

fn one_key(provider: Provider, host: Host, other: Host) {
    let file = KeyFile::new(host, KEY, "600");
    let mut pair = stays(provider, &file, None, "the peer has no RSOCKET_KEY_FILE");
    let other = super::staying_on_tcp::end_on(&mut pair, other);
    assert_ne!(other.program.count("and this end has not"), 0);
}

fn exposed(provider: Provider, host: Host, other: Host) {
    let (own, other) = (
        KeyFile::new(host, KEY, "644"),
        KeyFile::new(other, KEY, "600"),
    );
    stays(provider, &own, Some(&other), "is open to other users");
}
