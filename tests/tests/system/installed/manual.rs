//! The manual agrees with the command, and with itself.

use std::fs;
use std::path::{Path, PathBuf};

use rsocket_tests::harness::{Job, Launcher, Scratch, rsocket_command};

use crate::installed::stranger::checkout;

#[test]
fn the_table_of_settings_is_the_sources() {
    let pages = Scratch::create();
    Job::run(
        Launcher::KernelTcp
            .command(rsocket_command())
            .arg("manual")
            .arg(pages.path()),
    )
    .assert_success();
    let table = pages.read("settings.md");
    assert!(
        include_str!("../../../../docs/settings.md").contains(&format!("\n\n{table}\n")),
        "docs/settings.md should have:\n{table}"
    );
}

fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(checkout().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let others = [
        "README.md",
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "tests/README.md",
    ]
    .map(|name| checkout().join(name));
    docs.chain(others)
        .filter(|path| path.extension().is_some_and(|kind| kind == "md"))
        .collect()
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let is_kept = |letter: &char| letter.is_alphanumeric() || " -_".contains(*letter);
    let text = fs::read_to_string(page).unwrap().to_lowercase();
    let mut headings = text
        .lines()
        .filter_map(|line| line.strip_prefix('#')?.split_once(' '));
    headings.any(|(_, title)| {
        title
            .chars()
            .filter(is_kept)
            .collect::<String>()
            .replace(' ', "-")
            == anchor
    })
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let readme = fs::read_to_string(checkout().join("README.md")).unwrap();
    for page in pages() {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            assert!(
                target.exists() && (anchor.is_empty() || has_heading(&target, anchor)),
                "{}: {link}",
                page.display()
            );
        }
        if let Ok(name) = page.strip_prefix(checkout().join("docs")) {
            assert!(
                readme.contains(&format!("(docs/{})", name.display())),
                "{}",
                name.display()
            );
        }
    }
}
