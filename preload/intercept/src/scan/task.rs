//! Runs the scan of one object in short steps, by polling its `async` search and serving each request.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::calls::Site;
use super::channel::{Channel, Mailbox, Request, boxed};
use super::sites;
use super::source::{Result, ScanError, Source};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    More,
    /// The scan has ended, and there is no site but those already found.
    Clean,
    /// A site that matters. The next step goes on to the next site.
    Found(Site),
}

/// The scan of one object.
#[derive(Default)]
pub struct Scan {
    /// `None` before the first step, and once there is an `outcome`.
    search: Option<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
    outcome: Option<Result<Progress>>,
    mailbox: Mailbox,
    reports_harmless: bool,
}

impl Scan {
    /// A scan that also reports the sites that do not matter.
    pub fn with_harmless_sites() -> Self {
        Self {
            reports_harmless: true,
            ..Self::default()
        }
    }

    /// Does about 0.1 ms of work at most. Every step must be given the same object.
    ///
    /// After [`ScanError::Read`] the step can be repeated, with nothing lost. Any other error, and
    /// [`Progress::Clean`], is final, and later steps return it again.
    pub fn step(&mut self, file: &dyn Source) -> Result<Progress> {
        let mut context = Context::from_waker(Waker::noop());
        loop {
            if let Some(outcome) = &self.outcome {
                return outcome.clone();
            }
            let search = self.search.get_or_insert_with(|| {
                let channel = Channel::new(self.mailbox.clone());
                boxed(|| sites::report_all(channel, file.load_bias(), self.reports_harmless))
            });
            if let Request::Read { offset, buffer } = &mut *self.mailbox.lock() {
                file.read_at(*offset, buffer).map_err(ScanError::Read)?;
            }
            match search.as_mut().poll(&mut context) {
                Poll::Ready(result) => {
                    (self.search, self.outcome) = (None, Some(result.map(|()| Progress::Clean)));
                }
                Poll::Pending => match &*self.mailbox.lock() {
                    Request::NextStep => return Ok(Progress::More),
                    Request::Report(site) => return Ok(Progress::Found(site.clone())),
                    Request::Read { .. } => {}
                },
            }
        }
    }
}
