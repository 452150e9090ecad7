//! The hot registrations of a set, which each wait polls.

use std::collections::VecDeque;

use super::membership::Adoption;
use super::timers::Timers;
use crate::fd::Handle;
use crate::runtime::clock::{MICROSECOND, Nanos};
use crate::socket::Socket;

/// A registration goes cold once it has been idle for both of these. By then, polling it has cost
/// about what waking it through the kernel will.
const IDLE_SCANS: u32 = 128;
const IDLE_TIME: Nanos = 200 * MICROSECOND;

/// What one wait at a time works on.
#[derive(Default)]
pub struct Scan {
    pub(super) hot: VecDeque<Hot>,
    pub(super) timers: Timers,
    /// When the kernel last had nothing for the program.
    pub(super) kernel_idle_at: Nanos,
    /// Who goes first when there is not room for every event.
    pub(super) rings_first: bool,
}

pub(super) struct Hot {
    pub socket: Handle<Socket>,
    pub adoption: Adoption,
    pub idleness: Idleness,
}

#[derive(Default)]
pub(super) struct Idleness {
    since: Nanos,
    scans: u32,
}

impl Idleness {
    #[inline]
    pub fn end(&mut self) {
        self.scans = 0;
    }

    /// Counts one more scan that found nothing.
    #[inline]
    pub fn is_long(&mut self, now: Nanos) -> bool {
        if self.scans == 0 {
            self.since = now;
        }
        self.scans += 1;
        self.scans > IDLE_SCANS && now.saturating_sub(self.since) > IDLE_TIME
    }
}
