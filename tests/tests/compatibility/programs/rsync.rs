//! rsync copies a tree to its daemon and back.
//!
//! Whichever end receives forks into two processes, one to read and one to write. The connection
//! has two holders from then on, so the files cross TCP.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rsocket_tests::harness::Job;

use crate::programs::site::{ON_TCP, Site};
use crate::programs::tree;

/// Runs both ends with this value of `RSOCKET_UPGRADE`.
fn copy_there_and_back(upgrade: &str) -> Site {
    let site = Site::reserve();
    let (port, bytes) = (site.free_port(), tree::plant(&site));
    fs::create_dir(site.path("served")).expect("a directory");
    let mut configuration = format!(
        "use chroot = no\nreverse lookup = no\nlog file = /dev/stderr\n\
         [served]\npath = {}\nread only = no\nmunge symlinks = no\n",
        site.path("served").display()
    );
    if site.path("served").metadata().expect("its owner").uid() == 0 {
        configuration += "uid = 0\ngid = 0\n";
    }
    site.write("rsyncd.conf", configuration);
    let rsync = |arguments: String| {
        let mut rsync = site.preloaded(&format!("rsync --port={port} {arguments}"));
        rsync.env("RSOCKET_UPGRADE", upgrade);
        rsync
    };
    let daemon = "--daemon --no-detach --address=127.0.0.1 --config=rsyncd.conf";
    let _daemon = site.serve(&mut rsync(daemon.into()), port);
    site.assert_carried("rsync with its daemon", ON_TCP, || {
        for paths in ["tree/ 127.0.0.1::served", "127.0.0.1::served back"] {
            Job::run(&mut rsync(format!("--archive {paths}"))).assert_success();
        }
        2 * bytes
    });
    tree::assert_copied(&site, "served");
    tree::assert_copied(&site, "back");
    site
}

#[test]
fn rsync_copies_a_tree_through_its_daemon() {
    copy_there_and_back("busy").assert_logged(&["on TCP, because another process holds it too"]);
}

#[test]
fn rsync_copies_a_tree_after_an_upgrade_that_its_fork_undoes() {
    // The upgrade races the fork. The copy must be right whichever wins.
    let has_upgraded = |_| copy_there_and_back("eager").has_logged(&["upgraded, on shm"]);
    assert!((0..10).any(has_upgraded), "the fork always came first");
}
