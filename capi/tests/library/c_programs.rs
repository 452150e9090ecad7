//! Compiles the programs in `tests/c`, and the example, and runs them.

use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rsocket_tests::harness::{Finished, Job, Launcher, compare_transcripts};
use rsocket_tests::{TIMEOUT, wait_until};

use crate::support::{Installed, command, library, variable};

/// A provider, and the address that it carries.
struct Site(&'static str, String);

fn port_of(server: &Job) -> String {
    wait_until("it listens", || {
        server.stdout().ends_with('\n') || !server.is_running()
    });
    let said = server.stdout();
    let port = said.trim().strip_prefix("listening on port ");
    port.unwrap_or_else(|| panic!("{}", server.describe()))
        .into()
}

impl Site {
    fn shm() -> Self {
        Self("shm", "127.0.0.1".into())
    }

    fn card(provider: &'static str) -> Self {
        Self(provider, variable("TEST_ADDRESS"))
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = command(program);
        if self.0 != "shm" {
            command.env("RSOCKET_PROVIDERS", self.0);
            command.env("CASE_ADDRESS", &self.1);
        }
        command
    }

    /// Unless it is asked to log, the library says nothing.
    fn transcript(&self, program: &Path) -> String {
        let run = Job::start(&mut self.command(program)).finish_within(Duration::from_secs(240));
        run.assert_success();
        assert_eq!(run.stderr, "");
        run.stdout
    }

    fn compare_with_tcp(&self, name: &str) {
        let (installed, file) = (Installed::new(), format!("tests/c/{name}.c"));
        let oracle = self.transcript(&installed.compile("cc -DON_KERNEL_TCP", &file, "tcp"));
        assert!(oracle.lines().count() > 50, "{oracle}");
        let ours = self.transcript(&installed.compile("cc", &file, "ours"));
        compare_transcripts(&oracle, &ours);
    }

    /// The program makes its own checks.
    fn check(&self, name: &str) {
        let (installed, file) = (Installed::new(), format!("tests/c/{name}.c"));
        self.transcript(&installed.compile("cc", &file, name));
    }

    /// Each end is `tests/c/remap.c`, however it was linked.
    fn remap(&self, server: &Path, client: &Path) {
        let server = Job::start(&mut self.command(server));
        Job::run(self.command(client).arg(port_of(&server))).assert_success();
        server.finish().assert_success();
    }

    fn remap_with_librdmacm(&self) {
        let (installed, file) = (Installed::new(), "tests/c/remap.c");
        let ours = installed.compile("cc", file, "ours");
        let theirs = installed.compile(
            "cc -Wl,--no-as-needed -lrdmacm -Wl,--as-needed",
            file,
            "theirs",
        );
        let needed = Job::run(command("readelf").arg("-d").arg(&theirs)).output();
        assert!(!needed.contains("librsocket"), "{needed}");
        self.remap(&ours, &theirs);
        self.remap(&theirs, &ours);
    }

    fn exchange_regions_with_rust(&self) {
        let bytes: Vec<_> = (0..700_001).map(|at| (at % 251 + 1) as u8).collect();
        let builder = rsocket::Builder::new().providers(self.0);
        let listener = builder.bind((self.1.as_str(), 0)).unwrap();
        let installed = Installed::new();
        let mut mirror = self.command(&installed.compile("cc", "tests/c/mirror.c", "mirror"));
        let port = listener.local_addr().unwrap().port();
        let mirror = Job::start(mirror.args([port.to_string(), bytes.len().to_string()]));

        listener.set_nonblocking(true).unwrap();
        let mut caller = None;
        wait_until("the C program calls", || {
            caller = listener.accept().ok();
            caller.is_some()
        });
        let (mut stream, _) = caller.unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TIMEOUT)).unwrap();
        assert_eq!(stream.provider(), self.0);
        let region = stream.map(2000, bytes.len()).unwrap();
        stream.write_all(b"m").unwrap();
        stream.read_exact(&mut [0]).unwrap();
        assert_eq!(stream.write_mapped(1000, &bytes).unwrap(), bytes.len());
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        let mut mirrored = vec![0; bytes.len()];
        region.view().read_at(0, &mut mirrored);
        assert!(mirrored == bytes);
        mirror.finish().assert_success();
    }
}

#[test]
fn data_calls_behave_as_on_tcp() {
    Site::shm().compare_with_tcp("data");
}

#[test]
fn connecting_names_and_options_behave_as_on_tcp() {
    Site::shm().compare_with_tcp("setup");
}

#[test]
fn waits_behave_as_on_tcp() {
    Site::shm().compare_with_tcp("waiting");
}

#[test]
fn full_buffers_backlogs_ports_and_deaths_behave_as_on_tcp() {
    Site::shm().compare_with_tcp("limits");
}

