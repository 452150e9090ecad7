//! Tells the log, the epoll sets and the service thread what has happened to a native socket.

use rustix::event::PollFlags;

use super::Native;
use crate::epoll;
use crate::runtime::log::Level;
use crate::socket::link::Link;
use crate::socket::{Path, State};

/// A connection that has not been accepted yet has no socket to tell, so its news waits here.
pub struct News {
    pub events: PollFlags,
    pub has_opened: bool,
    pub needs_service: bool,
    pub retired: Option<Box<Link>>,
    messages: Vec<(Level, String)>,
}

impl Default for News {
    fn default() -> Self {
        Self {
            events: PollFlags::empty(),
            has_opened: false,
            needs_service: false,
            retired: None,
            messages: Vec::new(),
        }
    }
}

impl News {
    pub fn say(&mut self, level: Level, message: String) {
        self.messages.push((level, message));
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.events.is_empty() && !self.needs_service && self.messages.is_empty()
    }
}

impl State {
    /// Runs `work` if the socket is native, and passes on what came of it.
    #[inline]
    pub fn with_native<T>(&mut self, work: impl FnOnce(&mut Native) -> T) -> Option<T> {
        let Path::Native(native) = &mut self.path else {
            return None;
        };
        let result = work(native);
        if !native.news.is_empty() {
            self.addresses = native.local.zip(native.peer);
            let news = std::mem::take(&mut native.news);
            self.publish(news);
        }
        self.renew_record();
        self.show_counts();
        Some(result)
    }

    #[inline(never)]
    fn publish(&mut self, news: News) {
        for (level, message) in news.messages {
            self.log(level, format_args!("{message}"));
        }
        if news.has_opened || news.needs_service {
            self.start_showing();
        } else if news.retired.is_some() {
            self.show();
        }
        if let Some(link) = news.retired {
            self.bury(link);
            if !self.is_tended() {
                self.finish_closing();
            }
            self.nudge_service();
        }
        epoll::note_events(&mut self.watches, news.events);
        let doorbell = self.doorbell().filter(|_| news.has_opened);
        let watched = self
            .watches
            .iter()
            .try_for_each(|watch| watch.add_doorbell(doorbell));
        let served = if news.needs_service {
            self.call_service()
        } else {
            Ok(())
        };
        if let Err(errno) = watched.and(served) {
            self.log(
                Level::Error,
                format_args!("closed, because it cannot be watched: {errno}"),
            );
            self.with_native(|native| native.fail(errno));
        }
    }
}
