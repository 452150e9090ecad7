//! Fault injection. A build made with `--cfg fault_points` can be killed or stopped at a named
//! step, or claim another protocol version. In any other build both macros leave no trace.

/// Names a step at which a test may kill or stop the process. Tests find the names in the source.
#[macro_export]
macro_rules! fault_point {
    ($name:literal) => {
        #[cfg(fault_points)]
        $crate::fault::reach($name)
    };
}

/// `$version`, or the next one if `FAULT_VERSION` is `$name`.
#[macro_export]
macro_rules! fault_version {
    ($name:literal, $version:expr) => {{
        let version = $version;
        #[cfg(fault_points)]
        let version = version + $crate::fault::version_step($name, version);
        version
    }};
}

#[cfg(fault_points)]
pub use armed::{reach, version_step};

#[cfg(fault_points)]
mod armed {
    use std::ffi::CStr;
    use std::sync::LazyLock;

    use rustix::fs::{self, Mode, OFlags};
    use rustix::process::{Signal, getpid, kill_process};

    use crate::descriptor::Descriptor;

    /// A copy of `FAULT_POINT`, which is `NAME:kill:NTH:FILE` or the same with `stop`. It is kept
    /// off the heap, which the preload's relay process discards. The first point, which fills it,
    /// comes before any fork that reaches another.
    static PLAN: LazyLock<[u8; 512]> = LazyLock::new(|| {
        let (mut plan, text) = ([0; 512], std::env::var("FAULT_POINT").unwrap_or_default());
        plan[..511][..text.len()].copy_from_slice(text.as_bytes());
        plan
    });

    /// Sends the planned signal at the NTH hit of `point`. Hits count only once FILE exists. Each
    /// appends its process id, so forked processes share one count, and the test learns which of
    /// them was signalled.
    pub fn reach(point: &str) {
        let plan = CStr::from_bytes_until_nul(&*PLAN).map(CStr::to_str);
        let Ok(Ok(plan)) = plan else { return };
        let mut fields = plan.splitn(4, ':');
        if fields.next() != Some(point) {
            return;
        }
        let [action, nth, path] = [(); 3].map(|()| fields.next().expect("FAULT_POINT is short"));
        let signal = match action {
            "kill" => Signal::KILL,
            "stop" => Signal::STOP,
            _ => panic!("FAULT_POINT has no action {action}"),
        };
        let nth: u64 = nth.parse().expect("FAULT_POINT has no count");
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC;
        let Ok(hits) = fs::open(path, flags, Mode::empty()).map(Descriptor::transient) else {
            return;
        };
        let process = getpid().as_raw_pid().to_ne_bytes();
        rustix::io::write(&hits, &process).expect("the file of hits");
        let is_due = fs::tell(&hits) == Ok(nth * process.len() as u64);
        drop(hits);
        if is_due {
            kill_process(getpid(), signal).expect("a signal to oneself");
        }
    }

    /// One or zero, in the type of `_version`.
    pub fn version_step<T: From<bool>>(name: &str, _version: T) -> T {
        (std::env::var_os("FAULT_VERSION").is_some_and(|chosen| chosen == name)).into()
    }
}
