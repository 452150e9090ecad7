//! Lists the devices of each RDMA provider, and works out why connections would not use one.

use rsocket_providers::{ProviderKind, Selection, Unusable};
use rsocket_verbs::{DeviceAttributes, PortAttributes, PortState};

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

pub fn is_chosen(selection: Selection, kind: ProviderKind) -> bool {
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
}
