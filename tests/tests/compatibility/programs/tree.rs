//! A tree of files to copy, and the check of a copy.

use std::fs;
use std::os::unix::fs::symlink;

use rsocket_tests::harness::Job;
use rsocket_tests::harness::Launcher::KernelTcp;

use crate::programs::site::{Site, noise};

/// Makes the directory `tree`, with files from empty to 4 MiB. Returns how many bytes they hold.
pub fn plant(site: &Site) -> u64 {
    let mut total = 0;
    for number in 0..400 {
        let directory = format!("tree/{}/{}", number % 5, number % 7);
        let length = if number % 100 == 1 {
            4 << 20
        } else {
            number * 97
        };
        fs::create_dir_all(site.path(&directory)).expect("a directory");
        site.write(&format!("{directory}/file {number}"), noise(length));
        total += length as u64;
    }
    symlink("1/1/file 1", site.path("tree/link")).expect("a link");
    total
}

#[track_caller]
pub fn assert_copied(site: &Site, copy: &str) {
    let diff = [
        "diff",
        "--recursive",
        "--brief",
        "--no-dereference",
        "tree",
        copy,
    ];
    Job::run(&mut site.command(KernelTcp, &diff)).assert_success();
}
