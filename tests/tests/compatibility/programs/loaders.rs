//! A program whose loader cannot load the library starts without it, and with no message.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use rsocket_tests::harness::Launcher::{self, KernelTcp, LdPreload, RsocketRun};
use rsocket_tests::harness::{Finished, Job, Scratch, library};

/// The forms of `start_program.c` that every glibc has.
const FORMS: &str = "execve execv execvp execvpe execl execle execlp fexecve execveat execveat_o_path \
    SYS_execve SYS_execveat vfork system posix_spawn posix_spawnp spawn_chdir spawn_fchdir";

/// Shell functions that build `print_environment.c` for each kind of loader.
const BUILDERS: &str = r#"
    source=$SOURCES/print_environment.c
    bare() { cc -ffreestanding -nostdlib -fno-stack-protector -fPIC "$source" "$@"; }
    glibc() { cc "$source" -o "$@"; }
    musl() { musl-gcc "$source" -o "$@"; }
    loader_of() { readelf -l "$1" | sed -n 's/.*interpreter: \(.*\)]/\1/p'; }
    versioned() { echo "GLIBC_2.2.5 {}; GLIBC_$1 {};" >versions; bare -shared -Wl,-e,_start,--version-script=versions -o "$2"; }
    for_glibc() { versioned "$1" "$2.so"; bare -pie -Wl,--dynamic-linker="$PWD/$2.so" -o "$2"; }
    script() { printf '#!%b\n' "$2" >"$1"; chmod +x "$1"; }
    cc "$SOURCES/start_program.c" -o start_program
"#;

struct Programs(Scratch);

