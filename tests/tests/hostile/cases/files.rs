//! Files from a FUSE mount whose server never answers, so that each close of one waits.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use rsocket_tests::harness::Scratch;
use rsocket_tests::sys::family::has_root_for;

use super::strangers::as_stranger;
use crate::rogue::{Role, Tcp, eventually};
use crate::victim::{BYSTANDERS_SECRET, Server, Victim};
use crate::wire;

against! {
    [threads epoll native_epoll]
    a_file_whose_fuse_server_never_answers_holds_up_nothing
}

const FILE: &str = "stuck";

/// Dropping it ends the FUSE server, which aborts the mount and frees whoever waits for it.
struct StuckFile {
    server: Child,
    _folder: Scratch,
}

impl StuckFile {
    /// The victim must be stopped meanwhile, so that it is the last to hold the file.
    fn send(doorbell: &UnixStream) -> Self {
        let folder = Scratch::create();
        let path = folder.path().join(FILE);
        File::create(&path).unwrap();
        let mut command = Command::new(env!("STUCK_FILE"));
        let doorbell = OwnedFd::from(doorbell.try_clone().unwrap());
        command.arg(path).stdin(doorbell).stdout(Stdio::piped());
        let mut file = Self {
            server: command.spawn().unwrap(),
            _folder: folder,
        };
        let said = file.server.stdout.as_mut().unwrap().read_exact(&mut [0; 4]);
        said.expect("the file is sent");
        file
    }
}

impl Drop for StuckFile {
    fn drop(&mut self) {
        let _ = (self.server.kill(), self.server.wait());
    }
}

/// A child would inherit it, and wait for the peer at its `exec` or exit.
fn has_file_in_table(server: &Server) -> bool {
    let table = fs::read_dir(format!("/proc/{}/fd", server.job.id())).unwrap();
    let mut files = table.flatten().flat_map(|fd| fs::read_link(fd.path()));
    files.any(|file| file.ends_with(FILE))
}

fn a_file_whose_fuse_server_never_answers_holds_up_nothing(victim: &mut Victim) {
    if !has_root_for("a FUSE mount") {
        return;
    }
    // The later ones are found while the first is still being closed.
    let mut visitors = [(); 3].map(|()| victim.visit(Role::Caller));
    let mut files = Vec::new();
    let send = || files.extend(visitors.iter().map(|one| StuckFile::send(&one.doorbell)));
    victim.server.while_stopped(send);
    for visitor in &mut visitors {
        assert!(visitor.hear().0.is_empty());
        victim.server.assert_says("not memory");
        visitor.tcp.iter_mut().for_each(|tcp| tcp.chat(100));
        victim.bystander.echo(BYSTANDERS_SECRET);
    }
    eventually("the files have left the table", || {
        (!has_file_in_table(&victim.server)).then_some(())
    });
    drop((victim.upgraded_rogue(), visitors, files));
    victim.assert_recovers();
}

#[test]
fn a_strangers_file_is_never_taken_and_so_holds_up_no_thread() {
    if !has_root_for("a stranger with a FUSE mount") {
        return;
    }
    let mut victim = Victim::named("epoll");
    let (mut tcp, place) = Tcp::connect(victim.server.address, Clone::clone);
    // A running server could turn the caller away before the file had been sent.
    let (file, doorbell) = tcp.chat_until("it listens", || {
        let mut sent = None;
        victim.server.while_stopped(|| {
            let doorbell = as_stranger(|| UnixStream::connect_addr(&place).ok());
            sent = doorbell.map(|doorbell| (StuckFile::send(&doorbell), doorbell));
        });
        sent
    });
    tcp.chat_until("it hangs up", || wire::receive(&doorbell));
    tcp.chat(1);
    eventually("it has one thread", || {
        (victim.server.process_info().status("Threads:") == 1).then_some(())
    });
    assert!(!has_file_in_table(&victim.server));
    drop((tcp, file));
    victim.assert_recovers();
}
