//! How the scanner's `async` functions talk to [`Scan::step`](super::Scan::step), which polls them: they
//! suspend to ask for a read, to report a site, or because the step has used its budget of work.
//!
//! Work is counted, not timed, so that a scan is repeatable and needs no clock. One unit is
//! about a nanosecond of optimised code.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;

use super::calls::Site;
use super::source::{Result, ScanError};

const WORK_PER_STEP: u64 = 50_000;
/// A scan gives up after this much work, and `WORK_PER_BYTE` more for each byte of code searched.
const WORK_PER_SCAN: u64 = 200_000_000;
const WORK_PER_BYTE: u64 = 20;
const READ_COST: u64 = 800;

/// What the search is waiting for.
#[derive(Default)]
pub(super) enum Request {
    #[default]
    NextStep,
    Read {
        offset: u64,
        buffer: Vec<u8>,
    },
    Report(Site),
}

/// Holds the search's current request. The lock is never contended, and only makes a scan `Send`.
#[derive(Clone, Default)]
pub(super) struct Mailbox(Arc<Mutex<Request>>);

impl Mailbox {
    pub fn lock(&self) -> MutexGuard<'_, Request> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The search's end of the mailbox, and its budgets of work.
pub(super) struct Channel {
    mailbox: Mailbox,
    step_work: u64,
    work_left: u64,
}

impl Channel {
    pub fn new(mailbox: Mailbox) -> Self {
        Self {
            mailbox,
            step_work: 0,
            work_left: WORK_PER_SCAN,
        }
    }

    /// Suspends the search once, with `request` in the mailbox.
    fn request(&self, request: Request) -> impl Future<Output = ()> + use<> {
        *self.mailbox.lock() = request;
        suspend_if(true)
    }

    /// Accounts for work that is about to be done, in the next step if this one is full.
    ///
    /// `spend` does not enforce the limit of the whole scan: `check_limit` and `read` do.
    pub fn spend(&mut self, work: u64) -> impl Future<Output = ()> + use<> {
        self.work_left = self.work_left.saturating_sub(work);
        self.step_work += work;
        let is_full = self.step_work > WORK_PER_STEP;
        if is_full {
            self.step_work = work;
        }
        suspend_if(is_full)
    }

    /// Raises the limit of the whole scan, for so many bytes of code.
    pub fn allow_for(&mut self, bytes: usize) {
        self.work_left = self.work_left.saturating_add(bytes as u64 * WORK_PER_BYTE);
    }

    pub fn check_limit(&self) -> Result<()> {
        match self.work_left {
            0 => Err(ScanError::TooComplex),
            _ => Ok(()),
        }
    }

    /// Replaces the contents of `into` with `length` bytes from this file offset.
    pub async fn read(&mut self, offset: u64, length: usize, into: &mut Vec<u8>) -> Result<()> {
        self.check_limit()?;
        // Memory that is touched for the first time costs a page fault.
        let fresh = length.saturating_sub(into.capacity()) as u64;
        self.spend(READ_COST + length as u64 / 8 + fresh / 4).await;
        into.resize(length, 0);
        let buffer = mem::take(into);
        self.request(Request::Read { offset, buffer }).await;
        if let Request::Read { buffer, .. } = mem::take(&mut *self.mailbox.lock()) {
            *into = buffer;
        }
        Ok(())
    }

    pub async fn report(&mut self, site: Site) {
        self.request(Request::Report(site)).await;
        *self.mailbox.lock() = Request::NextStep;
        self.step_work = 0;
    }
}

/// Makes a large future on the heap. It passes through the stack, but only in this short-lived frame.
#[inline(never)]
pub(super) fn boxed<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::pin(make())
}

fn suspend_if(mut pending: bool) -> impl Future<Output = ()> {
    poll_fn(move |_| match mem::take(&mut pending) {
        true => Poll::Pending,
        false => Poll::Ready(()),
    })
}
