//! Runs one scenario on kernel TCP and under the library, and requires the same transcript.

use super::{Job, Launcher};
use crate::LANE_PROOF;
use std::path::Path;

/// `RSOCKET_UPGRADE=eager` moves the upgrade into the calls that a scenario makes first.
const SETTINGS: [&[(&str, &str)]; 2] = [&[], &[("RSOCKET_UPGRADE", "eager")]];

pub fn compare(program: impl AsRef<Path>, scenario: &str) {
    let run = |launcher: Launcher, settings: &[(&str, &str)]| {
        let mut command = launcher.command(program.as_ref());
        let finished = Job::run(command.arg(scenario).envs(settings.iter().copied()));
        finished.assert_success();
        assert_eq!(finished.stderr, "", "{command:?} was not silent");
        finished.stdout
    };
    let oracle = run(Launcher::KernelTcp, &[]);
    assert!(
        oracle.contains(LANE_PROOF),
        "{scenario} never proves which lane it used"
    );
    for settings in SETTINGS {
        println!("preloaded, with settings {settings:?}");
        compare_transcripts(&oracle, &run(Launcher::LdPreload, settings));
    }
}

/// Fails at the first line that differs, showing the lines that led to it.
#[track_caller]
pub fn compare_transcripts(oracle: &str, preloaded: &str) {
    let [oracle, preloaded] = [oracle, preloaded].map(|text| text.split('\n').collect::<Vec<_>>());
    for line in 0..oracle.len().max(preloaded.len()) {
        assert_eq!(
            oracle.get(line),
            preloaded.get(line),
            "line {} differs (left: kernel TCP, right: preloaded) after:\n{}",
            line + 1,
            oracle[line.saturating_sub(10)..line].join("\n"),
        );
    }
}
