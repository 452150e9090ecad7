//! The doctor's test transfers, on this host and to a peer: each is a preloaded [`Probe`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use rsocket_core::config::settings::{
    INLINE_CALLS, MODE, Mode, NETWORKS, PROVIDERS, Settings, VARIABLES,
};

use super::finding::Findings;
use super::nics::{Nic, device_towards};
use super::probe::{Outcome, PORT, PROOF_BYTES, Probe};
use crate::library::Library;
use crate::output::size;

fn probe(library: &Library, role: &str, address: SocketAddr) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.args([Probe::COMMAND, role, &address.to_string()]);
    command.env("LD_PRELOAD", library.preload_list());
    // This command's inline system calls never touch the probe's sockets.
    command.env(INLINE_CALLS, "trust");
    // The settings that choose programs and ports would exclude the probe.
    let choices = VARIABLES.iter().filter(|variable| variable.is_filter());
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

pub fn on_this_host(findings: &mut Findings, library: &Library, settings: &Settings, nics: &[Nic]) {
    let loopback = ("shm", "shm".to_owned(), Ipv4Addr::LOCALHOST.into());
    let on_nic = |nic: &Nic| (nic.provider.name(), nic.title.clone(), nic.address);
    let on_shm = settings.providers.has_shm().then_some(loopback);
    let twice = |limit: usize| limit.saturating_mul(2).to_string();
    for (provider, title, address) in on_shm.into_iter().chain(nics.iter().map(on_nic)) {
        let mut probe = probe(library, "both", SocketAddr::new(address, 0));
        probe.envs([
            (MODE, "auto"),
            (PROVIDERS, provider),
            (NETWORKS, &address.to_string()),
            // The one process holds both ends of the connection.
            ("RSOCKET_MAX_CONNECTIONS", &twice(settings.max_connections)),
            ("RSOCKET_MAX_MEMORY", &twice(settings.max_memory)),
        ]);
        let fix = "run it again with --log debug, which names each step";
        report(findings, "transfer", &title, outcome_of(&mut probe), fix);
    }
}

/// Resolves `HOST[:PORT]`, with the doctor's port as the default.
fn resolve(text: &str) -> Result<SocketAddr> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    let found = match bare.parse::<IpAddr>().is_ok() || !text.contains(':') {
        true => (bare, PORT).to_socket_addrs(),
        false => text.to_socket_addrs(),
    };
    let context = || format!("{text:?} cannot be resolved");
    found.with_context(context)?.next().with_context(context)
}

pub fn connect_to_peer(
    findings: &mut Findings,
    library: &Library,
    settings: &Settings,
    peer: &str,
) {
    let address = match resolve(peer) {
        Ok(address) => address,
        Err(error) => {
            let fix = "give its name or address, and optionally :PORT";
            return findings.problem("peer", format_args!("{error:#}"), fix);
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
                "use the address that is on the peer's NIC; `ip route get` must name our NIC's interface",
            ),
        }
    }
    let port = address.port();
    let fix = format!(
        "run `rsocket doctor --listen` there in the same mode, and let TCP port {port} through"
    );
    let outcome = outcome_of(&mut probe(library, "client", address));
    report(findings, "peer", &address.to_string(), outcome, &fix);
}

pub fn wait_for_peer(findings: &mut Findings, library: &Library, address: &str) {
    let everywhere = match std::net::UdpSocket::bind("[::]:0") {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    };
    let address = match address.parse::<u16>() {
        Ok(port) => Ok(SocketAddr::new(everywhere, port)),
        Err(_) if address.is_empty() => Ok(SocketAddr::new(everywhere, PORT)),
        Err(_) => resolve(address),
    };
    let outcome = address.and_then(|address| outcome_of(&mut probe(library, "server", address)));
    let fix = "give --listen an address of this host and a free port";
    report(findings, "peer", "the other host", outcome, fix);
}

/// `fix` is the advice for a transfer that could not run at all.
fn report(findings: &mut Findings, check: &str, title: &str, outcome: Result<Outcome>, fix: &str) {
    match outcome {
        Err(error) => findings.problem(check, format_args!("{title}: {error:#}"), fix),
        Ok(ref it)
            if it.has_left_tcp
                && let Some(provider) = &it.ends[0].provider =>
        {
            let amount = size(PROOF_BYTES);
            let text = format_args!("{title}: {amount} went each way, intact, on {provider}");
            findings.ok(check, text);
        }
        Ok(Outcome { ends, .. }) => {
            let ends = ["here", "at the other end"].into_iter().zip(ends);
            let mut causes = Vec::from_iter(ends.filter_map(|(end, it)| Some((end, it.cause?))));
            // These two reasons only reflect the other end's, which therefore comes first.
            causes.sort_by_key(|(_, (code, _))| ["no-answer", "peer-left"].contains(&&**code));
            causes.dedup_by(|a, b| a.1 == b.1);
            let fix = fix_for(causes.first().map_or("", |(_, (code, _))| code));
            let mut text = format!("{title}: the data stayed on TCP");
            for (end, (code, words)) in &causes {
                text += &format!("; {end}, {words} [{code}]");
            }
            findings.problem(check, text, fix);
        }
    }
}

/// The advice for a reason code.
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
