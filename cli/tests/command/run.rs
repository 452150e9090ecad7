//! The program that `rsocket run` starts cannot tell that it was not started directly.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;

use crate::install::{Install, compile_library, finish, wait};

#[test]
fn the_pid_and_exit_status_are_the_programs() {
    let install = Install::new();
    let mut command = install.rsocket(&["run", "--", "sh", "-c", "echo $$; exit 42"]);
    let child = command.spawn().unwrap();
    let pid = child.id();
    let ended = wait(child);
    assert_eq!(ended.status.code(), Some(42));
    assert_eq!(ended.stdout, format!("{pid}\n"));
    assert_eq!(ended.stderr, "");
}

#[test]
fn death_by_signal_is_seen_by_the_caller() {
    let install = Install::new();
    let ended = finish(&mut install.rsocket(&["run", "sh", "-c", "kill -TERM $$"]));
    assert_eq!(ended.status.signal(), Some(libc::SIGTERM));
}

#[test]
fn ignored_and_blocked_signals_are_inherited_exactly() {
    let install = Install::new();
    let probe = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"];
    let states = [
        ["--default-signal=PIPE", "--default-signal=HUP"],
        ["--ignore-signal=PIPE,HUP", "--block-signal=USR1"],
    ]
    .map(|signals| {
        let direct = finish(install.command("env").args(signals).args(probe));
        let mut wrapped = install.command("env");
        wrapped.args(signals).arg(&install.program).arg("run");
        assert_eq!(finish(wrapped.args(probe)).output(), direct.output());
        direct.stdout
    });
    assert_ne!(states[0], states[1]);
}

#[test]
fn a_closed_standard_descriptor_stays_closed() {
    let install = Install::new();
    let script = r#"exec "$0" run sh -c 'test -e /proc/$$/fd/0 || echo closed' <&-"#;
    let mut shell = install.command("sh");
    shell.args(["-c", script]).arg(&install.program);
    assert_eq!(finish(&mut shell).output(), "closed\n");
}

#[test]
fn arguments_after_the_program_are_its_own() {
    let install = Install::new();
    let words = ["run", "printf", "[%s]", "--help", "--", "", "-V", "a b"];
    let ended = finish(&mut install.rsocket(&words));
    assert_eq!(ended.output(), "[--help][--][][-V][a b]");
    let ended = finish(&mut install.rsocket(&["run", "echo", "--", "-h"]));
    assert_eq!(ended.output(), "-- -h\n");
}

