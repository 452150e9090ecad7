//! Fuzzes the parsers of every `RSOCKET_` variable, and of the key file.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use rsocket_core::config::key_file;
use rsocket_core::config::settings::{Settings, VARIABLES};

use crate::target::{Target, reach, reach_if};

pub const TARGET: Target = Target {
    name: "settings",
    goals: &[
        "a value is refused",
        "a network",
        "a log file",
        "a size",
        "a key",
    ],
    body: |input| {
        for name in VARIABLES.iter().map(|variable| variable.name) {
            let with = |value: Vec<u8>| {
                Settings::from_lookup(|asked| {
                    (asked == name).then(|| OsString::from_vec(value.clone()))
                })
            };
            match with(input.to_vec()) {
                Ok(settings) => {
                    assert_eq!(
                        with([b" ", input, b"\r\n"].concat()).as_ref(),
                        Ok(&settings)
                    );
                    settings.trusts([192, 0, 2, 1].into());
                    settings.programs.allows(&["/usr/bin/redis-server".into()]);
                    reach_if(!settings.networks.is_empty(), "a network");
                    reach_if(settings.log_file.is_some(), "a log file");
                    reach_if(
                        settings.max_memory != Settings::default().max_memory,
                        "a size",
                    );
                }
                Err(error) => {
                    let message = error.to_string();
                    assert!(message.starts_with(name) && !message.contains(char::is_control));
                    reach("a value is refused");
                }
            }
        }
        if let (Ok(key), Ok(text)) = (key_file::parse(input), str::from_utf8(input))
            && let Ok(saved) = key_file::parse(format!("\u{feff}{text}\r\n").as_bytes())
        {
            assert_eq!(key.sign(&[]), saved.sign(&[]));
            reach("a key");
        }
    },
};
