//! Real transfers, each by a [`Probe`] under the library.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use rsocket_core::config::settings::{
    INLINE_CALLS, MODE, Mode, NETWORKS, PROVIDERS, Settings, VARIABLES,
};

use super::cards::{Card, device_towards};
use super::finding::Findings;
use super::probe::{Outcome, PORT, Probe};
use crate::library::Library;
use crate::output::size;

fn probe(library: &Library, role: &str, address: SocketAddr) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args([Probe::COMMAND, role, &address.to_string()]);
    command.env("LD_PRELOAD", library.added_to(&Library::inherited_list()));
    // This command's inline calls never touch the probe's sockets.
    command.env(INLINE_CALLS, "trust");
    // They are meant for the user's programs, and would leave the probe out.
    let choices = VARIABLES.iter().filter(|variable| variable.is_choice());
    choices.for_each(|variable| _ = command.env_remove(variable.name));
    command.stdin(Stdio::null()).stderr(Stdio::inherit());
    command
}

fn outcome_of(probe: &mut Command) -> Result<Outcome> {
    let ended = probe.output().context("the test cannot be started")?;
    match serde_json::from_slice::<Result<Outcome, String>>(&ended.stdout) {
        Ok(outcome) => outcome.map_err(anyhow::Error::msg),
        Err(_) => bail!("the test ended with {}", ended.status),
    }
}

pub fn on_this_host(
    findings: &mut Findings,
    library: &Library,
    settings: &Settings,
    cards: &[Card],
) {
    let loopback = ("shm", "shm".to_owned(), Ipv4Addr::LOCALHOST.into());
    let on_card = |card: &Card| {
        let provider = card.provider.name();
        (
            provider,
            format!("{} ({provider})", card.name),
            card.address,
        )
    };
    let on_shm = settings.providers.has_shm().then_some(loopback);
    for (provider, title, address) in on_shm.into_iter().chain(cards.iter().map(on_card)) {
        let mut probe = probe(library, "both", SocketAddr::new(address, 0));
        probe.envs([
            (MODE, "auto"),
            (PROVIDERS, provider),
            (NETWORKS, &address.to_string()),
            // It has both ends.
            (
                "RSOCKET_MAX_CONNECTIONS",
                &settings.max_connections.saturating_mul(2).to_string(),
            ),
            (
                "RSOCKET_MAX_MEMORY",
                &settings.max_memory.saturating_mul(2).to_string(),
            ),
        ]);
        report(
            findings,
            "transfer",
            &title,
            outcome_of(&mut probe),
            "run it again with --log debug, which names each step",
        );
    }
}

/// An address may lack its port.
fn resolve(text: &str) -> Result<SocketAddr> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    let found = match bare.parse::<IpAddr>().is_ok() || !text.contains(':') {
        true => (bare, PORT).to_socket_addrs(),
        false => text.to_socket_addrs(),
    };
    let context = || format!("{text:?} cannot be resolved");
    found.with_context(context)?.next().with_context(context)
}

pub fn call(findings: &mut Findings, library: &Library, settings: &Settings, peer: &str) {
    let address = match resolve(peer) {
        Ok(address) => address,
        Err(error) => {
            return findings.problem(
                "peer",
                format_args!("{error:#}"),
                "give its name or address, and optionally :PORT",
            );
        }
    };
    let host = address.ip();
    let is_here = std::net::UdpSocket::bind((host, 0)).is_ok();
    if !is_here {
        if settings.mode != Mode::Native && !settings.trusts(host) {
            let fix = format_args!(
                "give both hosts one key in RSOCKET_KEY_FILE, or add {host} to RSOCKET_NETWORKS"
            );
            findings.problem("peer", format_args!("{host} is not trusted"), fix);
        }
        match device_towards(host, settings.providers) {
            Ok(device) => findings.ok("peer", format_args!("the route to {host} goes through {device}")),
            Err(error) => findings.problem(
                "peer",
                format_args!("no RDMA path leads to {host}: {error}"),
                "use the address that is on the peer's card; `ip route get` must name our card's interface",
            ),
        }
    }
    let fix = format!(
        "run `rsocket doctor --listen` there in the same mode, and let TCP port {} through",
        address.port()
    );
    report(
        findings,
        "peer",
        &address.to_string(),
        outcome_of(&mut probe(library, "client", address)),
        &fix,
    );
}

