//! Runs one program for a test that may be on another host, and kills it when its own input ends.
//!
//! Everything crosses standard input and output, so any remote shell will do, however it quotes.

use rsocket_tests::harness::Launcher;
use rsocket_tests::supervision::{ENDED, INPUT, SIGNAL, SIGNALLED};
use rsocket_tests::sys::process;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};

fn start(line: &str) -> Child {
    let mut words = line.split('\t').peekable();
    let settings = std::iter::from_fn(|| words.next_if(|word| word.contains('='))?.split_once('='));
    let settings: Vec<_> = settings.collect();
    let program = words.next().expect("a program");
    let mut command = Launcher::KernelTcp.command(program);
    command.args(words).envs(settings);
    process::isolate(command.stdin(Stdio::piped()).stderr(io::stdout()))
        .spawn()
        .unwrap_or_else(|error| panic!("cannot start {program}: {error}"))
}

/// Nobody may be listening any more.
fn say(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

fn main() {
    let mut lines = io::stdin().lines().map_while(Result::ok);
    let mut child = start(&lines.next().expect("a command"));
    let (id, mut input) = (child.id(), child.stdin.take().expect("a pipe"));
    std::thread::spawn(move || {
        if let Some(status) = process::await_exit(id) {
            say(&format!("{ENDED}{}", status.into_raw()));
        }
    });
    for line in lines {
        if let Some(text) = line.strip_prefix(INPUT) {
            // The test learns from the line above that the program has gone.
            let _ = input.write_all(format!("{text}\n").as_bytes());
        } else if let Some(number) = line.strip_prefix(SIGNAL) {
            process::signal_group(id, number.parse().expect("a signal's number"));
            say(SIGNALLED);
        }
    }
    process::kill_group(id);
    child.wait().expect("the program's end");
}
