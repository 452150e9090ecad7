//! The settings, as people type them.

use rsocket_core::config::settings::{Level, Mode, SettingError, Settings, Upgrade, VARIABLES};
use rsocket_providers::{ProviderKind, Selection};

fn with(name: &str, value: &str) -> Result<Settings, SettingError> {
    Settings::from_lookup(|asked| (asked == name).then(|| value.into()))
}

#[test]
fn case_and_spaces_do_not_matter_and_empty_is_the_default() {
    assert_eq!(with("RSOCKET_MODE", " OFF\r\n").unwrap().mode, Mode::Off);
    assert_eq!(
        with("RSOCKET_UPGRADE", "Eager").unwrap().upgrade,
        Upgrade::Eager
    );
    for (name, value) in [
        ("RSOCKET_MODE", ""),
        ("RSOCKET_LOG", " "),
        ("RSOCKET_PROVIDERS", " ; "),
    ] {
        assert_eq!(with(name, value), Ok(Settings::default()));
    }
}

#[test]
fn providers_keep_their_order_and_naming_the_default_ones_allows_software_devices() {
    let providers = |list| with("RSOCKET_PROVIDERS", list).unwrap().providers;
    let expected = Selection::named([ProviderKind::Rxe, ProviderKind::Shm]);
    assert_eq!(providers(" RXE; shm,rxe"), expected);
    assert!(
        providers("shm,ibverbs")
            .kinds()
            .eq(Selection::default().kinds())
    );
    assert_ne!(providers("shm,ibverbs"), Selection::default());
}

#[test]
fn only_the_named_networks_are_trusted() {
    let list = "192.0.2.77/25, 2001:DB8::/64;\t198.51.100.7\r\n";
    let settings = with("RSOCKET_NETWORKS", list).unwrap();
    let trusts = |peer: &str| settings.trusts(peer.parse().unwrap());
    let inside = [
        "192.0.2.1",
        "::ffff:192.0.2.1",
        "2001:db8::9",
        "198.51.100.7",
    ];
    assert_eq!(inside.map(trusts), [true; 4]);
    let outside = ["192.0.2.128", "2001:db8:0:1::9", "198.51.100.8"];
    assert_eq!(outside.map(trusts), [false; 3]);
    assert!(!Settings::default().trusts([192, 0, 2, 1].into()));
    let error = with("RSOCKET_NETWORKS", "10.0.0.0/8,10.1/33").unwrap_err();
    assert!(error.to_string().contains(r#""10.1/33" is not an address"#));
}

#[test]
fn a_key_admits_every_network_unless_some_are_named() {
    let trusts = |networks: &str| {
        let settings = Settings::from_lookup(|name| match name {
            "RSOCKET_KEY_FILE" => Some("/etc/rsocket.key".into()),
            "RSOCKET_NETWORKS" => Some(networks.into()),
            _ => None,
        });
        settings.unwrap().trusts([192, 0, 2, 1].into())
    };
    assert_eq!(
        ["", "192.0.2.0/24", "198.51.100.0/24"].map(trusts),
        [true, true, false]
    );
}

#[test]
fn the_log_takes_a_level_and_a_file() {
    let settings = with("RSOCKET_LOG", "Debug:/var/log/A:b c.log").unwrap();
    assert_eq!(settings.log_level, Level::Debug);
    assert_eq!(settings.log_file, Some("/var/log/A:b c.log".into()));
    assert_eq!(with("RSOCKET_LOG", "info").unwrap().log_file, None);
}

#[test]
fn a_memory_budget_takes_the_units_that_people_type() {
    let bytes = |value| {
        with("RSOCKET_MAX_MEMORY", value)
            .ok()
            .map(|settings| settings.max_memory)
    };
    for spelled in [
        "268435456",
        "262144k",
        "256M",
        "256 MB",
        "256Mi",
        " 256 mib\r\n",
    ] {
        assert_eq!(bytes(spelled), Some(256 << 20), "{spelled}");
    }
    for wrong in [
        "M",
        "1.5G",
        "-1",
        "1,024",
        "2T",
        "99999999999999999999",
        "17179869184G",
    ] {
        assert_eq!(bytes(wrong), None, "{wrong}");
    }
    assert_eq!(
        with("RSOCKET_MAX_CONNECTIONS", "0")
            .unwrap()
            .max_connections,
        0
    );
    let count = |value| {
        with("RSOCKET_MAX_CONNECTIONS", value)
            .map(|it| it.max_connections)
            .ok()
    };
    assert_eq!(
        ["64k", "64 K", "64 KiB"].map(count),
        [Some(65_536), Some(65_536), None]
    );
    assert_eq!(
        ["64k", "64 KiB", "1M"].map(bytes),
        [65_536, 65_536, 1 << 20].map(Some)
    );
}

#[test]
fn each_default_in_the_table_is_the_real_one() {
    for variable in &VARIABLES {
        assert_eq!(
            with(variable.name, variable.default),
            Ok(Settings::default()),
            "{}",
            variable.name
        );
    }
}

#[test]
fn quotes_that_a_file_of_variables_has_kept_do_not_matter() {
    for value in ["\"off\"", "' Off '\r"] {
        assert_eq!(with("RSOCKET_MODE", value).unwrap().mode, Mode::Off);
    }
}

#[test]
fn ports_take_ranges_and_an_exclusion_wins() {
    let chosen = |list| {
        let ports = with("RSOCKET_PORTS", list).unwrap().ports;
        [22, 6379, 8000, 8080, 8100]
            .into_iter()
            .filter(|&port| ports.allows(&[port]))
            .collect::<Vec<_>>()
    };
    assert_eq!(chosen("!8080; 6379 8000-8100"), [6379, 8000, 8100]);
    assert_eq!(chosen("-22,-8000-8080"), [6379, 8100]);
    assert_eq!(chosen("22,*,-6379-9000"), [22]);
    assert_eq!(chosen("-*"), []);
    for wrong in ["0", "65536", "9-8", "http", "80 - 90", "80:90", "80-"] {
        assert!(with("RSOCKET_PORTS", wrong).is_err(), "{wrong}");
    }
}

#[test]
fn a_program_is_matched_by_any_of_its_names() {
    let paths = ["./serve.py".to_owned(), "/usr/bin/python3.11".to_owned()];
    let allows = |list| {
        with("RSOCKET_PROGRAMS", list)
            .unwrap()
            .programs
            .allows(&paths)
    };
    assert_eq!(
        [
            "Serve.py",
            "nginx; python3*",
            "/usr/bin/*",
            "-nginx",
            r#""serve.py","b""#
        ]
        .map(allows),
        [true; 5]
    );
    assert_eq!(
        ["python3", "*,!serve.py", "python*,-serve.??", "bin"].map(allows),
        [false; 4]
    );
}

#[test]
fn a_wrong_value_is_named_with_its_choices_on_one_line() {
    let message = |name, value| with(name, value).unwrap_err().to_string();
    assert_eq!(
        message("RSOCKET_MODE", "fa\nst"),
        r#"RSOCKET_MODE="fa\nst" is not valid: choose from auto, native, off"#
    );
    assert!(message("RSOCKET_PROVIDERS", "shm,tcp").ends_with("choose from shm, ibverbs, rxe"));
    assert!(message("RSOCKET_LOG", "loud").contains("off, error, warn, info, debug"));
}