#[test]
fn arguments_need_not_be_utf8() {
    let install = Install::new();
    let mut command = install.rsocket(&["run", "sh", "-c", r#"printf %s "$0" | od -An -tx1"#]);
    command.arg(OsStr::from_bytes(b"\xff\xfe"));
    assert_eq!(finish(&mut command).output().trim(), "ff fe");
}

#[test]
fn an_existing_preload_stays_first_and_ours_is_added_once() {
    let install = Install::new();
    let other = install.path("other.so");
    compile_library(&other, "");
    let mut nested = install.rsocket(&["run"]);
    nested.arg(&install.program).env("LD_PRELOAD", &other);
    let ended = finish(nested.args(["run", "printenv", "LD_PRELOAD"]));
    let expected = format!("{}:{}\n", other.display(), install.library.display());
    assert_eq!(ended.output(), expected);
}

#[test]
fn a_program_that_cannot_start_gives_the_shells_status() {
    let install = Install::new();
    let run = |program: &OsStr| finish(install.rsocket(&["run"]).arg(program));
    run("no-such-program".as_ref()).assert_failed(127, "no-such-program: command not found");
    run("\x1b[2J".as_ref()).assert_failed(127, r"\u{1b}[2J: command not found");
    let orphan = install.script("orphan", "#!/no/such/interpreter\n");
    run(orphan.as_ref()).assert_failed(127, "its interpreter was not found");
    let text = install.path("text");
    std::fs::write(&text, "words").unwrap();
    run(text.as_ref()).assert_failed(126, "text: Permission denied");
}

#[test]
fn bad_usage_is_explained() {
    let install = Install::new();
    finish(&mut install.rsocket(&[])).assert_failed(2, "Usage");
    finish(&mut install.rsocket(&["run"])).assert_failed(2, "<COMMAND>");
    finish(&mut install.rsocket(&["run", "--fast", "true"])).assert_failed(2, "--fast");
}

#[test]
fn each_bad_setting_is_reported_once_and_turns_the_library_off() {
    let install = Install::new();
    let mut command = install.rsocket(&["run", "sh", "-c", "env | grep ^RSOCKET_ | sort"]);
    command
        .env("RSOCKET_UPGRADE", "soon")
        .env("RSOCKET_PROVIDERS", "pigeon")
        .env("RSOCKET_LOG", "warn");
    let ended = finish(&mut command);
    assert_eq!(ended.output(), "RSOCKET_LOG=warn\nRSOCKET_MODE=off\n");
    let lines: Vec<_> = ended.stderr.lines().collect();
    assert_eq!(lines.len(), 2, "{lines:?}");
    for name in ["rsocket: RSOCKET_UPGRADE", "rsocket: RSOCKET_PROVIDERS"] {
        let reports = |line: &&str| line.starts_with(name) && line.ends_with("; running on TCP");
        assert!(lines.iter().any(reports), "{lines:?}");
    }
}

#[test]
fn a_bad_key_file_is_reported_and_still_demanded() {
    let (install, folder) = (Install::new(), env!("CARGO_MANIFEST_DIR"));
    let mut command = install.rsocket(&["run", "sh", "-c", "env | grep ^RSOCKET_"]);
    let ended = finish(
        command
            .env("RSOCKET_KEY_FILE", "absent")
            .current_dir(folder),
    );
    assert_eq!(
        ended.output(),
        format!("RSOCKET_KEY_FILE={folder}/absent\n")
    );
    assert!(ended.stderr.contains("cannot be read"), "{}", ended.stderr);
}

#[test]
fn good_settings_are_passed_on_in_silence() {
    let install = Install::new();
    let mut command = install.rsocket(&["run", "sh", "-c", "env | grep ^RSOCKET_"]);
    let ended = finish(command.env("RSOCKET_UPGRADE", "eager"));
    assert_eq!(ended.output(), "RSOCKET_UPGRADE=eager\n");
    assert_eq!(ended.stderr, "");
}

#[test]
fn each_setting_has_a_flag_that_wins_over_its_variable() {
    let install = Install::new();
    for variable in rsocket_core::config::settings::VARIABLES
        .iter()
        .filter(|each| !each.default.is_empty())
    {
        let flag = format!("--{}", variable.flag);
        let mut command =
            install.rsocket(&["run", &flag, variable.default, "printenv", variable.name]);
        let ended = finish(command.env(variable.name, "-"));
        assert_eq!(
            (ended.output().trim(), &*ended.stderr),
            (variable.default, "")
        );
    }
    let ended =
        finish(&mut install.rsocket(&["run", "--ports", "-22", "printenv", "RSOCKET_PORTS"]));
    assert_eq!(ended.output(), "-22\n");
    finish(&mut install.rsocket(&["run", "--mode", "fast", "true"]))
        .assert_failed(2, "auto, native, off");
}

#[test]
fn a_misspelt_name_is_reported_once_and_left_in_place() {
    let install = Install::new();
    let mut nested = install.rsocket(&["run"]);
    nested
        .arg(&install.program)
        .args(["run", "printenv", "RSOCKET_PORT"]);
    let ended = finish(nested.env("RSOCKET_PORT", "7000"));
    assert_eq!(ended.output(), "7000\n");
    assert!(
        ended
            .stderr
            .starts_with("rsocket: RSOCKET_PORT is not a setting"),
        "{}",
        ended.stderr
    );
    assert_eq!(ended.stderr.lines().count(), 1);
}

#[test]
fn a_log_file_stays_where_it_was_named() {
    let install = Install::new();
    let folder = install.library.parent().unwrap();
    let mut command = install.rsocket(&["run", "--log", "info:log", "printenv", "RSOCKET_LOG"]);
    assert_eq!(
        finish(command.current_dir(folder)).output(),
        format!("Info:{}/log\n", folder.display())
    );
}

#[test]
fn a_program_that_cannot_be_preloaded_runs_with_a_warning() {
    let install = Install::new();
    let build = r#"echo 'int main(void) { return 0; }' >empty.c
        cc empty.c -o plain && cc empty.c -static -o static && cc empty.c -static-pie -o static-pie
        cp "$(go env GOROOT)/bin/gofmt" go
        printf '#! %s/static -x\n' "$PWD" >script && chmod +x script
        if [ "$(id -u)" = 0 ]; then install -o 1 -m 4755 plain set-user; install -g 1 -m 2755 plain set-group; fi"#;
    finish(
        install
            .command("sh")
            .args(["-ec", build])
            .current_dir(install.path("")),
    )
    .output();
    let mut cases = vec![
        ("plain", ""),
        ("static", "is statically linked"),
        ("static-pie", "is statically linked"),
        ("go", "is a Go program"),
        ("script", "/static, which is statically linked"),
    ];
    if rsocket_tests::sys::family::has_root_for("a set-user-ID program") {
        cases.extend([
            ("set-user", "is set-user-ID"),
            ("set-group", "is set-group-ID"),
        ]);
    }
    for (name, words) in cases {
        let ended = finish(
            install
                .rsocket(&["run", name])
                .env("PATH", install.path("")),
        );
        ended.output();
        assert_eq!(
            ended.stderr.starts_with("rsocket: warning: "),
            !words.is_empty(),
            "{name}"
        );
        assert!(ended.stderr.contains(words), "{}", ended.stderr);
    }
}

#[test]
fn a_library_that_another_user_put_beside_the_command_is_refused() {
    if rsocket_tests::sys::family::has_root_for("giving a file away") {
        let install = Install::new();
        std::os::unix::fs::chown(&install.library, Some(1), None).unwrap();
        finish(&mut install.rsocket(&["run", "true"]))
            .assert_failed(125, "belongs neither to root");
    }
}
