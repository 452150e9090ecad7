//! `rsocket devices`: lists the devices of each RDMA provider, works out why connections would not
//! use one, and prints that as text or JSON.

use std::fmt::{self, Display, Formatter};
use std::net::Ipv6Addr;

use anyhow::Result;
use rsocket_core::config::settings::Settings;
use rsocket_providers::{ProviderKind, Selection, Unusable};
use rsocket_verbs::{DeviceAttributes, LinkLayer, PortAttributes, PortState};
use serde_json::{Value, json};

use crate::output;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let selection = Settings::from_env()?.providers;
    crate::settings::report_unknown_names();
    let others = ProviderKind::ALL.iter().copied();
    let others = others.filter(|&kind| !is_chosen(selection, kind));
    let kinds = selection.kinds().chain(others);
    let providers = kinds.map(|kind| Provider::inspect(kind, selection));
    let text = if arguments.json {
        let providers: Vec<_> = providers.map(|provider| provider.to_json()).collect();
        format!("{:#}\n", json!({ "providers": providers }))
    } else {
        providers.map(|provider| provider.to_string()).collect()
    };
    output::print(text)
}

pub struct Provider {
    pub name: &'static str,
    pub is_chosen: bool,
    /// The devices, or the reason that there are none.
    pub devices: Result<Vec<Device>, String>,
}

pub struct Device {
    pub name: String,
    /// Why connections would not use the device.
    pub why_unused: Option<(Unused, String)>,
    /// `None` if the device could not be opened and queried.
    pub details: Option<(DeviceAttributes, Vec<PortAttributes>)>,
}

pub enum Unused {
    CannotOpen,
    NotChosen,
    Software,
    Unsuited,
    PortDown,
}

fn is_chosen(selection: Selection, kind: ProviderKind) -> bool {
    selection.kinds().any(|chosen| chosen == kind)
}

impl Provider {
    pub fn inspect(kind: ProviderKind, selection: Selection) -> Self {
        let devices = match kind.device_names() {
            Err(error) => Err(error.to_string()),
            Ok(names) if names.is_empty() => Err(match kind {
                ProviderKind::Rxe => "the kernel lists no Soft-RoCE device".to_owned(),
                _ => "the kernel lists no RDMA device in /sys/class/infiniband_verbs".to_owned(),
            }),
            Ok(names) => {
                let inspect = |name| Device::inspect(kind, name, selection);
                Ok(names.into_iter().map(inspect).collect())
            }
        };
        Self {
            name: kind.name(),
            is_chosen: is_chosen(selection, kind),
            devices,
        }
    }

    fn to_json(&self) -> Value {
        let devices = self.devices.iter().flatten();
        json!({
            "name": self.name,
            "chosen": self.is_chosen,
            "reason": self.devices.as_ref().err(),
            "devices": devices.map(Device::to_json).collect::<Value>(),
        })
    }
}

impl Device {
    fn inspect(kind: ProviderKind, name: String, selection: Selection) -> Self {
        let details = kind.open(&name).and_then(|device| {
            let ports = (1..=device.attributes().ports).map(|port| device.query_port(port));
            let ports = ports.collect::<Result<Vec<_>, _>>()?;
            Ok((device.attributes().clone(), ports))
        });
        let why_unused = match &details {
            Err(error) => Some((Unused::CannotOpen, error.to_string())),
            Ok(_) if !is_chosen(selection, kind) => Some((
                Unused::NotChosen,
                format!("RSOCKET_PROVIDERS does not name {}", kind.name()),
            )),
            Ok((attributes, ports)) => match selection.check(attributes) {
                Err(software @ Unusable::Software(_)) => {
                    Some((Unused::Software, software.to_string()))
                }
                Err(unusable) => Some((Unused::Unsuited, unusable.to_string())),
                Ok(()) if ports.iter().any(|port| port.state == PortState::Active) => None,
                Ok(()) => Some((Unused::PortDown, "none of its ports is active".to_owned())),
            },
        };
        let details = details.ok();
        Self {
            name,
            why_unused,
            details,
        }
    }

