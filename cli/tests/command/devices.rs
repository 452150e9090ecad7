//! `rsocket devices` lists what there is, and says why anything is not used.

use std::ffi::OsStr;
use std::process::Command;

use serde_json::Value;

use crate::install::finish;

fn command(settings: &[(&str, &OsStr)]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rsocket"));
    command
        .arg("devices")
        .env_clear()
        .envs(settings.iter().copied());
    command
        .stdout(std::process::Stdio::piped())
        .stderr(std::process::Stdio::piped());
    command
}

fn providers(settings: &[(&str, &OsStr)]) -> Value {
    let ended = finish(command(settings).arg("--json"));
    serde_json::from_str::<Value>(ended.output()).unwrap()["providers"].take()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    let mut items = list.as_array().unwrap().iter();
    items.find(|item| item["name"] == name).unwrap()
}

fn choosing(list: &str) -> (&'static str, &OsStr) {
    ("RSOCKET_PROVIDERS", list.as_ref())
}

#[test]
fn every_provider_has_devices_or_a_reason() {
    let providers = providers(&[]);
    let text = finish(&mut command(&[]));
    assert!(text.output().starts_with("shm\n  shm0: usable\n"));
    assert!(text.output().contains("port 1: active, shared memory"));
    assert!(text.output().contains("\nrxe (not chosen)\n"));
    for (name, is_chosen) in [("shm", true), ("ibverbs", true), ("rxe", false)] {
        let provider = named(&providers, name);
        assert_eq!(provider["chosen"], is_chosen);
        let reason = provider["reason"].as_str();
        assert_eq!(reason.is_some(), provider["devices"][0].is_null());
        assert!(reason.is_none_or(|reason| text.output().contains(reason)));
    }
}

#[test]
fn the_setting_orders_the_providers_and_leaves_some_out() {
    let providers = providers(&[choosing("rxe,ibverbs")]);
    assert_eq!(
        [0, 1, 2].map(|at| &providers[at]["name"]),
        ["rxe", "ibverbs", "shm"]
    );
    let shm = &providers[2]["devices"][0];
    assert_eq!(shm["usable"], false);
    assert_eq!(shm["reason"], "RSOCKET_PROVIDERS does not name shm");
    finish(&mut command(&[choosing("tcp")])).assert_failed(1, "RSOCKET_PROVIDERS");
}

mod on_device {
    use std::{env, fs};

    use super::*;

    fn device_of(provider: &str, settings: &[(&str, &OsStr)]) -> Value {
        let name = env::var("TEST_DEVICE").unwrap();
        named(&named(&providers(settings), provider)["devices"], &name).clone()
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn the_device_is_listed_as_sysfs_has_it() {
        let name = env::var("TEST_DEVICE").unwrap();
        let sysfs = |file: &str| fs::read_to_string(format!("/sys/class/infiniband/{name}/{file}"));
        let device = device_of("ibverbs", &[choosing("ibverbs")]);
        assert_eq!(device["usable"], true);
        assert_eq!(device["guid"], sysfs("node_guid").unwrap().trim());
        let port = &device["ports"][0];
        assert_eq!(port["state"], "active");
        assert_eq!(
            port["link_layer"],
            sysfs("ports/1/link_layer").unwrap().trim()
        );
        assert!(port["gids"][0].is_object());
        for gid in port["gids"].as_array().unwrap() {
            let theirs = sysfs(&format!("ports/1/gids/{}", gid["index"])).unwrap();
            let theirs: std::net::Ipv6Addr = theirs.trim().parse().unwrap();
            assert_eq!(gid["gid"], theirs.to_string());
        }
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn soft_roce_is_used_only_when_asked_for() {
        let reason = &device_of("ibverbs", &[])["reason"];
        assert!(reason.as_str().unwrap().contains("is a software device"));
        assert_eq!(device_of("rxe", &[choosing("rxe")])["usable"], true);
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_library_that_does_not_load_is_the_reason() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
        let device = device_of("ibverbs", &[("LD_LIBRARY_PATH", folder.path().as_os_str())]);
        assert!(
            device["reason"]
                .as_str()
                .unwrap()
                .starts_with("libibverbs cannot be loaded: ")
        );
    }
}
