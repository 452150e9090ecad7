//! Builds and runs the README's example in a crate outside the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rsocket_tests::harness::{Job, Launcher, Scratch};

const README: &str = include_str!("../../../README.md");

/// The README's first block of code in `language`.
fn block(language: &str) -> &'static str {
    let (_, rest) = README
        .split_once(&format!("```{language}\n"))
        .expect("a block");
    rest.split_once("```").expect("its end").0
}

fn git(folder: &Path, words: &str) -> String {
    let mut git = Command::new("git");
    git.current_dir(folder)
        .env_remove("GIT_DIR")
        .env_remove("GIT_WORK_TREE")
        .env_remove("GIT_INDEX_FILE");
    Job::run(git.args(words.split(' '))).output()
}

/// Commits the sources as they stand to a repository of their own, which HEAD may be behind.
fn publish(repository: &Path) {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let _ = fs::remove_dir_all(repository);
    let names = git(checkout, "ls-files -z --cached --others --exclude-standard");
    for name in names
        .split('\0')
        .filter(|name| checkout.join(name).is_file())
    {
        fs::create_dir_all(repository.join(name).parent().unwrap()).unwrap();
        fs::copy(checkout.join(name), repository.join(name)).unwrap();
    }
    git(repository, "init -q");
    git(repository, "add -A");
    git(
        repository,
        "-c user.name=test -c user.email= -c commit.gpgsign=false commit -q --no-verify -m snapshot",
    );
}

#[test]
#[ignore = "long: tests/run --full runs it"]
fn a_crate_that_depends_on_the_git_url_runs_the_readmes_example() {
    // One URL and one target folder serve every run, so that cargo keeps one copy of each.
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("outside");
    let repository = kept.join("repository");
    publish(&repository);

    let user = Scratch::create();
    let dependency = block("toml").replace("URL", &format!("file://{}", repository.display()));
    let package = "[package]\nname = \"outside\"\nedition = \"2021\"\n";
    fs::write(
        user.path().join("Cargo.toml"),
        format!("{package}\n{dependency}"),
    )
    .unwrap();
    fs::create_dir(user.path().join("src")).unwrap();
    fs::write(user.path().join("src/main.rs"), block("rust")).unwrap();

    let mut cargo = Launcher::KernelTcp.command(env!("CARGO"));
    cargo
        .current_dir(user.path())
        .args(["run", "--target-dir"])
        .arg(kept.join("target"));
    let said = Job::start(&mut cargo)
        .finish_within(Duration::from_secs(900))
        .output();
    assert_eq!(said, "hello over shm\n");

    let locked = user.read("Cargo.lock");
    assert!(locked.contains("source = \"git+file://") && !locked.contains("\"tokio\""));
}