    fn to_json(&self) -> Value {
        let mut device = json!({
            "name": self.name,
            "usable": self.why_unused.is_none(),
            "reason": self.why_unused.as_ref().map(|(_, reason)| reason),
        });
        if let Some((attributes, ports)) = &self.details {
            device["guid"] = json!(guid(attributes));
            device["software"] = json!(attributes.is_software);
            device["limits"] = limits(attributes).into_iter().collect();
            device["ports"] = (1..).zip(ports).map(port_to_json).collect();
        }
        device
    }
}

fn port_to_json((number, port): (u8, &PortAttributes)) -> Value {
    let gids = gids(port).map(|(index, gid)| json!({ "index": index, "gid": gid.to_string() }));
    json!({
        "number": number,
        "state": state(port),
        "link_layer": link_layer(port),
        "mtu": port.mtu,
        "max_message": port.max_message,
        "lid": lid(port),
        "gids": gids.collect::<Value>(),
    })
}

impl Display for Provider {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let note = if self.is_chosen { "" } else { " (not chosen)" };
        writeln!(f, "{}{note}", self.name)?;
        match &self.devices {
            Ok(devices) => devices.iter().try_for_each(|device| device.fmt(f)),
            Err(reason) => writeln!(f, "  no device: {reason}"),
        }
    }
}

impl Display for Device {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.why_unused {
            None => writeln!(f, "  {}: usable", self.name)?,
            Some((_, reason)) => writeln!(f, "  {}: not used: {reason}", self.name)?,
        }
        let Some((attributes, ports)) = &self.details else {
            return Ok(());
        };
        if let Some(guid) = guid(attributes) {
            let note = attributes.is_software.then_some(", software");
            writeln!(f, "    GUID {guid}{}", note.unwrap_or_default())?;
        }
        let limits =
            limits(attributes).map(|(name, value)| format!("{value} {}", name.replace('_', " ")));
        writeln!(f, "    limits: {}", limits.join(", "))?;
        for (number, port) in (1..).zip(ports) {
            let lid = lid(port).map_or(String::new(), |lid| format!(", LID {lid}"));
            let (state, layer, mtu) = (state(port), link_layer(port), port.mtu);
            writeln!(f, "    port {number}: {state}, {layer}, MTU {mtu}{lid}")?;
            for (index, gid) in gids(port) {
                writeln!(f, "      GID {index}: {gid}")?;
            }
        }
        Ok(())
    }
}

/// Formats the GUID as `ibv_devinfo` and sysfs do.
fn guid(device: &DeviceAttributes) -> Option<String> {
    let groups = [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.guid >> shift) as u16));
    (device.guid != 0).then(|| groups.join(":"))
}

fn limits(device: &DeviceAttributes) -> [(&'static str, u32); 6] {
    [
        ("requests", device.max_requests),
        ("segments", device.max_segments),
        ("inline_bytes", device.max_inline),
        ("completions", device.max_completions),
        ("reads", device.max_reads.into()),
        ("regions", device.max_regions),
    ]
}

fn state(port: &PortAttributes) -> &'static str {
    match port.state {
        PortState::Active => "active",
        PortState::Initializing => "initializing",
        _ => "down",
    }
}

fn link_layer(port: &PortAttributes) -> &'static str {
    match port.link_layer {
        LinkLayer::SharedMemory => "shared memory",
        LinkLayer::InfiniBand => "InfiniBand",
        LinkLayer::Ethernet => "Ethernet",
        _ => "unknown",
    }
}

fn lid(port: &PortAttributes) -> Option<u16> {
    (port.link_layer == LinkLayer::InfiniBand).then_some(port.lid)
}

fn gids(port: &PortAttributes) -> impl Iterator<Item = (usize, Ipv6Addr)> {
    let entries = port.gids.iter().enumerate();
    entries.filter_map(|(index, gid)| Some((index, gid.as_ref()?.0.into())))
}
