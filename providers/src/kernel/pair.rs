//! A queue pair on a kernel device. Its state is tracked here, so that no post has to ask the
//! kernel.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rsocket_verbs::{
    Access, Capacities, Endpoint, Error, PostError, Result, SendRequest, State, Transition,
};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::abi;
use super::device::{self, Device, PairStatus};
use super::driver::Driver;
use super::transition::{ModifyQp, NUMBER_MASK};
use super::work::{self, MAX_SEGMENTS, Receives};

pub struct Pair<D: Driver> {
    raw: D::Pair,
    pub number: u32,
    /// The last state that we asked for. A failure that `status` records overrides it.
    state: State,
    status: Arc<PairStatus>,
    port: u8,
    sequence: u32,
    reads_out: u8,
    device: Arc<Device<D>>,
}

impl<D: Driver> Pair<D> {
    pub fn new(
        device: &Arc<Device<D>>,
        domain: &D::Domain,
        queues: [&D::Queue; 2],
        mut capacities: Capacities,
    ) -> Result<(Self, Capacities)> {
        // Drivers refuse a size of zero, or take it to mean that there is no such queue.
        for size in [
            &mut capacities.send_requests,
            &mut capacities.receive_requests,
            &mut capacities.send_segments,
            &mut capacities.receive_segments,
        ] {
            *size = (*size).max(1);
        }
        let entries = capacities.send_requests + capacities.receive_requests;
        let status = device.new_pair_status();
        let (raw, number) = device
            .driver()?
            .create_pair(domain, queues, &mut capacities, status.cookie)
            .map_err(|error| device::as_queue_memlock_error(&device.attributes, error, entries))?;
        capacities.send_segments = capacities.send_segments.min(MAX_SEGMENTS);
        capacities.receive_segments = capacities.receive_segments.min(MAX_SEGMENTS);

        device.pairs().insert(number, Arc::clone(&status));
        let pair = Self {
            raw,
            number,
            state: State::Reset,
            status,
            port: 1,
            sequence: 0,
            reads_out: 0,
            device: Arc::clone(device),
        };
        Ok((pair, capacities))
    }

    #[inline]
    pub fn state(&self) -> State {
        let has_failed = self.status.has_failed.load(Relaxed);
        if has_failed { State::Error } else { self.state }
    }

    /// The endpoint has the port's first GID, which is a path's source unless it names another.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let driver = self.device.driver()?;
        let mut endpoint = Endpoint::default();
        endpoint.number = self.number;
        endpoint.sequence = self.sequence;
        endpoint.lid = driver.port(self.port)?.lid;
        endpoint.gid = self.device.gids(driver, self.port, 1)[0].unwrap_or_default();
        Ok(endpoint)
    }

    pub fn modify(&mut self, transition: &Transition) -> Result<()> {
        let driver = self.device.driver()?;
        let mut apply = |change: ModifyQp| driver.modify(&mut self.raw, &change);
        match *transition {
            Transition::Reset => {
                apply(ModifyQp::to(abi::QPS_RESET))?;
                self.status.has_failed.store(false, Relaxed);
            }
            Transition::Init { port, access } => {
                self.sequence = random_sequence()?;
                apply(ModifyQp::init(port, access))?;
                self.port = port;
            }
            Transition::ReadyToReceive(ref path) => {
                let max_reads = self.device.attributes.max_reads;
                let mut change =
                    ModifyQp::ready_to_receive(self.port, path, || driver.port(self.port))?;
                change.max_dest_rd_atomic = path.reads_in.min(max_reads);
                apply(change)?;
                self.sequence = path.sequence.unwrap_or(self.sequence);
                self.reads_out = path.reads_out.min(max_reads);
            }
            Transition::ReadyToSend(retries) => {
                let (sequence, reads) = (self.sequence, self.reads_out);
                apply(ModifyQp::ready_to_send(sequence, reads, retries))?;
            }
            Transition::Error => {
                // Recorded first, in case the device no longer takes commands.
                self.status.fail();
                // The kernel has no step from reset to error.
                if self.state == State::Reset {
                    apply(ModifyQp::init(self.port, Access::empty()))?;
                }
                apply(ModifyQp::to(abi::QPS_ERR))?;
            }
            _ => return Err(Error::Invalid("the device has no such transition")),
        }
        self.state = transition.target();
        Ok(())
    }

    #[inline]
    pub fn post_send(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        let driver = self.device.own_driver().ok_or(post_error(Errno::ACCESS))?;
        let posted = work::translate(request, |work| driver.post_send(&mut self.raw, work));
        posted.unwrap_or(Err(Errno::OPNOTSUPP)).map_err(post_error)
    }

    pub fn post_receives(&mut self, work: Receives<'_>) -> Result<(), PostError> {
        let driver = self.device.own_driver().ok_or(post_error(Errno::ACCESS))?;
        work::without_empty(work.into, |into| {
            driver.post_receives(&mut self.raw, Receives { into, ..work })
        })
        .map_err(post_error)?;
        // Posting a receive does not enter the kernel, so a software device flushes it only when
        // the pair is put in the error state again.
        if self.state() == State::Error && self.device.attributes.is_software {
            let flushed = driver.modify(&mut self.raw, &ModifyQp::to(abi::QPS_ERR));
            flushed.map_err(|error| PostError::Device {
                errno: error.errno(),
            })?;
        }
        Ok(())
    }
}

impl<D: Driver> Drop for Pair<D> {
    fn drop(&mut self) {
        if self.device.own_driver().is_some() {
            self.device.pairs().remove(&self.number);
        }
    }
}

#[inline]
fn post_error(errno: Errno) -> PostError {
    match errno {
        Errno::NOMEM => PostError::QueueFull,
        _ => PostError::Device {
            errno: errno.raw_os_error(),
        },
    }
}

/// A random first sequence number, so that late packets of an earlier pair with this number are
/// dropped.
fn random_sequence() -> Result<u32> {
    let mut bytes = [0; 4];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(Error::from_call("getrandom"))?;
    Ok(u32::from_ne_bytes(bytes) & NUMBER_MASK)
}