impl Programs {
    fn build(script: &str) -> Self {
        let (scratch, mut shell) = (Scratch::create(), KernelTcp.command("sh"));
        shell.args(["-ec", &format!("{BUILDERS}{script}")]);
        shell.env("SOURCES", concat!(env!("CARGO_MANIFEST_DIR"), "/programs"));
        Job::run(shell.current_dir(scratch.path())).assert_success();
        Self(scratch)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn start(&self, launcher: Launcher, form: &str, name: &str) -> Command {
        let mut command = launcher.command(self.path("start_program"));
        command.arg(form).arg(self.0.path()).arg(name);
        command.env("PATH", format!("/absent:{}", self.0.path().display()));
        command
    }

    /// `name` gets `expected` as its `LD_PRELOAD` from `rsocket run` and from a preloaded shell.
    #[track_caller]
    fn assert_gets(&self, name: &str, expected: Option<&str>) {
        assert_preload(&mut RsocketRun.command(self.path(name)), expected);
        let mut shell = LdPreload.command("sh");
        assert_preload(
            shell.args(["-c", r#""$0"; exit"#]).arg(self.path(name)),
            expected,
        );
    }
}

fn ours() -> String {
    library().display().to_string()
}

#[track_caller]
fn assert_preload(command: &mut Command, expected: Option<&str>) -> Finished {
    let ended = Job::run(command.env("BEFORE", "1").env("LD_PRELOADED", "2"));
    let value = |name| {
        ended
            .stdout
            .lines()
            .find_map(|line| line.strip_prefix(name))
    };
    assert_eq!(
        (
            ended.status.code(),
            &*ended.stderr,
            ["LD_PRELOAD=", "BEFORE=", "LD_PRELOADED="].map(value)
        ),
        (Some(7), "", [expected, Some("1"), Some("2")]),
        "{command:?}"
    );
    ended
}

/// Writes past the test runner's capture.
fn warn_untested(what: &str) {
    let _ = writeln!(std::io::stderr(), "WARNING: not tested: {what}");
}

#[test]
fn every_form_drops_the_library_for_musl_and_keeps_it_for_glibc() {
    let programs = Programs::build("musl musl; glibc glibc");
    let version = Job::run(&mut KernelTcp.command_line("getconf GNU_LIBC_VERSION")).output();
    let mut forms: Vec<_> = FORMS.split(' ').collect();
    match version.as_str() >= "glibc 2.39" {
        true => forms.extend(["pidfd_spawn", "pidfd_spawnp"]),
        false => warn_untested("pidfd_spawn, which needs glibc 2.39"),
    }
    for (name, expected) in [("musl", None), ("glibc", Some(&*ours()))] {
        programs.assert_gets(name, expected);
        for form in &forms {
            assert_preload(&mut programs.start(LdPreload, form, name), expected);
        }
    }
}

#[test]
fn it_is_dropped_while_it_is_off_or_the_parent_is_left_out() {
    let programs = Programs::build("musl musl");
    for (name, value) in [("RSOCKET_MODE", "off"), ("RSOCKET_PROGRAMS", "another")] {
        assert_preload(
            RsocketRun.command(programs.path("musl")).env(name, value),
            None,
        );
        for form in FORMS.split(' ') {
            assert_preload(
                programs.start(LdPreload, form, "musl").env(name, value),
                None,
            );
        }
    }
}

#[test]
fn a_32_bit_program_starts_without_it() {
    if !cfg!(target_arch = "x86_64") {
        return warn_untested("32-bit programs, which are built only on x86-64");
    }
    let programs = Programs::build(
        "bare -m32 -pie -Wl,--dynamic-linker=/lib/ld-linux.so.2 -o i386; bare -m32 -static -o static",
    );
    let plain = Job::run(&mut programs.start(KernelTcp, "execve", "i386"));
    if plain.status.code() == Some(100 + libc::ENOEXEC) {
        return warn_untested("32-bit programs, which this kernel cannot run");
    }
    programs.assert_gets("i386", None);
    assert_preload(&mut programs.start(LdPreload, "posix_spawnp", "i386"), None);
    assert_preload(
        &mut programs.start(LdPreload, "execve", "static"),
        Some(&ours()),
    );
}

#[test]
fn another_glibc_is_judged_by_its_versions() {
    let programs = Programs::build(
        r#"for_glibc 2.33 old; for_glibc 2.9 older; for_glibc 2.100 new
        mkdir beside; for_glibc 2.33 beside/new; versioned 2.100 beside/libc.so.6
        glibc own; mkdir copy; cp "$(loader_of own)" copy/ld-musl.so; cp "$(cc -print-file-name=libc.so.6)" copy
        glibc copy/own -Wl,--dynamic-linker="$PWD/copy/ld-musl.so""#,
    );
    for name in ["old", "older", "old.so"] {
        programs.assert_gets(name, None);
    }
    for name in ["new", "new.so", "beside/new", "copy/own"] {
        programs.assert_gets(name, Some(&ours()));
    }
}

#[test]
fn scripts_are_judged_by_their_last_interpreter() {
    let programs = Programs::build(
        r#"musl musl; glibc glibc; script for_glibc "$PWD/glibc"; script 1 " \t$PWD/musl\t-x"
        for depth in 1 2 3 4; do script $((depth + 1)) "$PWD/$depth"; done; script relative musl"#,
    );
    programs.assert_gets("1", None);
    programs.assert_gets("5", None);
    programs.assert_gets("for_glibc", Some(&ours()));
    assert_preload(
        &mut programs.start(LdPreload, "spawn_chdir", "relative"),
        None,
    );
}

#[test]
fn a_loader_run_as_a_command_is_told_from_a_static_program() {
    let programs = Programs::build(
        r#"musl musl; glibc glibc; glibc static -static; glibc static-pie -static-pie
        for libc in musl glibc; do script by_$libc "$(loader_of $libc) $PWD/$libc"; done"#,
    );
    programs.assert_gets("by_musl", None);
    programs.assert_gets("by_glibc", Some(&ours()));
    for name in ["static", "static-pie"] {
        assert_preload(
            &mut programs.start(LdPreload, "execve", name),
            Some(&ours()),
        );
    }
}

#[test]
fn a_search_passes_over_what_exec_passes_over() {
    let programs = Programs::build(
        "mkdir -p denied orphan loaderless directory/it fifo glibc; musl it; glibc glibc/it
        glibc denied/it; chmod -x denied/it; script orphan/it /absent; mkfifo -m 755 fifo/it
        glibc loaderless/it -Wl,--dynamic-linker=/absent",
    );
    let misses = "denied:orphan:loaderless:directory:fifo:it";
    let long = format!(":{}glibc:", "./".repeat(500));
    for (rest, expected) in [("::glibc", None), (&long, Some(&*ours()))] {
        let starts = ["execvp", "posix_spawnp"].map(|form| programs.start(LdPreload, form, "it"));
        for mut command in starts.into_iter().chain([RsocketRun.command("it")]) {
            command.env("PATH", format!("{misses}{rest}"));
            assert_preload(command.current_dir(programs.path("")), expected);
        }
        let mut elsewhere = programs.start(LdPreload, "spawnp_chdir", "it");
        assert_preload(elsewhere.env("PATH", format!("{misses}{rest}")), expected);
    }
}

#[test]
fn only_our_entry_goes_however_it_is_written() {
    let programs = Programs::build(&format!(
        "musl musl; cc -shared -nostdlib -x c /dev/null -o a.so; cp a.so b.so
        mkdir lib; ln -s '{}' lib/renamed.so",
        ours()
    ));
    for entry in [
        &ours(),
        "lib/renamed.so",
        "renamed.so",
        "$ORIGIN/lib/renamed.so",
    ] {
        let mut command = programs.start(KernelTcp, "posix_spawn", "musl");
        command
            .env("LD_LIBRARY_PATH", "lib")
            .current_dir(programs.path(""));
        command.env("LD_PRELOAD", format!("./a.so {entry}:./b.so"));
        assert_preload(&mut command, Some("./a.so:./b.so"));
    }
    let mut command = RsocketRun.command("./musl");
    command.env("LD_PRELOAD", "./a.so");
    assert_preload(command.current_dir(programs.path("")), Some("./a.so"));
}

#[test]
fn a_large_environment_arrives_whole_and_leaves_nothing_in_a_vfork_parent() {
    let programs = Programs::build("musl musl");
    for count in [300, 5000] {
        for form in ["vfork", "posix_spawn"] {
            let mut command = programs.start(LdPreload, form, "musl");
            command.envs((0..count).map(|index| (format!("FILLER{index}"), "")));
            let ended = assert_preload(&mut command, None);
            assert_eq!(ended.stdout.matches("FILLER").count(), count);
        }
    }
}

#[test]
fn a_record_lock_on_the_program_is_kept() {
    let programs = Programs::build("musl musl");
    assert_preload(&mut programs.start(LdPreload, "locked", "musl"), None);
}

#[test]
fn a_start_that_fails_gives_the_kernels_error() {
    let programs = Programs::build(
        r#"musl musl; head -c 100 musl >cut; : >empty; chmod +x cut empty; mkfifo -m 755 fifo
        script loop "$PWD/loop"; script blank ''; script for_fifo "$PWD/fifo"
        musl busy; glibc fifo_loader -Wl,--dynamic-linker="$PWD/fifo""#,
    );
    let _writer = std::fs::File::options()
        .write(true)
        .open(programs.path("busy"))
        .unwrap();
    for name in "absent cut empty fifo loop blank for_fifo fifo_loader busy .".split(' ') {
        for form in ["execve", "posix_spawn"] {
            let status = |launcher| Job::run(&mut programs.start(launcher, form, name)).status;
            assert_eq!(status(LdPreload), status(KernelTcp), "{form} of {name}");
        }
    }
}

#[test]
fn the_log_and_the_summary_say_why() {
    let programs = Programs::build("musl musl");
    let mut commands = [
        programs.start(LdPreload, "execve", "musl"),
        RsocketRun.command(programs.path("musl")),
        KernelTcp.command(rsocket_tests::harness::rsocket_command()),
    ];
    commands[0].env("RSOCKET_LOG", "info");
    commands[1].env("RSOCKET_LOG", "info");
    commands[2]
        .args(["run", "--summary"])
        .arg(programs.path("musl"));
    for mut command in commands {
        let ended = Job::run(&mut command);
        let why = "starts without the library, because it uses another C library than glibc";
        assert_eq!(ended.stderr.matches(why).count(), 1, "{}", ended.stderr);
        assert_eq!(ended.status.code(), Some(7));
    }
}
