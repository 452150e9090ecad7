//! Sending from the program's buffers, which may map a file that has been truncated.
//!
//! A fault stops the rings with the message uncommitted. The write then goes to the kernel, whose
//! result is the right one.

use rsocket_core::engine::Stream;
use rsocket_core::protocol::{Gather, MAX_MESSAGE};

use super::link::Link;
use crate::runtime::signals::{catch_truncation, is_readable};

pub fn is_next_message_readable(data: &Gather<'_>) -> bool {
    data.parts(MAX_MESSAGE).all(|part| is_readable(&part))
}

impl Link {
    /// Sends one message, if it can, and returns its length. `consulted` must be the present tick.
    #[inline]
    pub fn send(&mut self, data: &mut Gather<'_>) -> usize {
        if self.written != self.consulted && !self.stream.outbound().needs_mark() {
            self.written = self.consulted;
            self.stream.announce_time(self.written);
        }
        let sent = self.post(*data, |stream| stream.send(data));
        if sent > 0 {
            self.spill_policy.earn(sent);
        }
        sent
    }

    /// As [`Stream::send_up_to`], later in a write that has used [`Self::send`].
    pub fn send_up_to(&mut self, most: usize, data: &mut Gather<'_>) -> usize {
        let sent = self.post(*data, |stream| stream.send_up_to(most, data));
        self.spill_policy.earn(sent);
        sent
    }

    /// As [`Stream::send_short`].
    #[inline(always)]
    pub fn send_short(&mut self, bytes: &[u8]) -> bool {
        self.post(Gather::new(bytes), |stream| stream.send_short(bytes))
    }

    /// A post to a NIC cannot be abandoned: its bytes are promised, and its driver may hold a lock.
    #[inline(always)]
    fn post<T: Default>(&mut self, data: Gather<'_>, post: impl FnOnce(&mut Stream) -> T) -> T {
        let stream = &mut *self.stream;
        let posted = match stream.is_on_nic() {
            true => is_next_message_readable(&data).then(|| post(stream)),
            false => catch_truncation(|| post(stream)),
        };
        posted.unwrap_or_else(|| {
            self.has_faulted = true;
            self.stop();
            T::default()
        })
    }
}
