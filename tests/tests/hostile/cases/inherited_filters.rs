//! Programs that start under a seccomp filter, as in a container or a service.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::*;
use rsocket_tests::harness::{Finished, Job, Launcher, Scratch};
use rustix::process::{Resource, getrlimit, setrlimit};

const PROGRAM: &str = concat!(env!("C_PROGRAMS"), "/confined");
const WORKLOADS: [&str; 3] = ["serve", "supervise", "use_memory"];
const DEADLY: [u32; 3] = [
    SECCOMP_RET_KILL_PROCESS,
    SECCOMP_RET_KILL_THREAD,
    SECCOMP_RET_TRAP,
];
const ALLOW: u32 = SECCOMP_RET_ALLOW;
/// Beyond the number of every system call.
const CALL_NUMBERS: c_long = 480;
const NAMESPACES: c_int = CLONE_NEWCGROUP
    | CLONE_NEWIPC
    | CLONE_NEWNET
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWUSER
    | CLONE_NEWUTS;

fn error(errno: c_int) -> u32 {
    SECCOMP_RET_ERRNO | errno as u32
}

/// Rules, of which the first that matches decides.
#[derive(Clone, Default)]
struct Filter(Vec<sock_filter>);

impl Filter {
    fn step(mut self, code: u32, k: u32, jf: u8) -> Self {
        let code = code as u16;
        self.0.push(sock_filter { code, jt: 0, jf, k });
        self
    }

    fn load(self, offset: u32) -> Self {
        self.step(BPF_LD | BPF_W | BPF_ABS, offset, 0)
    }

    fn calls(self, numbers: impl IntoIterator<Item = c_long>, action: u32) -> Self {
        numbers.into_iter().fold(self.load(0), |filter, number| {
            filter
                .step(BPF_JMP | BPF_JEQ, number as u32, 1)
                .rest(action)
        })
    }

    /// `test` is `BPF_JEQ`, or `BPF_JSET` for any of the value's bits.
    fn argument(
        self,
        number: c_long,
        (index, test, value): (u32, u32, c_int),
        action: u32,
    ) -> Self {
        self.load(0)
            .step(BPF_JMP | BPF_JEQ, number as u32, 3)
            .load(16 + 8 * index)
            .step(BPF_JMP | test, value as u32, 1)
            .rest(action)
    }

    fn rest(self, action: u32) -> Self {
        self.step(BPF_RET, action, 0)
    }

    fn without_namespaces(self) -> Self {
        self.argument(SYS_clone, (0, BPF_JSET, NAMESPACES), error(EPERM))
            .calls([SYS_unshare, SYS_setns], error(EPERM))
            .calls([SYS_clone3], error(ENOSYS))
    }

    /// Core files are as large as they may be, and go to the working directory.
    fn run(mut self, workload: &str, folder: &Scratch) -> Finished {
        let mut command = Launcher::LdPreload.command(PROGRAM);
        command.arg(workload).current_dir(folder.path());
        // The harness makes this call after the filter is in place.
        let harness = Self::default().argument(SYS_prctl, (0, BPF_JEQ, PR_SET_PDEATHSIG), ALLOW);
        self.0.splice(..0, harness.0);
        let install = move || {
            let (len, filter) = (self.0.len() as u16, self.0.as_mut_ptr());
            let mut core = getrlimit(Resource::Core);
            core.current = core.maximum;
            setrlimit(Resource::Core, core)?;
            rustix::thread::set_no_new_privs(true)?;
            // SAFETY: the kernel copies the steps, which outlive the call.
            match unsafe {
                prctl(
                    PR_SET_SECCOMP,
                    SECCOMP_MODE_FILTER,
                    &sock_fprog { len, filter },
                )
            } {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            }
        };
        // SAFETY: it makes system calls, and nothing else.
        Job::run(unsafe { command.pre_exec(install) })
    }

    #[track_caller]
    fn assert_harmless(self, workload: &str) {
        let folder = Scratch::create();
        self.run(workload, &folder).assert_success();
        let cores = folder.path().read_dir().unwrap().count();
        assert_eq!(cores, 0, "core files");
    }
}

/// The calls that a workload makes without the library, and the one that starts the probe.
fn allowed_calls(workload: &str) -> BTreeSet<c_long> {
    let folder = Scratch::create();
    let mut command = Command::new("strace");
    command
        .args(["-f", "-n", "-o"])
        .arg(folder.path().join("trace"));
    Job::run(command.args([PROGRAM, workload])).assert_success();
    let number = |line: &str| line.split(['[', ']']).nth(1)?.trim().parse().ok();
    let trace = folder.read("trace");
    // A quick run may get no signal.
    let always = [SYS_clone, SYS_rt_sigreturn];
    trace.lines().filter_map(number).chain(always).collect()
}

