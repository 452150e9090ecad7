//! Devices, connections and child processes for the tests.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rsocket_providers::{Any, ProviderKind, Selection};
use rsocket_verbs::{Access, CompletionKind, Device, Operation, Sharing};

use crate::conformance::fixture::{Side, join};

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Held by each test that forks, or that counts or closes descriptors, so that one runs at a time.
pub fn serialize() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set"))
}

pub fn guid() -> u64 {
    let path = format!("/sys/class/infiniband/{}/node_guid", setting("TEST_DEVICE"));
    u64::from_str_radix(
        &fs::read_to_string(path).unwrap().trim().replace(':', ""),
        16,
    )
    .unwrap()
}

pub fn shared_device(kind: ProviderKind) -> Device<Any> {
    Selection::named([kind]).device(guid()).unwrap()
}

pub fn connect(near: &Device<Any>, far: &Device<Any>) -> (Side<Any>, Side<Any>) {
    let [mut a, mut b] = [near, far].map(|device| Side::new(device, Sharing::Shared));
    join(&mut a.pair, &mut b.pair, Access::all());
    (a, b)
}

/// Writes `bytes` to the start of the other side's region, and checks both ends.
#[track_caller]
pub fn transfer(from: &mut Side<Any>, into: &mut Side<Any>, bytes: &[u8]) {
    let (to, len) = (into.region.remote_address(), bytes.len() as u32);
    into.pair.post_empty_receives(1).unwrap();
    from.fill(0, bytes);
    let immediate = 0x0102_0304;
    from.post(
        1,
        Operation::Write {
            to,
            immediate: Some(immediate),
        },
        0,
        len,
    );
    assert_eq!(from.completion().outcome, Ok(CompletionKind::Written));
    assert_eq!(
        into.completion().outcome,
        Ok(CompletionKind::WriteArrived {
            bytes: len,
            immediate
        })
    );
    assert_eq!(into.bytes(0, bytes.len()), bytes);
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "{what} never came");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The open descriptors that belong to RDMA devices.
pub fn descriptors() -> Vec<i32> {
    let entries = fs::read_dir("/proc/self/fd").unwrap().map(Result::unwrap);
    entries
        .filter(|entry| {
            let target = fs::read_link(entry.path()).unwrap_or_default();
            target.to_string_lossy().contains("infiniband")
        })
        .map(|entry| entry.file_name().to_str().unwrap().parse().unwrap())
        .collect()
}

pub fn has_loaded_libibverbs() -> bool {
    fs::read_to_string("/proc/self/maps")
        .unwrap()
        .contains("libibverbs")
}

/// Runs `work` in a forked child, which must succeed in time.
#[track_caller]
pub fn in_child(work: impl FnOnce()) {
    // SAFETY: glibc's allocator survives a fork, and the child leaves without running the parent's
    // exit handlers.
    let status = unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(TIMEOUT.as_secs() as u32);
            // The harness would capture the message, in memory that the parent never sees.
            std::panic::set_hook(Box::new(|panic| {
                let _ = rustix::io::write(std::io::stderr(), format!("child {panic}\n").as_bytes());
            }));
            libc::_exit(if catch_unwind(AssertUnwindSafe(work)).is_ok() {
                SUCCESS
            } else {
                1
            });
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    };
    assert_eq!(status, SUCCESS << 8, "the child failed");
}

/// Not zero, which a child whose only thread was cancelled would give too.
const SUCCESS: i32 = 42;

/// Runs the calling test, which has this name, again with more in its environment.
pub fn in_new_process(test: &str, settings: &[(&str, &OsStr)], work: impl FnOnce()) {
    if env::var_os("TEST_IS_RESTARTED").is_some() {
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(TIMEOUT.as_secs() as u32) };
        return work();
    }
    let _serial = serialize();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--include-ignored", "--exact", test])
        .env("TEST_IS_RESTARTED", "1")
        .envs(settings.iter().copied())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(
        printed.contains("ok. 1 passed"),
        "{}: {printed}",
        output.status
    );
}

/// Asks that this thread be cancelled at its next cancellation point.
pub fn cancel_this_thread() {
    // SAFETY: the request is only noted, and the caller reaches no such point if all is well.
    assert_eq!(unsafe { libc::pthread_cancel(libc::pthread_self()) }, 0);
}
