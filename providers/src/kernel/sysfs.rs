//! Finds the kernel's RDMA devices without opening any.

use std::mem::MaybeUninit;
use std::net::Ipv6Addr;

use rsocket_sys::Descriptor;
use rsocket_verbs::{DeviceAttributes, Error, Gid, Result};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::Errno;

use super::abi;

const CLASSES: &str = "/sys/class";

/// What sysfs says of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub name: String,
    /// The name of its file under `/dev/infiniband`.
    pub node: String,
    /// The version of its driver's interface.
    pub abi_version: u32,
    pub guid: u64,
    pub is_rxe: bool,
    pub is_software: bool,
    pub is_iwarp: bool,
}

impl Listing {
    /// The attributes that are known without opening the device.
    pub fn attributes(&self) -> DeviceAttributes {
        let mut attributes = DeviceAttributes::default();
        attributes.name = self.name.clone();
        attributes.guid = self.guid;
        attributes.is_software = self.is_software;
        attributes.writes_with_immediate = !self.is_iwarp;
        attributes
    }
}

/// Every device that has a uverbs file, by name.
pub fn list() -> Result<Vec<Listing>> {
    list_in(CLASSES).map_err(Error::from_call("listing /sys/class/infiniband_verbs"))
}

fn list_in(classes: &str) -> Result<Vec<Listing>, Errno> {
    let folder = match open(&format!("{classes}/infiniband_verbs")) {
        Err(Errno::NOENT) => return Ok(Vec::new()),
        other => other?,
    };
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(&folder, &mut buffer);
    let mut listings = Vec::new();
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let node = entry.file_name().to_string_lossy();
        if node.starts_with("uverbs") {
            match describe(classes, &node) {
                Ok(listing) => listings.push(listing),
                // The device has just been removed, or belongs to another network namespace.
                Err(Errno::NOENT | Errno::NODEV) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
    listings.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(listings)
}

fn describe(classes: &str, node: &str) -> Result<Listing, Errno> {
    let of_node = |file| read(&format!("{classes}/infiniband_verbs/{node}/{file}"));
    let name = of_node("ibdev")?;
    let path = |file| format!("{classes}/infiniband/{name}/{file}");
    let exists = |file| rustix::fs::stat(path(file)).is_ok();

    let guid = u64::from_str_radix(&read(&path("node_guid"))?.replace(':', ""), 16);
    let is_iwarp = read(&path("node_type"))?.starts_with(&format!("{}:", abi::NODE_RNIC));
    // Names are the administrator's choice, but only Soft-RoCE has this attribute.
    let is_rxe = exists("parent");
    // Older kernels give a software device its network NIC as parent.
    let is_siw = is_iwarp && read(&path("node_desc"))?.starts_with("Software iWARP");
    Ok(Listing {
        node: node.to_owned(),
        abi_version: of_node("abi_version")?.parse().map_err(|_| Errno::PROTO)?,
        guid: guid.map_err(|_| Errno::PROTO)?,
        is_rxe,
        is_software: is_rxe || is_siw || !exists("device"),
        is_iwarp,
        name,
    })
}

/// Reads one entry of a port's GID table, for kernels that cannot give the table whole.
pub fn gid(device: &str, port: u8, index: usize) -> Option<Gid> {
    let path = format!("{CLASSES}/infiniband/{device}/ports/{port}/gids/{index}");
    Some(Gid(read(&path).ok()?.parse::<Ipv6Addr>().ok()?.octets()))
}

fn open(path: &str) -> Result<Descriptor, Errno> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).map(Descriptor::transient)
}

fn read(path: &str) -> Result<String, Errno> {
    let mut bytes = [0; 128];
    let len = rustix::io::read(open(path)?, &mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes[..len]).trim_end().to_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn devices_are_told_apart_by_their_attributes_and_not_their_names() {
        let root = tempfile::tempdir().unwrap();
        let classes = root.path().to_str().unwrap();
        assert_eq!(list_in(classes), Ok(Vec::new()));

        let put = |path: String, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        let devices = [
            ("rxe_by_name", "1: CA", "a NIC", "device"),
            ("d", "4: RNIC", "Software iWARP stack", "device"),
            ("c", "4: RNIC", "a NIC", "device"),
            ("b", "1: CA", "renamed", "parent"),
        ];
        for (index, (name, kind, description, extra)) in devices.into_iter().enumerate() {
            put(format!("infiniband_verbs/uverbs{index}/ibdev"), name);
            put(format!("infiniband_verbs/uverbs{index}/abi_version"), "2");
            let guid = "5054:00ff:fe12:3456";
            put(format!("infiniband/{name}/node_guid"), guid);
            put(format!("infiniband/{name}/node_type"), kind);
            put(format!("infiniband/{name}/node_desc"), description);
            put(format!("infiniband/{name}/{extra}"), "");
        }
        put("infiniband_verbs/abi_version".to_owned(), "6");
        put("infiniband_verbs/uverbs9/ibdev".to_owned(), "gone");

        let listings = list_in(classes).unwrap();
        let kinds = listings
            .iter()
            .map(|it| (&*it.name, it.is_rxe, it.is_software, it.is_iwarp));
        let expected = [
            ("b", true, true, false),
            ("c", false, false, true),
            ("d", false, true, true),
            ("rxe_by_name", false, false, false),
        ];
        assert_eq!(kinds.collect::<Vec<_>>(), expected);
        assert_eq!(listings[0].guid, 0x5054_00ff_fe12_3456);
        assert_eq!(listings[0].node, "uverbs3");
        assert!(!listings[1].attributes().writes_with_immediate);
    }
}
