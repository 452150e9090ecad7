//! The settings, as people type them.

use rsocket::settings::{Level, Mode, SettingError, Settings, Upgrade};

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
        ("RSOCKET_PROVIDERS", " SHM; "),
    ] {
        assert_eq!(with(name, value), Ok(Settings::default()));
    }
}

#[test]
fn the_log_takes_a_level_and_a_file() {
    let settings = with("RSOCKET_LOG", "Debug:/var/log/A:b c.log").unwrap();
    assert_eq!(settings.log_level, Level::Debug);
    assert_eq!(settings.log_file, Some("/var/log/A:b c.log".into()));
    assert_eq!(with("RSOCKET_LOG", "info").unwrap().log_file, None);
}

#[test]
fn a_wrong_value_is_named_with_its_choices_on_one_line() {
    let message = |name, value| with(name, value).unwrap_err().to_string();
    assert_eq!(
        message("RSOCKET_MODE", "fa\nst"),
        r#"RSOCKET_MODE="fa\nst" is not valid: choose from auto, off"#
    );
    assert!(message("RSOCKET_PROVIDERS", "shm,tcp").ends_with("choose from shm, ibverbs, rxe"));
    assert!(message("RSOCKET_LOG", "loud").contains("off, error, warn, info, debug"));
}
