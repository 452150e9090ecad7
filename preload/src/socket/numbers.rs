//! A socket's descriptors, as they are copied and closed.

use std::os::fd::RawFd;

use super::search::Search;
use super::{Path, State};
use crate::epoll::Watch;
use crate::fd::tags;
use crate::stats::reason::Reason;

impl State {
    pub fn add_descriptor(&mut self, fd: RawFd) {
        self.align_copy(fd);
        self.fds.push(fd);
        if self.reads_ring() {
            tags::set(fd, tags::RING);
        }
        if let Some(reason) = Reason::for_streams_on(fd) {
            self.leave_hooks(reason);
        }
    }

    /// `is_open` is false if the number was closed unseen, and is some other file's by now.
    pub fn remove_descriptor(&mut self, fd: RawFd, is_open: bool) {
        if is_open {
            crate::epoll::before_close(self, fd);
        } else {
            self.fds.retain(|&other| other != fd);
            self.watches
                .extract_if(.., |watch| watch.fd() == fd)
                .for_each(Watch::abandon);
        }
        if self.fds.iter().all(|&other| other == fd) {
            if !(is_open && self.keep_open()) {
                self.release_stand_in();
                self.close();
            }
        } else {
            crate::epoll::forget_deleted(self, fd);
            if self
                .watches
                .iter()
                .any(|watch| watch.fd() == fd && watch.is_live())
            {
                // The kernel keeps that registration, and we could no longer change it.
                self.leave_hooks(Reason::Feature(
                    "an epoll registration that outlives its descriptor",
                ));
                self.watches
                    .extract_if(.., |watch| watch.fd() == fd)
                    .for_each(Watch::outlive);
            }
        }
        self.watches
            .extract_if(.., |watch| watch.fd() == fd)
            .for_each(Watch::close);
        self.fds.retain(|&other| other != fd);
    }

    /// Whether it has descriptors open for finding its peer.
    pub fn is_searching(&self) -> bool {
        matches!(&self.path, Path::Tcp(search) if search.is_open())
    }

    /// Falls back if it has rings, or is about to.
    pub fn close_links(&mut self, reason: Reason) {
        if self.is_searching() || self.link().is_some() {
            self.hand_back(reason);
        }
    }

    /// Does nothing the second time.
    pub(super) fn report_close(&mut self) {
        if !std::mem::replace(&mut self.is_close_reported, true) {
            self.log_ending("closed");
            self.stop_showing();
        }
    }

    pub(super) fn close(&mut self) {
        self.report_close();
        self.close_native();
        self.retire(false);
        rsocket_sys::fault_point!("close.retired");
        (self.path, self.reason) = (Path::Tcp(Search::new(0)), Reason::Closed);
    }

    fn close_native(&mut self) {
        let fd = self.fd();
        if self
            .with_native(|native| native.close_descriptor(fd))
            .is_some()
        {
            self.nudge_service();
            if self.is_closing() {
                self.note_linger();
            }
        }
    }
}