pub fn answer(findings: &mut Findings, library: &Library, address: &str) {
    let has_ipv6 = std::net::UdpSocket::bind("[::]:0").is_ok();
    let everywhere = if has_ipv6 {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    };
    let address = match address.parse::<u16>() {
        Ok(port) => Ok(SocketAddr::new(everywhere, port)),
        Err(_) if address.is_empty() => Ok(SocketAddr::new(everywhere, PORT)),
        Err(_) => resolve(address),
    };
    let outcome = address.and_then(|address| outcome_of(&mut probe(library, "server", address)));
    report(
        findings,
        "peer",
        "the other host",
        outcome,
        "give --listen an address of this host and a free port",
    );
}

fn report(
    findings: &mut Findings,
    check: &'static str,
    title: &str,
    outcome: Result<Outcome>,
    fix_for_error: &str,
) {
    let outcome = match outcome {
        Ok(outcome) => outcome,
        Err(error) => {
            return findings.problem(check, format_args!("{title}: {error:#}"), fix_for_error);
        }
    };
    let Some(provider) = &outcome
        .ours
        .provider
        .as_ref()
        .filter(|_| outcome.has_left_tcp)
    else {
        // These two know less than the end that caused them.
        let is_vague = |code: &str| ["no-answer", "peer-left"].contains(&code);
        let mut ends = [
            ("here", outcome.ours.cause),
            ("at the other end", outcome.theirs.cause),
        ];
        ends.sort_by_key(|(_, cause)| cause.as_ref().is_none_or(|(code, _)| is_vague(code)));
        let causes = ends
            .iter()
            .filter_map(|(end, cause)| Some((end, cause.as_ref()?)));
        let mut causes: Vec<_> = causes.collect();
        causes.dedup_by_key(|(_, cause)| *cause);
        let fix = fix_for(causes.first().map_or("", |(_, (code, _))| code));
        let words = causes
            .iter()
            .map(|(end, (code, text))| format!("; {end}, {text} [{code}]"));
        let text = format_args!(
            "{title}: the data stayed on TCP{}",
            words.collect::<String>()
        );
        return findings.problem(check, text, fix);
    };
    let amount = size(outcome.bytes);
    findings.ok(
        check,
        format_args!("{title}: {amount} went each way, intact, on {provider}"),
    );
}

fn fix_for(code: &str) -> &'static str {
    match code {
        "peer-elsewhere" => {
            "give both hosts one key in RSOCKET_KEY_FILE, or each other's address in RSOCKET_NETWORKS"
        }
        "distrust" | "key-file" => {
            "copy one key file to both hosts, with mode 600, and name it in RSOCKET_KEY_FILE"
        }
        "no-provider" => "add shm to RSOCKET_PROVIDERS for this host, or ibverbs for another",
        "no-answer" => {
            "let RDMA through between the hosts: RoCE is UDP port 4791, and needs equal MTUs"
        }
        "no-netlink" => "allow AF_NETLINK in the sandbox, and load the tcp_diag module",
        "unmapped-user" => "map this user in the user namespace, or turn PrivateUsers= off",
        "translated" => "use the peer's own address, with no NAT on the way",
        "other-release" => "install the same release at both ends",
        "off" | "bad-setting" => "correct the settings at that end",
        "budget" => "raise the limit or the setting that the reason names",
        "sandbox" | "unrecorded" => {
            "allow the calls of systemd's @system-service, and files of 1 MiB"
        }
        _ => "fix that end's other problems first; --log debug names each step",
    }
}
