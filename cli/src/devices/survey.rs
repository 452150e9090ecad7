//! What each provider finds, and why anything would not be used.

use rsocket_providers::{ProviderKind, Selection, Unusable};
use rsocket_verbs::{DeviceAttributes, PortAttributes, PortState};

pub struct Provider {
    pub name: &'static str,
    pub is_chosen: bool,
    /// Or why it has none.
    pub devices: Result<Vec<Device>, String>,
}

pub struct Device {
    pub name: String,
    /// Why connections would not use it.
    pub hitch: Option<(Hitch, String)>,
    /// `None` if it could not be opened and queried.
    pub details: Option<(DeviceAttributes, Vec<PortAttributes>)>,
}

pub enum Hitch {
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
    pub fn survey(kind: ProviderKind, selection: Selection) -> Self {
        let devices = match kind.device_names() {
            Err(error) => Err(error.to_string()),
            Ok(names) if names.is_empty() => Err(match kind {
                ProviderKind::Rxe => "the kernel lists no Soft-RoCE device".to_owned(),
                _ => "the kernel lists no RDMA device in /sys/class/infiniband_verbs".to_owned(),
            }),
            Ok(names) => {
                let survey = |name| Device::survey(kind, name, selection);
                Ok(names.into_iter().map(survey).collect())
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
    fn survey(kind: ProviderKind, name: String, selection: Selection) -> Self {
        let details = kind.open(&name).and_then(|device| {
            let ports = (1..=device.attributes().ports).map(|port| device.query_port(port));
            Ok((
                device.attributes().clone(),
                ports.collect::<Result<Vec<_>, _>>()?,
            ))
        });
        let hitch = match &details {
            Err(error) => Some((Hitch::CannotOpen, error.to_string())),
            Ok(_) if !is_chosen(selection, kind) => Some((
                Hitch::NotChosen,
                format!("RSOCKET_PROVIDERS does not name {}", kind.name()),
            )),
            Ok((attributes, ports)) => match selection.check(attributes) {
                Err(software @ Unusable::Software(_)) => {
                    Some((Hitch::Software, software.to_string()))
                }
                Err(unusable) => Some((Hitch::Unsuited, unusable.to_string())),
                Ok(()) if ports.iter().any(|port| port.state == PortState::Active) => None,
                Ok(()) => Some((Hitch::PortDown, "none of its ports is active".to_owned())),
            },
        };
        let details = details.ok();
        Self {
            name,
            hitch,
            details,
        }
    }
}
