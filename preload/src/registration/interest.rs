//! An `epoll_event` without its packed layout.

use libc::c_int;

#[derive(Clone, Copy)]
pub struct Interest {
    pub events: u32,
    pub data: u64,
}

impl Interest {
    #[inline]
    pub fn has(self, flag: c_int) -> bool {
        self.events & flag as u32 != 0
    }

    /// The nearest that `epoll_ctl` can make to a one-shot that has fired. Unlike that, it reports an
    /// error or a hang-up, once.
    pub fn disarmed(self) -> Self {
        Self {
            events: libc::EPOLLONESHOT as u32,
            ..self
        }
    }
}
