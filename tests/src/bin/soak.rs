//! Many connections, threads and forks, with verified data and random kills, for a given time.
//!
//! Two servers and a client live through it all, and must end with what they started with. Their
//! peers are killed at random. `tests/soak` builds this and runs it.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rsocket_tests::harness::process_info::{Holdings, ProcessInfo};
use rsocket_tests::harness::{Job, Launcher, Scratch};
use rsocket_tests::sys::{Fd, process};
use rsocket_tests::{Random, TIMEOUT, exit_on_panic, wait_until};

const THREADS: u64 = 6;
const LONGEST_MESSAGE: usize = 100_000;
const MORTAL_CLIENTS: usize = 2;
/// In KiB. It is for the pages of a few more connections at once, which heaps keep for the next.
const MEMORY_SLACK: usize = 96;
/// With fewer samples, the connections of the moment decide the medians, and only a gross leak shows.
const MANY_SAMPLES: usize = 2000;
const SHORT_RUNS_SLACK: usize = 2 << 10;
/// glibc otherwise keeps an arena and a stack for the most threads that ever ran at once, a record
/// that goes on being broken and would pass for a slow leak.
const NO_THREAD_CACHES: &str = "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0";

fn main() -> ExitCode {
    exit_on_panic();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--server"] => serve(),
        ["--inheritor"] => echo(&TcpStream::from(
            std::io::stdin().as_fd().try_clone_to_owned().unwrap(),
        )),
        ["--client", roster] => call(roster),
        [seconds] if let Ok(seconds @ 1..) = seconds.parse() => {
            return oversee(Duration::from_secs(seconds));
        }
        _ => {
            eprintln!("usage: tests/soak SECONDS");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn echo(mut stream: &TcpStream) {
    let mut buffer = [0; 1 << 14];
    while let Ok(len @ 1..) = stream.read(&mut buffer)
        && stream.write_all(&buffer[..len]).is_ok()
    {}
}

fn own_program(launcher: Launcher, role: &str) -> Command {
    let mut command = launcher.command(std::env::current_exe().unwrap());
    command.arg(role).env("GLIBC_TUNABLES", NO_THREAD_CACHES);
    command
}

/// A thread for each connection, which sometimes leaves it to a new program in mid-stream.
fn serve() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    println!("port {}", listener.local_addr().unwrap().port());
    for (serial, stream) in listener.incoming().flatten().enumerate() {
        thread::spawn(move || {
            stream.set_nodelay(true).ok();
            if serial % 16 != 0 {
                return echo(&stream);
            }
            let mut buffer = [0; 256];
            for _ in 0..200 {
                let len = (&stream).read(&mut buffer).unwrap_or(0);
                (&stream).write_all(&buffer[..len]).ok();
            }
            let mut inheritor = Command::new(std::env::current_exe().unwrap());
            let inheritor = inheritor
                .arg("--inheritor")
                .stdin(Stdio::from(OwnedFd::from(stream)));
            assert!(inheritor.status().unwrap().success());
            println!("inheritor");
        });
    }
}

/// Connections, the bytes that came back, and those of them that had been sent by TCP.
static TOTALS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Calls the ports in the file `roster` for as long as it names any. The last one's server may die.
fn call(roster: &str) {
    let ports = || -> Vec<u16> {
        let text = std::fs::read_to_string(roster).unwrap();
        text.split_whitespace().flat_map(str::parse).collect()
    };
    let seed = u64::from(std::process::id()) << 32;
    let mut random = Random(seed);
    let pattern: Vec<u8> = (0..2 * LONGEST_MESSAGE)
        .map(|_| random.word() as u8)
        .collect();
    thread::scope(|scope| {
        for index in 1..=THREADS {
            let (mut random, pattern, ports) = (Random(seed + index), &pattern, &ports);
            scope.spawn(move || {
                while let ports @ [.., mortal] = &ports()[..] {
                    let port = ports[random.below(ports.len())];
                    if let Err(error) = converse(port, pattern, &mut random) {
                        let is_stuck = error.kind() == ErrorKind::WouldBlock;
                        assert!(port == *mortal && !is_stuck, "port {port}: {error}");
                    }
                }
            });
        }
    });
    let [connections, bytes, by_tcp] = TOTALS.each_ref().map(|total| total.load(Relaxed));
    println!("{connections} {bytes} {by_tcp} {}", FORKS.load(Relaxed));
    loop {
        thread::park();
    }
}

fn converse(port: u16, pattern: &[u8], random: &mut Random) -> std::io::Result<()> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let (longest, mut bytes) = ([64, 3000, LONGEST_MESSAGE][random.below(3)], 0);
    let mut got = vec![0; longest];
    for _ in 0..random.below(1500) {
        let message = &pattern[random.below(LONGEST_MESSAGE)..][..1 + random.below(longest)];
        stream.write_all(message)?;
        if random.below(5000) == 0 {
            // The child only exits, so it needs no lock of another thread's.
            process::fork(|| {}).join();
            FORKS.fetch_add(1, Relaxed);
        }
        stream.read_exact(&mut got[..message.len()])?;
        assert!(
            got[..message.len()] == *message,
            "wrong bytes from port {port}"
        );
        bytes += message.len() as u64;
    }
    let socket = Fd::inherited(stream.as_raw_fd());
    let by_tcp = socket.tcp_bytes_written() as u64;
    socket.leak();
    for (total, amount) in TOTALS.iter().zip([1, bytes, by_tcp]) {
        total.fetch_add(amount, Relaxed);
    }
    if random.below(4) == 0 {
        // The client closes with the answer unread, or still to come.
        return stream.write_all(b"goodbye");
    }
    stream.shutdown(Shutdown::Write)?;
    assert_eq!(stream.read(&mut got)?, 0, "extra bytes from port {port}");
    Ok(())
}

