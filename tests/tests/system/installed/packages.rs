//! The `.deb` and the tarball that `packaging/build` makes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use rsocket_tests::harness::{Job, Launcher, library};
use rsocket_tests::sys::family::has_root_for;

use crate::installed::stranger::{Stranger, checkout};

const CONTENTS: &str = "bin/rsocket lib/librsocket_preload.so lib/librsocket.so lib/librsocket.so.1 \
    include/rsocket.h lib/pkgconfig/rsocket.pc share/man/man1/rsocket.1.gz share/man/man1/rsocket-ss.1.gz \
    share/bash-completion/completions/rsocket share/fish/vendor_completions.d/rsocket.fish share/zsh/*/_rsocket \
    share/rsocket/systemd/redis-server.conf share/rsocket/systemd/memcached.conf share/doc/rsocket/LICENSE-MIT";

#[test]
fn each_holds_everything_and_takes_redis_off_tcp_with_no_checkout() {
    if !has_root_for("installing a package") {
        return;
    }
    let stranger = Stranger::new();
    let mut build = Launcher::KernelTcp.command(checkout().join("packaging/build"));
    build
        .arg("--from")
        .arg(library().parent().unwrap())
        .arg(stranger.0.path());
    Job::run(&mut build).assert_success();
    fs::copy(
        checkout().join("capi/examples/echo.c"),
        stranger.0.path().join("echo.c"),
    )
    .unwrap();

    for (prefix, install) in [
        ("/usr", "dpkg --no-triggers -i rsocket_*.deb >&2"),
        (
            "/usr/local",
            "tar -xf rsocket-*.tar.gz -C /usr/local --strip-components 1 --no-overwrite-dir",
        ),
    ] {
        stranger.assert_takes_redis_off_tcp(install);
        let script = format!(
            "cc echo.c -o echo $(pkg-config --cflags --libs rsocket) && cd {prefix} && ls {CONTENTS} >&2
            zcat share/man/man1/rsocket.1.gz | grep RSOCKET_MAX_MEMORY >&2
            source share/bash-completion/completions/rsocket && complete -p rsocket >&2
            grep -qx \"Environment=LD_PRELOAD=$(rsocket library)\" share/rsocket/systemd/redis-server.conf
            rsocket library"
        );
        assert_eq!(
            stranger.run(install, &script).output(),
            format!("{prefix}/lib/librsocket_preload.so\n")
        );
    }
}

fn exports(library: &Path) -> BTreeSet<String> {
    let mut nm =
        Launcher::KernelTcp.command_line("nm -D -j --defined-only --without-symbol-versions");
    Job::run(nm.arg(library))
        .output()
        .lines()
        .map(Into::into)
        .collect()
}

#[test]
fn the_preloaded_library_exports_nothing() {
    let libc =
        Job::run(&mut Launcher::KernelTcp.command_line("cc -print-file-name=libc.so.6")).output();
    assert!(exports(libc.trim().as_ref()).contains("epoll_wait"));
    assert_eq!(exports(&library()), BTreeSet::new());
}
