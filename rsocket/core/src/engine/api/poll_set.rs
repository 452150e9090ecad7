//! epoll for native sockets and ordinary fds together.
//!
//! A wait polls only the sockets that have been active lately. The rest are parked, and their
//! doorbells lie in a kernel epoll set beside the program's fds.

use std::mem::{self, MaybeUninit};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};

use rsocket_sys::Descriptor;
use rsocket_sys::clock::{self, Deadline, MILLISECOND, Nanos};
use rsocket_sys::generation::ForkGeneration;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;

use super::members::{Members, Registration};
use super::poll::{PollSource, Spin, sleep_function};
use super::process::{inherited_error, lock};
use crate::engine::native::Result;
use crate::engine::wait::{KERNEL_POLL_WHEN_BUSY, KERNEL_POLL_WHEN_SPINNING};

const KERNEL_BATCH: usize = 256;

pub struct PollSet {
    process: ForkGeneration,
    epoll: Arc<Descriptor>,
    /// This lock comes before any socket's.
    members: Mutex<Members>,
}

impl PollSet {
    pub fn new() -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let epoll = Arc::new(Descriptor::transient(epoll));
        Ok(Self {
            process: ForkGeneration::current(),
            members: Mutex::new(Members::new(Arc::clone(&epoll))?),
            epoll,
        })
    }

    fn lock(&self) -> Result<MutexGuard<'_, Members>> {
        match self.process.is_current() {
            true => Ok(lock(&self.members)),
            false => Err(inherited_error()),
        }
    }

    /// A socket leaves the set when it is closed.
    pub fn add(&self, source: PollSource<'_>, registration: Registration) -> Result<()> {
        match source {
            PollSource::Socket(socket) => self.lock()?.add(socket, registration),
            PollSource::Descriptor(fd) => self.lock()?.watch_descriptor(fd, registration, true),
        }
    }

    pub fn modify(&self, source: PollSource<'_>, registration: Registration) -> Result<()> {
        match source {
            PollSource::Socket(socket) => self.lock()?.modify(socket, registration),
            PollSource::Descriptor(fd) => self.lock()?.watch_descriptor(fd, registration, false),
        }
    }

    pub fn remove(&self, source: PollSource<'_>) -> Result<()> {
        match source {
            PollSource::Socket(socket) => self.lock()?.remove(socket),
            PollSource::Descriptor(fd) => self.lock()?.remove_descriptor(fd),
        }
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
            let period = match spin {
                Some(_) => KERNEL_POLL_WHEN_SPINNING,
                None => KERNEL_POLL_WHEN_BUSY,
            };
            let polls_kernel = members.is_kernel_due(now, period);
            if polls_kernel {
                members = self.poll_kernel(members, most, Some(0))?;
            }
            let mut count = members.collect(now, most, &mut report);
            if count == 0 && is_last && !polls_kernel {
                members = self.poll_kernel(members, most, Some(0))?;
                count = members.collect(now, most, &mut report);
            }
            if count > 0 || is_last {
                spin.filter(|_| count > 0).inspect(Spin::record_success);
                members.wake_sleeper();
                return Ok(count);
            }
            let rings = members.active();
            let spin = spin.get_or_insert_with(|| Spin::with_limit(members.spin_limit()));
            if rings > 0 {
                drop(members);
                let goes_on = spin.spin_once_over(rings);
                members = self.lock()?;
                if goes_on {
                    continue;
                }
            }
            if members.park_all() {
                members = self.poll_kernel(members, most, deadline.left())?;
            }
        }
    }

    /// Takes no more events than the caller has room for. An event that was kept for a later wait could
    /// by then be false, or be of a descriptor that has been closed.
    fn poll_kernel<'a>(
        &'a self,
        mut members: MutexGuard<'a, Members>,
        most: usize,
        timeout: Option<Nanos>,
    ) -> Result<MutexGuard<'a, Members>> {
        // Whole milliseconds, and few enough, need no kernel newer than the oldest that we run on.
        let round = |left: Nanos| left.min(MILLISECOND << 30).next_multiple_of(MILLISECOND);
        let mut timeout = timeout.map(|left| clock::to_timespec(round(left)));
        let (at_once, room) = (clock::to_timespec(0), most.clamp(1, KERNEL_BATCH));
        let mut space = [MaybeUninit::uninit(); KERNEL_BATCH];
        // A turn for each doorbell, our own eventfd and a descriptor. A peer cannot keep us here.
        for _ in 0..members.count() + 2 {
            let sleeps = timeout != Some(at_once);
            let answer = if sleeps {
                members.sleepers += 1;
                drop(members);
                let asleep = SleepGuard(self);
                let answer = self.sleep(&mut space[..room], timeout);
                mem::forget(asleep);
                members = self.lock()?;
                members.sleepers -= 1;
                answer
            } else {
                epoll::wait(self.epoll.as_fd(), &mut space[..room], Some(&at_once))
                    .map(|(events, _)| events)
            };
            match answer {
                // Doorbells that took all the room may hide a descriptor.
                Ok(events) if members.take_kernel_events(events) == 0 && events.len() == room => {}
                Ok(_) => break,
                Err(Errno::INTR) if !sleeps => break,
                Err(errno) => return Err(errno.into()),
            }
            timeout = Some(at_once);
        }
        Ok(members)
    }

    fn sleep<'a>(
        &self,
        space: &'a mut [MaybeUninit<epoll::Event>],
        mut timeout: Option<Timespec>,
    ) -> Result<&'a mut [epoll::Event], Errno> {
        // `poll` takes no event, so a thread that is cancelled there loses none.
        if let Some(poll) = sleep_function() {
            let set = PollFd::new(&self.epoll, PollFlags::IN);
            poll(&mut [set], timeout.as_ref())?;
            timeout = Some(clock::to_timespec(0));
        }
        Ok(epoll::wait(self.epoll.as_fd(), space, timeout.as_ref())?.0)
    }
}

/// A thread that is counted among a set's sleepers. Only a cancelled thread drops this guard.
struct SleepGuard<'a>(&'a PollSet);

impl Drop for SleepGuard<'_> {
    fn drop(&mut self) {
        if let Ok(mut members) = self.0.lock() {
            members.sleepers -= 1;
        }
    }
}