fn start_server(mut command: Command) -> (Job, String) {
    let job = Job::start(&mut command);
    wait_until("a server listens", || job.stdout().ends_with('\n'));
    let port = job.stdout().trim().replace("port ", "");
    (job, port)
}

fn echo_server(waits: &str) -> Command {
    let mut command = Launcher::LdPreload.command(env!("ECHO_SERVER"));
    command.args([waits, "127.0.0.1"]);
    command
}

/// Leaves out the executable and the mapping after it, which are the program's own. The echo server
/// keeps a buffer there for each of the most clients that it ever had at once.
fn private_kib(smaps: &str) -> usize {
    let executable = smaps.split_whitespace().nth(5).expect("a path");
    let (_, after) = smaps.rsplit_once(executable).expect("its last mapping");
    let sizes = (after.lines()).filter_map(|line| line.strip_prefix("Anonymous:"));
    let sizes = sizes.flat_map(|size| size.trim_end_matches("kB").trim().parse::<usize>());
    sizes.skip(2).sum()
}

/// A process that lives through the soak.
struct Survivor {
    name: &'static str,
    job: Job,
    at_first: Holdings,
    /// Private memory in KiB, and descriptors. Shared memory swings by many MiB with the connections
    /// of the moment, so it is counted only at rest.
    samples: Vec<[usize; 2]>,
}

impl Survivor {
    fn new(name: &'static str, job: Job, at_first: Option<Holdings>) -> Self {
        Self {
            at_first: at_first.unwrap_or(ProcessInfo(job.id()).holdings()),
            samples: Vec::new(),
            name,
            job,
        }
    }

    fn sample(&mut self) {
        assert!(self.job.is_running(), "{}", self.job.describe());
        let process_info = ProcessInfo(self.job.id());
        let memory = private_kib(&process_info.file("smaps"));
        self.samples
            .push([memory, process_info.holdings().descriptors]);
    }

    /// Prints the median of each quarter, and returns whether the last is level with the second.
    fn is_flat(&self) -> bool {
        let median = |quarter: usize, column: usize| {
            let len = self.samples.len() / 4;
            let mut values: Vec<_> = self.samples[quarter * len..][..len]
                .iter()
                .map(|sample| sample[column])
                .collect();
            values.sort_unstable();
            values[len / 2]
        };
        let [memory, descriptors] =
            [0, 1].map(|column| [0, 1, 2, 3].map(|quarter| median(quarter, column)));
        println!(
            "{:<16} private KiB {memory:?}, descriptors {descriptors:?}",
            self.name
        );
        let slack = match self.samples.len() {
            MANY_SAMPLES.. => MEMORY_SLACK,
            _ => SHORT_RUNS_SLACK,
        };
        memory[3] <= memory[1] + slack && descriptors[3] <= descriptors[1] + 4 * THREADS as usize
    }
}

