//! The doctor's checks of systemd services that preload the library, or that the user names.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rsocket_core::config::settings::Settings;

use super::finding::Findings;
use crate::library::{FILE_NAME, INSTALL_FOR_ALL};
use crate::output::escape;
use crate::systemd::{self, Unit};

const CHECK: &str = "services";
/// The services for which rsocket's packages ship a drop-in file.
const WITH_DROP_INS: [&str; 2] = ["memcached.service", "redis-server.service"];

pub fn check(findings: &mut Findings, asked: &[String]) {
    let whole = |name: &String| format!("{}.service", name.trim_end_matches(".service"));
    let asked: BTreeSet<_> = asked.iter().map(whole).collect();
    for name in systemd::names().union(&asked) {
        let is_asked = asked.contains(name);
        match Unit::load(name) {
            Some(unit) => check_unit(findings, name, &unit, is_asked),
            None if is_asked => findings.problem(
                CHECK,
                format_args!("there is no {}", escape(name)),
                "`systemctl list-unit-files --type=service` lists the names",
            ),
            None => {}
        }
    }
}

fn check_unit(findings: &mut Findings, name: &str, unit: &Unit, is_asked: bool) {
    let wrapper = unit.wrapper();
    let beside = |command: &PathBuf| {
        let paths = [".", "../lib"].map(|folder| command.with_file_name(folder).join(FILE_NAME));
        paths.iter().find_map(|path| path.canonicalize().ok())
    };
    let named = unit.library().or_else(|| beside(wrapper.as_ref()?));
    let is_preloaded = named.is_some() || wrapper.is_some();
    if !is_preloaded && !is_asked && !WITH_DROP_INS.contains(&name) {
        return;
    }
    let name = escape(name);
    if let Err(error) = Settings::from_lookup(|variable| unit.variable(variable)) {
        findings.problem(CHECK, format!("{name}: {error}"), "correct it in the unit");
    }
    if wrapper.is_some() && named.is_none() {
        findings.note(
            CHECK,
            format_args!("{name} takes the library from a cache, which its sandbox may not let it write or execute"),
            format_args!("{INSTALL_FOR_ALL}, and name that in LD_PRELOAD in place of `rsocket run`"),
        );
    }
    if let Some(path) = named.as_ref().filter(|it| it.is_absolute() && !it.exists()) {
        let path = path.display();
        let fix = format_args!("sudo install -D -m 644 \"$(rsocket library)\" {path}");
        let text = format_args!("{name} preloads {path}, which is missing");
        findings.problem(CHECK, text, fix);
    }
    let library = named.unwrap_or_else(|| PathBuf::from("/usr/lib").join(FILE_NAME));
    let obstacles = unit.obstacles(&library);
    let causes: Vec<_> = obstacles.iter().map(|each| each.cause.as_str()).collect();
    let preload = (!is_preloaded).then(|| format!("Environment=LD_PRELOAD={}", library.display()));
    let lines = preload.iter().chain(obstacles.iter().map(|it| &it.remedy));
    let lines: String = lines.map(|line| format!("\n  {line}")).collect();
    let first = match is_preloaded || library.exists() {
        true => String::new(),
        false => format!("run `{INSTALL_FOR_ALL}`, then "),
    };
    let fix = format_args!(
        "{first}add these lines with `sudo systemctl edit {name}`, and restart it:\n  [Service]{lines}"
    );
    let (causes, lacks_it) = (causes.join("; "), "does not preload the library");
    let is_fine = "preloads the library, and its sandbox allows it";
    match (is_preloaded, causes.is_empty()) {
        (true, true) => findings.ok(CHECK, format!("{name} {is_fine}")),
        (true, false) => findings.problem(CHECK, format!("{name} stays on TCP: {causes}"), fix),
        (false, true) => findings.note(CHECK, format!("{name} {lacks_it}"), fix),
        (false, false) => findings.note(CHECK, format!("{name} {lacks_it}, and {causes}"), fix),
    }
}
