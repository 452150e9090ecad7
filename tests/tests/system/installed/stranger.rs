//! A user who is not root, on a host that has its own network and no checkout.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rsocket_tests::harness::{Finished, Job, Launcher, Scratch, Turn, library};

const USER: u32 = 40_021;

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .unwrap()
        .to_owned()
}

/// A new user, whose folder is `$HOME` to the scripts.
pub struct Stranger(pub Scratch);

impl Stranger {
    pub fn new() -> Self {
        let home = Scratch::create();
        fs::set_permissions(home.path(), PermissionsExt::from_mode(0o755)).unwrap();
        chown(home.path(), Some(USER), Some(USER)).unwrap();
        Self(home)
    }

    /// Runs `as_root` and then the user's `script`. What the first writes under `/usr`, `/etc` and
    /// `/var` goes when they end, and so does every process.
    pub fn run(&self, as_root: &str, script: &str) -> Finished {
        let host = format!(
            r#"ip link set lo up
            mount -t tmpfs none "$LAYERS"
            for top in usr etc var; do
                mkdir "$LAYERS/$top" "$LAYERS/$top.work"
                mount -t overlay none -o "lowerdir=/$top,upperdir=$LAYERS/$top,workdir=$LAYERS/$top.work" /$top
            done
            mount -t tmpfs none "$BUILT"
            mount -t tmpfs none "$CHECKOUT"
            {as_root}
            PATH=$HOME/.cargo/bin:/usr/local/bin:/usr/bin:/bin
            setpriv --reuid {USER} --regid {USER} --clear-groups bash -euo pipefail -c "$0""#
        );
        let (layers, _turn) = (Scratch::create(), Turn::shared());
        let mut command = Launcher::KernelTcp
            .command_line("unshare --mount --net --pid --fork --mount-proc sh -ec");
        command
            .args([&host, script])
            .current_dir(self.0.path())
            .env_clear();
        command
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", self.0.path());
        command
            .env("LAYERS", layers.path())
            .env("CHECKOUT", checkout());
        Job::run(command.env("BUILT", library().parent().unwrap()))
    }

    /// By the kernel's count of what the loopback device has carried.
    #[track_caller]
    pub fn assert_takes_redis_off_tcp(&self, as_root: &str) {
        const VALUE_BYTES: u64 = 20_000 * 1000;
        let script = "rsocket run -- redis-server --save '' >/dev/null &
            until redis-cli ping &>/dev/null; do sleep 0.05; done
            rsocket run -- redis-benchmark -t set -n 20000 -d 1000 -c 4 >/dev/null
            redis-cli info commandstats | grep -q cmdstat_set:calls=20000
            awk '/lo:/ { print $2 }' /proc/net/dev";
        let on_tcp: u64 = self.run(as_root, script).output().trim().parse().unwrap();
        assert!(on_tcp < VALUE_BYTES / 10, "{on_tcp} bytes crossed TCP");
    }
}