fn oversee(time: Duration) -> ExitCode {
    let (folder, mut random) = (Scratch::create(), Random(std::process::id().into()));
    let (threaded, threaded_port) = start_server(own_program(Launcher::LdPreload, "--server"));
    let (epoll, epoll_port) = start_server(echo_server("epoll"));
    let mut mortal_server = start_server(echo_server("threads"));
    let roster = folder.path().join("roster");
    let publish = |text: String| {
        let draft = folder.path().join("draft");
        std::fs::write(&draft, text)
            .and_then(|()| std::fs::rename(draft, &roster))
            .unwrap();
    };
    publish(format!("{threaded_port} {epoll_port} {}", mortal_server.1));
    let client = || Job::start(own_program(Launcher::LdPreload, "--client").arg(&roster));
    // All that a client opens, it opens after it has started.
    let inherited = ProcessInfo(epoll.id()).holdings().descriptors - 2;
    let bare = Holdings {
        descriptors: inherited,
        arenas: 0,
    };
    let mut survivors = vec![
        Survivor::new("threaded server", threaded, None),
        Survivor::new("epoll server", epoll, None),
    ];
    survivors.push(Survivor::new("client", client(), Some(bare)));
    let mut mortal_clients: Vec<_> = (0..MORTAL_CLIENTS).map(|_| client()).collect();

    let (start, mut kills) = (Instant::now(), 0);
    while start.elapsed() < time || kills < 16 {
        sleep(Duration::from_millis(random.below(400) as u64));
        survivors.iter_mut().for_each(Survivor::sample);
        for job in mortal_clients.iter().chain([&mortal_server.0]) {
            assert!(job.is_running(), "{}", job.describe());
        }
        match mortal_clients.get_mut(random.below(MORTAL_CLIENTS + 1)) {
            Some(doomed) => *doomed = client(),
            None => {
                let next = start_server(echo_server(["threads", "poll", "edge"][random.below(3)]));
                publish(format!("{threaded_port} {epoll_port} {}", next.1));
                mortal_server = next;
            }
        }
        kills += 1;
    }
    drop(mortal_clients);
    publish(String::new());
    wait_until("the client has finished", || {
        survivors
            .iter()
            .for_each(|survivor| assert!(survivor.job.is_running(), "{}", survivor.job.describe()));
        survivors[2].job.stdout().ends_with('\n')
    });
    for Survivor {
        name,
        job,
        at_first,
        ..
    } in &survivors
    {
        let process_info = ProcessInfo(job.id());
        wait_until(&format!("the {name} holds {at_first:?} again"), || {
            process_info.holdings() == *at_first
        });
        // A process that has forked keeps the page that it shares with its family.
        wait_until(&format!("the {name} shares one mapping at most"), || {
            process_info.file("maps").matches(" rw-s ").count() <= 1
        });
    }
    wait_until("no inheritor or relay is left", || {
        ProcessInfo::running(&std::env::current_exe().unwrap()).len() == 3
    });

    let totals: Vec<u64> = survivors[2]
        .job
        .stdout()
        .split_whitespace()
        .flat_map(str::parse)
        .collect();
    let on_rings = 100 - 100 * totals[2] / totals[1];
    let (forks, inheritors) = (
        totals[3],
        survivors[0].job.stdout().matches("inheritor").count(),
    );
    println!(
        "{} s, {kills} kills, {forks} forks, {inheritors} inheritors; the client verified {} MB on {} connections, and sent {on_rings}% on rings",
        start.elapsed().as_secs(),
        totals[1] / 1_000_000,
        totals[0]
    );
    let growing = survivors
        .iter()
        .filter(|survivor| !survivor.is_flat())
        .count();
    if growing > 0 || on_rings < 30 || inheritors == 0 {
        eprintln!("soak: a process grew, the bytes stayed on TCP, or no program inherited any");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