#[test]
fn a_filter_that_kills_for_all_that_the_program_does_not_call_spares_it() {
    for workload in WORKLOADS {
        let allowed = Filter::default().calls(allowed_calls(workload), ALLOW);
        for action in DEADLY {
            allowed.clone().rest(action).assert_harmless(workload);
        }
    }
}

#[test]
#[ignore = "runs about 1,300 programs"]
fn no_single_call_that_the_program_does_not_make_can_kill_it() {
    for workload in WORKLOADS {
        let allowed = allowed_calls(workload);
        for call in (0..CALL_NUMBERS).filter(|call| !allowed.contains(call)) {
            println!("{workload}: killing for {call}");
            let filter = Filter::default().calls([call], DEADLY[call as usize % DEADLY.len()]);
            filter.rest(ALLOW).assert_harmless(workload);
        }
    }
}

/// The profile allows all but some 50 calls that need privilege, or are obsolete or risky.
#[test]
fn dockers_default_profile_accelerates() {
    let denied = numbers_of(
        "acct add_key bpf clock_adjtime clock_settime delete_module fanotify_init finit_module fsconfig fsmount fsopen \
         fspick get_mempolicy init_module io_uring_enter io_uring_register io_uring_setup ioperm iopl kcmp \
         kexec_file_load kexec_load keyctl lookup_dcookie mbind migrate_pages mount mount_setattr move_mount move_pages \
         open_by_handle_at open_tree perf_event_open personality pidfd_getfd pivot_root process_madvise \
         process_vm_readv process_vm_writev ptrace quotactl reboot request_key set_mempolicy setdomainname \
         sethostname settimeofday swapoff swapon sysfs syslog umount2 uselib userfaultfd ustat vhangup"
            .split_whitespace(),
    );
    let filter = Filter::default().without_namespaces();
    let filter = filter.calls(denied, error(EPERM)).rest(ALLOW);
    filter.assert_harmless("accelerate");
}

/// Leaves out the names that this architecture lacks.
fn numbers_of<'a>(names: impl Iterator<Item = &'a str>) -> BTreeSet<c_long> {
    let mut compiler = Command::new("cc");
    compiler.args(["-dM", "-E", "-include", "sys/syscall.h", "-xc", "/dev/null"]);
    let macros = Job::run(&mut compiler).output();
    let definitions: BTreeMap<_, _> = (macros.lines())
        .filter_map(|line| line.strip_prefix("#define ")?.split_once(' '))
        .collect();
    let number = |name| {
        let value = definitions.get(&*format!("__NR_{name}"))?;
        definitions.get(value).unwrap_or(value).parse().ok()
    };
    names.filter_map(number).collect()
}

fn systemd_set(name: &str) -> BTreeSet<c_long> {
    let listing = Job::run(Command::new("systemd-analyze").args(["syscall-filter", name])).output();
    let members = listing.lines().skip(1).map(str::trim);
    let (sets, calls): (Vec<_>, Vec<_>) = members.partition(|member| member.starts_with('@'));
    let inner = sets.into_iter().flat_map(systemd_set);
    inner.chain(numbers_of(calls.into_iter())).collect()
}

#[test]
fn systemds_usual_filters_accelerate() {
    if Command::new("systemd-analyze")
        .arg("--version")
        .output()
        .is_err()
    {
        return println!("warning: not run, because systemd-analyze is missing");
    }
    let families = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].into_iter();
    // RestrictAddressFamilies=, RestrictNamespaces= and MemoryDenyWriteExecute=.
    let restrictions = families
        .fold(Filter::default(), |filter, family| {
            filter.argument(SYS_socket, (0, BPF_JEQ, family), ALLOW)
        })
        .calls([SYS_socket], error(EAFNOSUPPORT))
        .without_namespaces()
        .argument(
            SYS_mmap,
            (2, BPF_JEQ, PROT_READ | PROT_WRITE | PROT_EXEC),
            error(EPERM),
        )
        .argument(SYS_mprotect, (2, BPF_JSET, PROT_EXEC), error(EPERM));
    let mut allowed = systemd_set("@system-service");
    for denied in [&[][..], &["@privileged", "@resources"], &["@memlock"]] {
        println!("without {denied:?}");
        allowed = &allowed - &denied.iter().copied().flat_map(systemd_set).collect();
        for filter in [Filter::default(), restrictions.clone()] {
            let filter = filter.calls(allowed.clone(), ALLOW);
            filter
                .rest(SECCOMP_RET_KILL_PROCESS)
                .assert_harmless("accelerate");
        }
    }
}
