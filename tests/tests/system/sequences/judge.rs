//! Runs a sequence on kernel TCP and under a library, and finds the first difference.

use std::collections::HashMap;
use std::process::Command;

use rsocket_tests::harness::{Job, Launcher, Setting};
use rsocket_tests::{EDGES, LANE_PROOF, RING_BYTES, SEQUENCE_TIMEOUT};

const PROGRAM: &str = env!("CARGO_BIN_EXE_sequence");

/// `docs/limits.md` allows one extra edge for going back to TCP, and one for upgrading.
const EXTRA_EDGES: usize = 2;

/// What is compared with the oracle.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    /// The oracle again, which shows that a transcript does not depend on timing.
    KernelTcp,
    Library(Setting),
    PlantedFault,
}

/// What a sequence that agreed with the oracle did.
#[derive(Clone, Copy, Default)]
pub struct Agreement {
    /// The sequence's own steps sent bytes that never crossed TCP.
    pub used_the_ring: bool,
    /// Over half of their bytes did, apart from those that were meant to fill a socket.
    pub mostly_on_the_ring: bool,
    pub ended_accelerated: bool,
}

pub struct Difference {
    pub subject: Subject,
    pub report: String,
}

impl Subject {
    fn command(self, launcher: Launcher, steps: &[String]) -> Command {
        let mut command = match self {
            Self::Library(setting) => setting.command(launcher, PROGRAM),
            _ => Launcher::KernelTcp.command(PROGRAM),
        };
        if matches!((self, launcher), (Self::PlantedFault, Launcher::LdPreload)) {
            command.env("LD_PRELOAD", env!("PLANTED_FAULT"));
        }
        command.arg(steps.join("; "));
        command
    }

    /// A line for a shell.
    pub fn replay(self, steps: &[String]) -> String {
        let command = self.command(Launcher::LdPreload, steps);
        let settings = command
            .get_envs()
            .filter_map(|(name, value)| Some(format!("{}={} ", name.display(), value?.display())));
        let settings: String = settings.collect();
        format!("{settings}{PROGRAM} '{}'", steps.join("; "))
    }
}

/// The transcript, which ends with the complaint of a run that failed.
fn run(mut command: Command, timeout: Option<u32>) -> Result<String, String> {
    command.envs(timeout.map(|seconds| (SEQUENCE_TIMEOUT, seconds.to_string())));
    let finished = Job::run(command.env_remove("RUST_BACKTRACE"));
    if finished.status.success() && finished.stderr.is_empty() {
        return Ok(finished.stdout);
    }
    let complaint = finished.stderr.replace('\n', " ");
    Err(format!(
        "{}{}: {complaint}",
        finished.stdout, finished.status
    ))
}

/// Counts the edges that only the subject had, by the number of fallbacks before them and member.
#[derive(Default)]
struct ExtraEdges(HashMap<(String, String), usize>);

impl ExtraEdges {
    fn explain(&mut self, oracle: &str, subject: &str) -> bool {
        let lists = [oracle, subject].map(|line| line.strip_prefix(EDGES));
        let [Some(due), Some(seen)] = lists else {
            return false;
        };
        let [due, seen] = [due, seen].map(|list| list.split_whitespace().collect::<Vec<_>>());
        let mut extras = seen.iter().filter(|event| !due.contains(event));
        due.iter().all(|event| seen.contains(event))
            && extras.all(|event| {
                let member = event.split('=').next().expect("a member");
                let count = self.0.entry((seen[0].into(), member.into())).or_default();
                *count += 1;
                *count <= EXTRA_EDGES
            })
    }
}

fn first_difference(subject: Subject, oracle: &str, seen: &str) -> Option<String> {
    let [oracle, seen] = [oracle, seen].map(|transcript| {
        let lines = transcript.lines().filter(|line| !line.starts_with('#'));
        lines.chain(["(the end)"]).collect::<Vec<_>>()
    });
    let mut extra_edges = matches!(subject, Subject::Library(_)).then(ExtraEdges::default);
    let index = oracle.iter().zip(&seen).position(|(due, seen)| {
        let explained = |edges: &mut ExtraEdges| edges.explain(due, seen);
        due != seen && !extra_edges.as_mut().is_some_and(explained)
    })?;
    let step = oracle[..index].iter().rfind(|line| !line.starts_with(' '));
    Some(format!(
        "at `{}`, line {}\n  kernel TCP: {}\n  {subject:?}: {}",
        step.unwrap_or(&"the start"),
        index + 1,
        oracle[index].trim(),
        seen[index].trim()
    ))
}

/// The bytes that took the ring, and all that were counted.
fn ring_bytes(transcript: &str) -> [usize; 2] {
    let (_, counts) = transcript.rsplit_once(RING_BYTES).expect("a last line");
    let (on_ring, total) = counts.split_once("of").expect("two counts");
    [on_ring, total].map(|count| count.trim().parse().expect("a count"))
}

/// `timeout` shortens the wait for a step that hangs. All subjects must use the same addresses.
pub fn judge(
    subjects: &[Subject],
    steps: &[String],
    timeout: Option<u32>,
) -> Result<Agreement, Difference> {
    let oracle = run(subjects[0].command(Launcher::KernelTcp, steps), timeout);
    let oracle = oracle.map_err(|transcript| Difference {
        subject: Subject::KernelTcp,
        report: format!(
            "the oracle failed: {}",
            transcript.lines().last().unwrap_or("")
        ),
    })?;
    let last_proof = oracle.rsplit("upgrade\n").next().expect("a last part");
    let mut agreement = Agreement {
        used_the_ring: true,
        mostly_on_the_ring: true,
        ended_accelerated: last_proof.contains(LANE_PROOF),
    };
    for &subject in subjects {
        let seen = run(subject.command(Launcher::LdPreload, steps), timeout);
        let seen = seen.unwrap_or_else(|transcript| transcript);
        if let Some(report) = first_difference(subject, &oracle, &seen) {
            return Err(Difference { subject, report });
        }
        let [on_ring, total] = ring_bytes(&seen);
        match subject {
            Subject::Library(_) => {
                agreement.used_the_ring &= on_ring > 0;
                agreement.mostly_on_the_ring &= 2 * on_ring > total;
            }
            _ => assert_eq!(on_ring, 0, "bytes left TCP without the library"),
        }
    }
    Ok(agreement)
}

#[test]
fn only_a_few_extra_edges_are_excused_and_never_a_missing_one() {
    let differs = |subject, oracle: &[&str], seen: &[&str]| {
        let [oracle, seen] = [oracle, seen].map(|lists| {
            let lines = lists.iter().map(|list| format!("{EDGES} {list}\n"));
            lines.collect::<String>()
        });
        first_difference(subject, &oracle, &seen).is_some()
    };
    let library = Subject::Library(Setting::Default);
    assert!(!differs(library, &["0"; 2], &["0 a=in"; 2]));
    assert!(differs(library, &["0"; 3], &["0 a=in"; 3]));
    assert!(differs(library, &["0 a=in"], &["0"]));
    assert!(differs(library, &["0 a=in"], &["0 a=in+out"]));
    assert!(differs(Subject::KernelTcp, &["0"], &["0 a=in"]));
}
