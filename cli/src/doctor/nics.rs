//! The doctor's checks of RDMA NICs: whether each can be used, and on which address.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use rsocket_cm::{Event, Id};
use rsocket_core::config::settings::Settings;
use rsocket_providers::{ProviderKind, Selection};
use rustix::fs::Access;

use super::finding::Findings;
use super::probe::TIMEOUT;
use crate::devices::{Provider, Unused};

const CHECK: &str = "devices";
const CM_DEVICE: &str = "/dev/infiniband/rdma_cm";

/// A device that connections would use, through one provider.
pub struct Nic {
    pub provider: ProviderKind,
    /// Such as `mlx5_0 (ibverbs)`.
    pub title: String,
    pub address: IpAddr,
}

pub fn check(findings: &mut Findings, settings: &Settings) -> Vec<Nic> {
    let is_empty =
        |folder| fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none());
    if is_empty("/sys/class/infiniband") {
        let text = "there is no RDMA device, so only connections on this host are accelerated";
        let fix = "between hosts, each needs an InfiniBand or RoCE NIC with its driver loaded";
        match settings.allows_other_hosts() || !settings.providers.has_shm() {
            true => findings.problem(CHECK, text, fix),
            false => findings.ok(CHECK, text),
        }
        return Vec::new();
    }
    if is_empty("/sys/class/infiniband_verbs") {
        let text = "the kernel offers its devices to no program";
        findings.problem(CHECK, text, "sudo modprobe ib_uverbs");
        return Vec::new();
    }
    if !check_cm_device(findings) {
        return Vec::new();
    }
    let kinds = settings.providers.without_shm().kinds();
    let nics =
        Vec::from_iter(kinds.flat_map(|it| check_provider(findings, it, settings.providers)));
    if !settings.providers.has_nics() {
        let text = "RSOCKET_PROVIDERS leaves this host's RDMA devices out";
        findings.note(CHECK, text, "add ibverbs to it");
    } else if !nics.is_empty() && !settings.allows_other_hosts() {
        let text = "no other host is trusted, so connections to them stay on TCP";
        let fix = "give each host a key from `rsocket keygen` in RSOCKET_KEY_FILE, \
            or set RSOCKET_NETWORKS";
        findings.note(CHECK, text, fix);
    }
    nics
}

fn check_cm_device(findings: &mut Findings) -> bool {
    let Err(errno) = rustix::fs::access(CM_DEVICE, Access::READ_OK | Access::WRITE_OK) else {
        return true;
    };
    let fix = match Path::new(CM_DEVICE).exists() {
        true => "install rdma-core, whose udev rules open it to every user; or sudo chmod 666 it",
        false => {
            "sudo modprobe rdma_ucm; a container needs --device /dev/infiniband, and a service PrivateDevices=no"
        }
    };
    let text = format_args!("{CM_DEVICE} cannot be opened: {errno}");
    findings.problem("permissions", text, fix);
    false
}

fn check_provider(findings: &mut Findings, provider: ProviderKind, chosen: Selection) -> Vec<Nic> {
    const INSTALL: &str = "install libibverbs and the NIC's driver (Debian: ibverbs-providers), \
        and let this user open /dev/infiniband/uverbs*";
    const BRING_UP: &str = "bring its interface up with `ip link set`, and check the cable; \
        InfiniBand also needs a subnet manager";
    const CHOOSE: &str = "to use it all the same, set RSOCKET_PROVIDERS=shm,ibverbs";
    const USE_ROCE: &str = "switch the NIC to RoCE, if it can do that";
    let devices = Provider::inspect(provider, chosen).devices;
    if let Err(reason) = &devices {
        let text = format_args!("{} has no device: {reason}", provider.name());
        match provider {
            ProviderKind::Ibverbs => findings.problem(CHECK, text, INSTALL),
            _ => findings.note(CHECK, text, "take it out of RSOCKET_PROVIDERS"),
        }
    }
    let mut nics = Vec::new();
    for device in devices.unwrap_or_default() {
        let title = format!("{} ({})", device.name, provider.name());
        if let Some((why_unused, reason)) = device.why_unused {
            let text = format_args!("{title} is not used: {reason}");
            match why_unused {
                Unused::CannotOpen => findings.problem(CHECK, text, INSTALL),
                Unused::PortDown => findings.problem(CHECK, text, BRING_UP),
                Unused::Software | Unused::NotChosen => findings.note(CHECK, text, CHOOSE),
                Unused::Unsuited => findings.note(CHECK, text, USE_ROCE),
            }
        } else if let Some(address) = address_on(&device.name, provider) {
            let text = format_args!("{title} has an active port, and the address {address}");
            findings.ok(CHECK, text);
            nics.push(Nic {
                provider,
                title,
                address,
            });
        } else {
            let fix = "give its interface one with `ip address add`; \
                on InfiniBand, load ib_ipoib first";
            findings.problem(CHECK, format_args!("{title} has no address"), fix);
        }
    }
    nics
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
    let mut id = Id::with_providers(providers.without_shm());
    let any_port = 1;
    id.resolve_address(SocketAddr::new(peer, any_port))?;
    loop {
        match id.wait(Some(TIMEOUT))? {
            Some(Event::AddressResolved) => id.resolve_route()?,
            Some(Event::RouteResolved) if let Some(device) = id.device() => {
                return Ok(device.attributes().name.clone());
            }
            Some(Event::Failed(error)) => return Err(error.into()),
            _ => anyhow::bail!("the connection manager found no route"),
        }
    }
}
