//! The RDMA devices: whether each can be used, and on which address.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use rsocket_cm::Id;
use rsocket_core::config::settings::Settings;
use rsocket_providers::{ProviderKind, Selection};
use rustix::fs::Access;

use super::finding::Findings;
use crate::devices::{Hitch, Provider};

const CHECK: &str = "devices";
const MANAGER: &str = "/dev/infiniband/rdma_cm";

/// A device that connections would use, through one provider.
pub struct Card {
    pub provider: ProviderKind,
    pub name: String,
    pub address: IpAddr,
}

pub fn check(findings: &mut Findings, settings: &Settings) -> Vec<Card> {
    let is_empty =
        |folder| fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none());
    if is_empty("/sys/class/infiniband") {
        let text = "there is no RDMA device, so only connections on this host are accelerated";
        let fix = "between hosts, each needs an InfiniBand or RoCE card with its driver loaded";
        match settings.allows_other_hosts() || !settings.providers.has_shm() {
            true => findings.problem(CHECK, text, fix),
            false => findings.ok(CHECK, text),
        }
        return Vec::new();
    }
    if is_empty("/sys/class/infiniband_verbs") {
        findings.problem(
            CHECK,
            "the kernel offers its devices to no program",
            "sudo modprobe ib_uverbs",
        );
        return Vec::new();
    }
    if !check_manager(findings) {
        return Vec::new();
    }
    let kinds = settings.providers.without_shm().kinds();
    let cards: Vec<_> = kinds
        .flat_map(|kind| check_provider(findings, kind, settings.providers))
        .collect();
    if !settings.providers.has_devices() {
        findings.note(
            CHECK,
            "RSOCKET_PROVIDERS leaves this host's RDMA devices out",
            "add ibverbs to it",
        );
    } else if !cards.is_empty() && !settings.allows_other_hosts() {
        findings.note(
            CHECK,
            "no other host is trusted, so connections to them stay on TCP",
            "give each host a key from `rsocket keygen` in RSOCKET_KEY_FILE, or set RSOCKET_NETWORKS",
        );
    }
    cards
}

fn check_manager(findings: &mut Findings) -> bool {
    let Err(errno) = rustix::fs::access(MANAGER, Access::READ_OK | Access::WRITE_OK) else {
        return true;
    };
    let fix = match Path::new(MANAGER).exists() {
        true => "install rdma-core, whose udev rules open it to every user; or sudo chmod 666 it",
        false => {
            "sudo modprobe rdma_ucm; a container needs --device /dev/infiniband, and a service PrivateDevices=no"
        }
    };
    findings.problem(
        "permissions",
        format_args!("{MANAGER} cannot be opened: {errno}"),
        fix,
    );
    false
}

fn check_provider(
    findings: &mut Findings,
    provider: ProviderKind,
    selection: Selection,
) -> Vec<Card> {
    const INSTALL: &str = "install libibverbs and the card's driver (Debian: ibverbs-providers), \
        and let this user open /dev/infiniband/uverbs*";
    let devices = Provider::survey(provider, selection)
        .devices
        .unwrap_or_else(|reason| {
            let text = format_args!("{} has no device: {reason}", provider.name());
            match provider {
                ProviderKind::Ibverbs => findings.problem(CHECK, text, INSTALL),
                _ => findings.note(CHECK, text, "take it out of RSOCKET_PROVIDERS"),
            }
            Vec::new()
        });
    let mut cards = Vec::new();
    for device in devices {
        let title = format!("{} ({})", device.name, provider.name());
        let Some((hitch, reason)) = device.hitch else {
            match address_on(&device.name, provider) {
                Some(address) => {
                    findings.ok(CHECK, format_args!("{title} has an active port, and the address {address}"));
                    cards.push(Card { provider, name: device.name, address });
                }
                None => findings.problem(
                    CHECK,
                    format_args!("{title} has no address"),
                    "give its interface one with `ip address add`; on InfiniBand, load ib_ipoib first",
                ),
            }
            continue;
        };
        let text = format_args!("{title} is not used: {reason}");
        match hitch {
            Hitch::CannotOpen => findings.problem(CHECK, text, INSTALL),
            Hitch::PortDown => findings.problem(
                CHECK,
                text,
                "bring its interface up with `ip link set`, and check the cable; InfiniBand also needs a subnet manager",
            ),
            Hitch::Software | Hitch::NotChosen => {
                findings.note(CHECK, text, "to use it all the same, set RSOCKET_PROVIDERS=shm,ibverbs");
            }
            Hitch::Unsuited => findings.note(CHECK, text, "switch the card to RoCE, if it can do that"),
        }
    }
    cards
}

/// Asks the connection manager which device each of this host's addresses leads to.
fn address_on(device: &str, provider: ProviderKind) -> Option<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().ok()?.into_iter();
    let addresses = interfaces.filter(|each| !each.is_loopback() && !each.is_link_local());
    addresses.map(|each| each.ip()).find(|&address| {
        let leads_to = device_towards(address, Selection::named([provider]));
        leads_to.is_ok_and(|name| name == device)
    })
}

/// The device that a connection to `peer` would go through, once a route has been found.
pub fn device_towards(peer: IpAddr, providers: Selection) -> anyhow::Result<String> {
    use rsocket_cm::Event;
    let mut id = Id::with_providers(providers.without_shm());
    id.resolve_address(SocketAddr::new(peer, 1))?;
    loop {
        match id.wait(Some(super::probe::PATIENCE))? {
            Some(Event::AddressResolved) => id.resolve_route()?,
            Some(Event::RouteResolved) if let Some(device) = id.device() => {
                return Ok(device.attributes().name.clone());
            }
            Some(Event::Failed(error)) => return Err(error.into()),
            _ => anyhow::bail!("the connection manager found no route"),
        }
    }
}
