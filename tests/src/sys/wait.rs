//! Every libc call that waits for readiness. Events are `EPOLL*` bits, which equal `poll`'s.

use std::ptr::{self, null, null_mut};

use libc::{EPOLLIN, EPOLLOUT, EPOLLPRI, c_int, epoll_event, nfds_t, pollfd, sigset_t, timespec};

use super::{Fd, Result, count, status};

unsafe extern "C" {
    fn __poll_chk(fds: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int;
    fn __ppoll_chk(
        fds: *mut pollfd,
        count: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
        room: usize,
    ) -> c_int;
    fn epoll_pwait2(
        set: c_int,
        events: *mut epoll_event,
        room: c_int,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitCall {
    Poll,
    PollChk,
    Ppoll,
    PpollChk,
    Select,
    Pselect,
    EpollWait,
    EpollPwait,
    EpollPwait2,
}

fn to_timespec(milliseconds: c_int) -> Option<timespec> {
    let milliseconds = i64::from(milliseconds);
    (milliseconds >= 0).then(|| timespec {
        tv_sec: milliseconds / 1000,
        tv_nsec: milliseconds % 1000 * 1_000_000,
    })
}

impl WaitCall {
    pub const ALL: [Self; 9] = {
        use WaitCall::*;
        [
            Poll,
            PollChk,
            Ppoll,
            PpollChk,
            Select,
            Pselect,
            EpollWait,
            EpollPwait,
            EpollPwait2,
        ]
    };

    /// Waits once, for ever if `timeout_ms` is negative, and returns each descriptor's events.
    pub fn wait(self, interests: &[(&Fd, c_int)], timeout_ms: c_int) -> Result<Vec<c_int>> {
        let (returned, events) = match self {
            Self::Select | Self::Pselect => self.select(interests, timeout_ms)?,
            Self::EpollWait | Self::EpollPwait | Self::EpollPwait2 => {
                self.epoll(interests, timeout_ms)?
            }
            _ => self.poll(interests, timeout_ms)?,
        };
        let reported: u32 = match self {
            Self::Select | Self::Pselect => events.iter().map(|bits| bits.count_ones()).sum(),
            _ => events.iter().map(|&bits| u32::from(bits != 0)).sum(),
        };
        assert_eq!(
            returned, reported as usize,
            "{self:?} miscounted {events:?}"
        );
        Ok(events)
    }

    pub fn wait_for(self, fd: &Fd, interest: c_int, timeout_ms: c_int) -> Result<c_int> {
        self.wait(&[(fd, interest)], timeout_ms)
            .map(|events| events[0])
    }

    fn poll(self, interests: &[(&Fd, c_int)], timeout_ms: c_int) -> Result<(usize, Vec<c_int>)> {
        // Stale `revents` must be overwritten.
        let entry = |&(fd, events): &(&Fd, c_int)| pollfd {
            fd: fd.0,
            events: events as _,
            revents: -1,
        };
        let mut entries: Vec<_> = interests.iter().map(entry).collect();
        let (length, room) = (entries.len() as nfds_t, size_of_val(&entries[..]));
        let (first, limit) = (entries.as_mut_ptr(), to_timespec(timeout_ms));
        let limit = limit.as_ref().map_or(null(), ptr::from_ref);
        // SAFETY: the lengths are those of `entries`, and the limit is null or a local.
        let returned = count(unsafe {
            match self {
                Self::PollChk => __poll_chk(first, length, timeout_ms, room),
                Self::Ppoll => libc::ppoll(first, length, limit, null()),
                Self::PpollChk => __ppoll_chk(first, length, limit, null(), room),
                _ => libc::poll(first, length, timeout_ms),
            }
        })?;
        Ok((
            returned,
            entries.iter().map(|entry| entry.revents.into()).collect(),
        ))
    }

    fn select(self, interests: &[(&Fd, c_int)], timeout_ms: c_int) -> Result<(usize, Vec<c_int>)> {
        let [mut readable, mut writable, mut urgent] = [EPOLLIN, EPOLLOUT, EPOLLPRI].map(|event| {
            FdSet::of(
                interests
                    .iter()
                    .filter(|(_, interest)| interest & event != 0)
                    .map(|(fd, _)| *fd),
            )
        });
        let end = interests.iter().map(|(fd, _)| fd.0 + 1).max().unwrap_or(0);
        let (reads, writes, others) = (&raw mut readable.0, &raw mut writable.0, &raw mut urgent.0);
        let fine = to_timespec(timeout_ms);
        let mut coarse = fine.map(|limit| libc::timeval {
            tv_sec: limit.tv_sec,
            tv_usec: limit.tv_nsec / 1000,
        });
        let fine = fine.as_ref().map_or(null(), ptr::from_ref);
        let coarse = coarse.as_mut().map_or(null_mut(), ptr::from_mut);
        // SAFETY: the sets cover every descriptor below `end`, and the limits are null or locals.
        let returned = count(unsafe {
            match self {
                Self::Pselect => libc::pselect(end, reads, writes, others, fine, null()),
                _ => libc::select(end, reads, writes, others, coarse),
            }
        })?;
        let events = |fd| {
            (EPOLLIN * readable.count_of(fd))
                | (EPOLLOUT * writable.count_of(fd))
                | (EPOLLPRI * urgent.count_of(fd))
        };
        Ok((
            returned,
            interests.iter().map(|(fd, _)| events(fd)).collect(),
        ))
    }

    fn epoll(self, interests: &[(&Fd, c_int)], timeout_ms: c_int) -> Result<(usize, Vec<c_int>)> {
        let set = Epoll::create();
        for (token, (fd, interest)) in (0..).zip(interests) {
            set.add(fd, *interest, token)?;
        }
        let ready = set.wait_by(self, interests.len().max(1), timeout_ms)?;
        let mut events = vec![0; interests.len()];
        for &(token, bits) in &ready {
            events[token as usize] = bits;
        }
        Ok((ready.len(), events))
    }
}

impl Fd {
    /// Waits for input with `select`. Returns the count, and the microseconds left in the time-out.
    pub fn select_within(&self, tv_sec: i64, tv_usec: i64) -> (Result<usize>, i64) {
        let (mut set, mut limit) = (
            FdSet::of([self].into_iter()),
            libc::timeval { tv_sec, tv_usec },
        );
        // SAFETY: the set covers the descriptor, and the limit is a local.
        let ready = count(unsafe {
            libc::select(self.0 + 1, &mut set.0, null_mut(), null_mut(), &mut limit)
        });
        (ready, limit.tv_sec * 1_000_000 + limit.tv_usec)
    }

    /// Waits for input with `ppoll`, whose time-out may be one that it should refuse.
    pub fn ppoll_within(&self, tv_sec: i64, tv_nsec: i64) -> Result<usize> {
        let mut entry = pollfd {
            fd: self.0,
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: the entry and the limit are locals.
        count(unsafe { libc::ppoll(&mut entry, 1, &timespec { tv_sec, tv_nsec }, null()) })
    }
}

struct FdSet(libc::fd_set);

impl FdSet {
    fn of<'a>(members: impl Iterator<Item = &'a Fd>) -> Self {
        // SAFETY: all zeroes is the empty set.
        let mut set = unsafe { std::mem::zeroed() };
        for fd in members {
            // SAFETY: the set is a local; an fd beyond it panics.
            unsafe { libc::FD_SET(fd.0, &mut set) };
        }
        Self(set)
    }

    fn count_of(&self, fd: &Fd) -> c_int {
        // SAFETY: the set is borrowed; an fd beyond it panics.
        unsafe { libc::FD_ISSET(fd.0, &self.0) }.into()
    }
}

/// An epoll set.
pub struct Epoll(pub Fd);

impl Epoll {
    pub fn create() -> Self {
        // SAFETY: takes no pointers.
        Self(Fd::adopt(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) }).expect("epoll_create1"))
    }

    fn control(&self, operation: c_int, fd: &Fd, interest: c_int, token: u64) -> Result<()> {
        let mut event = epoll_event {
            events: interest as u32,
            u64: token,
        };
        // SAFETY: the event is a local.
        status(unsafe { libc::epoll_ctl(self.0.0, operation, fd.0, &mut event) })
    }

    pub fn add(&self, fd: &Fd, interest: c_int, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, interest, token)
    }

    pub fn modify(&self, fd: &Fd, interest: c_int, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, interest, token)
    }

    pub fn delete(&self, fd: &Fd) -> Result<()> {
        // SAFETY: this operation takes a null event.
        status(unsafe { libc::epoll_ctl(self.0.0, libc::EPOLL_CTL_DEL, fd.0, null_mut()) })
    }

    /// Returns up to `most` tokens with their events, sorted, since no order is promised.
    pub fn wait(&self, most: usize, timeout_ms: c_int) -> Result<Vec<(u64, c_int)>> {
        self.wait_by(WaitCall::EpollWait, most, timeout_ms)
    }

    pub fn wait_by(
        &self,
        call: WaitCall,
        most: usize,
        timeout_ms: c_int,
    ) -> Result<Vec<(u64, c_int)>> {
        let mut events = vec![epoll_event { events: 0, u64: 0 }; most];
        let (set, first, room) = (self.0.0, events.as_mut_ptr(), most as c_int);
        let limit = to_timespec(timeout_ms);
        let limit = limit.as_ref().map_or(null(), ptr::from_ref);
        // SAFETY: `room` is the length of `events`, and the limit is null or a local.
        let filled = count(unsafe {
            match call {
                WaitCall::EpollPwait => libc::epoll_pwait(set, first, room, timeout_ms, null()),
                WaitCall::EpollPwait2 => epoll_pwait2(set, first, room, limit, null()),
                _ => libc::epoll_wait(set, first, room, timeout_ms),
            }
        })?;
        let mut ready: Vec<_> = events[..filled]
            .iter()
            .map(|event| (event.u64, event.events as c_int))
            .collect();
        ready.sort_unstable();
        Ok(ready)
    }
}