/// The C library and native mode share one socket, so they must give the same answers.
#[test]
fn full_buffers_backlogs_ports_and_deaths_behave_as_on_tcp_in_native_mode() {
    let installed = Installed::new();
    let program = installed.compile("cc -DON_KERNEL_TCP", "tests/c/limits.c", "tcp");
    let mut native = Launcher::LdPreload.command(&program);
    let run = Job::run(native.envs([("RSOCKET_MODE", "native"), ("RSOCKET_LOG", "info")]));
    assert!(run.stderr.contains("connected, on shm"), "{}", run.stderr);
    compare_transcripts(&Site::shm().transcript(&program), &run.output());
}

/// librdmacm's preload hooks libc calls that the library itself makes.
#[test]
fn it_works_under_librspreload() {
    let installed = Installed::new();
    let program = installed.compile("cc -DON_KERNEL_TCP", "tests/c/data.c", "tcp");
    let theirs = format!(
        "/usr/lib/{}-linux-gnu/rsocket/librspreload.so",
        std::env::consts::ARCH
    );
    let mut layered = command(&program);
    layered.env("LD_PRELOAD", format!("{theirs}:{}", library().display()));
    let run = Job::run(layered.env("RSOCKET_LOG", "info"));
    run.assert_success();
    assert!(run.stderr.contains(" over shm: "), "{}", run.stderr);
    compare_transcripts(&Site::shm().transcript(&program), &run.stdout);
}

#[test]
fn what_tcp_does_not_have_behaves_as_the_manual_says() {
    Site::shm().check("own");
}

#[test]
fn mapped_memory_is_written() {
    Site::shm().check("mapping");
}

#[test]
fn two_processes_map_again_and_again() {
    let installed = Installed::new();
    let program = installed.compile("cc", "tests/c/remap.c", "remap");
    Site::shm().remap(&program, &program);
}

#[test]
fn c_and_rust_write_each_others_regions() {
    Site::shm().exchange_regions_with_rust();
}

#[test]
fn the_log_names_what_an_errno_cannot() {
    let installed = Installed::new();
    let program = installed.compile("cc", "tests/c/own.c", "own");
    let run = |log: &str| -> Finished {
        let cases = ["what_is_not_offered", "no_such_provider", "no_device"];
        let run = Job::run(command(&program).args(cases).env("RSOCKET_LOG", log));
        run.assert_success();
        assert_eq!(run.stdout.lines().count(), cases.len());
        run
    };
    let file = installed.path("log");
    assert_eq!(run(&format!("error:{}", file.display())).stderr, "");
    for log in [run("error").stderr, std::fs::read_to_string(file).unwrap()] {
        let causes = [
            "rsocket: only SOCK_STREAM is offered",
            "rsocket: RSOCKET_PROVIDERS=\"carrier-pigeon\" is not valid",
            "rconnect: no device reaches 127.0.0.1",
        ];
        assert!(causes.iter().all(|cause| log.contains(cause)), "{log}");
    }
    let complaint = run("loud").stderr;
    assert!(complaint.contains("RSOCKET_LOG=\"loud\" is not valid"));
    assert_eq!(complaint.lines().count(), 1);
}

#[test]
fn the_example_echoes() {
    let installed = Installed::new();
    let echo = installed.compile("cc", "examples/echo.c", "echo");
    for host in ["127.0.0.1", "::1"] {
        let server = Job::start(command(&echo).args(["serve", host, "0"]));
        let port = &port_of(&server);
        let call = || Job::run(command(&echo).args(["call", host, port, "hello"]));
        assert_eq!(call().output(), "hello\n");
        assert_eq!(call().output(), "hello\n");
        drop(server);
        assert!(call().stderr.contains("Connection refused"));
    }
}

macro_rules! on_cards {
    ($($module:ident: $provider:literal),*) => {$(
        mod $module {
            use super::*;

            #[test]
            #[ignore = "needs an RDMA device"]
            fn calls_behave_as_on_tcp() {
                for name in ["setup", "waiting", "data"] {
                    Site::card($provider).compare_with_tcp(name);
                }
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn what_tcp_does_not_have_behaves_as_the_manual_says() {
                Site::card($provider).check("own");
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn mapped_memory_is_written() {
                Site::card($provider).check("mapping");
                Site::card($provider).exchange_regions_with_rust();
            }

            #[test]
            #[ignore = "needs an RDMA device"]
            fn librdmacm_and_we_map_again_and_again() {
                Site::card($provider).remap_with_librdmacm();
            }
        }
    )*};
}

on_cards!(on_device_full_run: "ibverbs", rxe_on_device_full_run: "rxe");
