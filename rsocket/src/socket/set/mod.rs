//! A lasting set of sockets and descriptors, as epoll has.
//!
//! A wait polls only the sockets that have been active lately. The rest are parked, and their
//! doorbells lie in a kernel set beside the program's descriptors.

mod members;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};

use members::Members;
use rsocket_providers::Process;
use rsocket_verbs::Descriptor;
use rustix::event::{PollFlags, epoll};
use rustix::io::Errno;

use super::poll::Spin;
use super::{Error, Result, Socket, lock};
use crate::wait::clock::{self, Deadline, MILLISECOND, Nanos};
use crate::wait::{ASK_WHEN_BUSY, ASK_WHEN_SPINNING};

const KERNEL_BATCH: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trigger {
    pub is_edge: bool,
    pub is_one_shot: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Watch {
    pub token: u64,
    pub interest: PollFlags,
    pub trigger: Trigger,
}

pub struct Set {
    process: Process,
    epoll: Arc<Descriptor>,
    /// It comes before any socket's lock.
    members: Mutex<Members>,
}

impl Set {
    pub fn new() -> Result<Self> {
        let epoll = Arc::new(Descriptor::transient(epoll::create(
            epoll::CreateFlags::CLOEXEC,
        )?));
        Ok(Self {
            process: Process::current()?,
            members: Mutex::new(Members::new(Arc::clone(&epoll))?),
            epoll,
        })
    }

    fn lock(&self) -> Result<MutexGuard<'_, Members>> {
        match self.process.is_current() {
            true => Ok(lock(&self.members)),
            false => Err(Error::inherited()),
        }
    }

    /// A socket leaves the set when it is closed.
    pub fn add(&self, socket: &Arc<Socket>, watch: Watch) -> Result<()> {
        self.lock()?.add(socket, watch)
    }

    pub fn modify(&self, socket: &Socket, watch: Watch) -> Result<()> {
        self.lock()?.modify(socket, watch)
    }

    pub fn remove(&self, socket: &Socket) -> Result<()> {
        self.lock()?.remove(socket)
    }

    pub fn add_descriptor(&self, fd: BorrowedFd<'_>, watch: Watch) -> Result<()> {
        self.lock()?.watch_descriptor(fd, watch, true)
    }

    pub fn modify_descriptor(&self, fd: BorrowedFd<'_>, watch: Watch) -> Result<()> {
        self.lock()?.watch_descriptor(fd, watch, false)
    }

    pub fn remove_descriptor(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.lock()?.remove_descriptor(fd)
    }

    /// Gives `report` up to `most` tokens and their events, and returns how many.
    pub fn wait(
        &self,
        most: usize,
        mut deadline: Deadline,
        mut report: impl FnMut(u64, PollFlags),
    ) -> Result<usize> {
        let mut members = self.lock()?;
        let mut spin: Option<Spin> = None;
        loop {
            let now = clock::now();
            let is_last = deadline.has_passed(now);
            let period = if spin.is_some() {
                ASK_WHEN_SPINNING
            } else {
                ASK_WHEN_BUSY
            };
            let asks = members.is_kernel_due(now, period);
            if asks {
                members = self.ask_kernel(members, Some(0))?;
            }
            let mut count = members.collect(now, most, &mut report);
            if count == 0 && is_last && !asks {
                members = self.ask_kernel(members, Some(0))?;
                count = members.collect(now, most, &mut report);
            }
            if count > 0 || is_last {
                spin.filter(|_| count > 0).inspect(Spin::paid);
                members.pass_on();
                return Ok(count);
            }
            let rings = members.active();
            let spin = spin.get_or_insert_with(|| Spin::with_limit(members.spin_limit()));
            if rings > 0 {
                drop(members);
                let goes_on = spin.again_over(rings);
                members = self.lock()?;
                if goes_on {
                    continue;
                }
            }
            if members.park_all() {
                members = self.ask_kernel(members, deadline.left())?;
            }
        }
    }

    fn ask_kernel<'a>(
        &'a self,
        mut members: MutexGuard<'a, Members>,
        timeout: Option<Nanos>,
    ) -> Result<MutexGuard<'a, Members>> {
        // Whole milliseconds, and few enough, need no kernel newer than the oldest that we run on.
        let round = |left: Nanos| left.min(MILLISECOND << 30).next_multiple_of(MILLISECOND);
        let timeout = timeout.map(|left| clock::to_timespec(round(left)));
        let mut space = [std::mem::MaybeUninit::uninit(); KERNEL_BATCH];
        let sleeps = timeout != Some(clock::to_timespec(0));
        let answer = if sleeps {
            members.sleepers += 1;
            drop(members);
            let answer = epoll::wait(self.epoll.as_fd(), &mut space, timeout.as_ref());
            members = self.lock()?;
            members.sleepers -= 1;
            answer
        } else {
            epoll::wait(self.epoll.as_fd(), &mut space, timeout.as_ref())
        };
        match answer {
            Ok((events, _)) => members.hear(events),
            Err(Errno::INTR) if !sleeps => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(members)
    }
}
