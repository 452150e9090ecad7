//! Runs one scenario on kernel TCP and under the library, and requires the same transcript.

use std::io::Write;
use std::path::Path;

use super::{Job, Launcher, Setting};
use crate::LANE_PROOF;

pub fn compare(program: impl AsRef<Path>, scenario: &str) {
    compare_with(&Setting::ON_ONE_HOST, program.as_ref(), scenario);
}

/// Adds the setting to the message of a failed comparison.
struct NameOnFailure(Setting);

impl Drop for NameOnFailure {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("that was preloaded, with the setting {:?}", self.0);
        }
    }
}

/// Returns the transcript. All the settings must use the same addresses.
pub fn compare_with(settings: &[Setting], program: &Path, scenario: &str) -> String {
    let run = |launcher: Launcher, setting: Setting| {
        let mut command = setting.command(launcher, program);
        let finished = Job::start(command.arg(scenario)).finish_within(setting.time_limit());
        finished.assert_success();
        assert_eq!(finished.stderr, "", "{command:?} was not silent");
        finished.stdout
    };
    let oracle = run(Launcher::KernelTcp, settings[0]);
    assert!(
        oracle.contains(LANE_PROOF),
        "{scenario} never proves which lane it used"
    );
    // Past the test runner's capture, so that a scenario which cannot run here does not pass in silence.
    for warning in oracle.lines().filter(|line| line.starts_with("WARNING:")) {
        let _ = writeln!(std::io::stderr(), "{warning}");
    }
    for &setting in settings {
        let _context = NameOnFailure(setting);
        compare_transcripts(&oracle, &run(Launcher::LdPreload, setting));
    }
    oracle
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
