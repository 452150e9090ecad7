//! The kernel's uverbs interface, spoken directly. Set-up is the same for every device, so a
//! [`Native`] driver supplies only its queues.

pub mod abi;
mod file;

use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{Access, Capacities, Error, RegionKeys, Result, Segment, Window};
use rustix::io::Errno;
use zerocopy::FromZeros;

pub use self::file::File;
use self::file::{Handle, PLAIN, Response};
use crate::kernel::abi::{GidEntry, QPT_RC, WorkCompletion};
use crate::kernel::sysfs::Listing;
use crate::kernel::{AsyncEvent, Change, Driver, Limits, Port, Work, unless_empty};

/// The part of a driver that is its own.
pub trait Native: Send + Sync + 'static {
    const NAME: &str;
    /// The kernel refuses our commands if the device has another driver.
    const DRIVER_ID: u32;
    const ABI_VERSION: u32;

    /// What the driver adds to the kernel's response when a queue or a pair is made.
    type QueueResponse: Response;
    type PairResponse: Response;
    type Completions: Send + Sync;
    type Requests: Send + Sync;

    fn map_queue(file: &File, response: Self::QueueResponse) -> Result<Self::Completions>;
    fn map_pair(file: &File, response: Self::PairResponse) -> Result<Self::Requests>;
    fn poll(queue: &Self::Completions) -> Option<WorkCompletion>;
    /// As in [`Driver`]. `doorbell` tells the kernel that there is work.
    fn post_send(
        pair: &mut Self::Requests,
        work: &Work<'_>,
        doorbell: impl FnOnce() -> Result<(), Errno>,
    ) -> Result<(), Errno>;
    fn post_receives(
        pair: &mut Self::Requests,
        id: u64,
        into: &[Segment],
        count: u32,
    ) -> Result<(), Errno>;
}

pub struct Context<N> {
    file: Arc<File>,
    events: Descriptor,
    driver: PhantomData<N>,
}

/// One of the kernel's objects, with the driver's queues for it.
pub struct Mapped<T> {
    handle: Handle,
    queues: T,
}

impl<N: Native> Driver for Context<N> {
    const NAME: &str = N::NAME;

    type Domain = Handle;
    type Region = Handle;
    type Channel = Arc<Descriptor>;
    type Queue = Mapped<N::Completions>;
    type Pair = Mapped<N::Requests>;

    fn open(listing: &Listing) -> Result<Self> {
        let (name, theirs, ours) = (&listing.name, listing.abi_version, N::ABI_VERSION);
        if theirs != ours {
            let cause = format!("the driver of {name} has interface version {theirs}, not {ours}");
            return Err(Error::Driver(cause));
        }
        let (file, events) = File::open(listing, N::DRIVER_ID)?;
        Ok(Self {
            file: Arc::new(file),
            events,
            driver: PhantomData,
        })
    }

    fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn limits(&self) -> Result<Limits> {
        let device: abi::QueryDeviceResponse = (self.file.command(abi::QUERY_DEVICE, PLAIN))
            .map_err(Error::from_call("querying the device"))?;
        Ok(Limits {
            ports: device.phys_port_cnt,
            requests: device.max_qp_wr,
            segments: device.max_sge,
            completions: device.max_cqe,
            regions: device.max_mr,
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom),
        })
    }

    fn port(&self, port_num: u8) -> Result<Port> {
        let request = abi::QueryPort {
            port_num,
            ..FromZeros::new_zeroed()
        };
        let port: abi::QueryPortResponse = (self.file.command(abi::QUERY_PORT, &request))
            .map_err(Error::from_call("querying the port"))?;
        Ok(Port {
            state: port.state,
            link_layer: port.link_layer,
            flags: port.flags,
            mtu: port.active_mtu,
            max_message: port.max_msg_sz,
            lid: port.lid,
            gid_table_len: port.gid_tbl_len,
        })
    }

    fn gids(&self, into: &mut [GidEntry]) -> Option<usize> {
        self.file.gids(into).ok()
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        Ok(
            read_event(&self.events)?.map(|event: abi::AsyncEvent| AsyncEvent {
                kind: event.event_type,
                subject: event.element,
            }),
        )
    }

    fn create_domain(&self) -> Result<Handle> {
        let domain: abi::AllocPdResponse = (self.file.command(abi::ALLOC_PD, PLAIN))
            .map_err(Error::from_call("creating a protection domain"))?;
        let destroy = |file: &File, id| file.command(abi::DEALLOC_PD, &id);
        Ok(Handle::new(&self.file, domain.pd_handle, destroy))
    }

    fn register(
        &self,
        domain: &Handle,
        memory: Window<'_>,
        access: Access,
    ) -> Result<(Handle, RegionKeys)> {
        let address = memory.as_ptr().expose_provenance() as u64;
        let request = abi::RegMr {
            response: 0,
            start: address,
            length: memory.len() as u64,
            hca_va: address,
            pd_handle: domain.id,
            access_flags: access.bits(),
        };
        let region: abi::RegMrResponse = (self.file.command(abi::REG_MR, &request))
            .map_err(Error::from_call("registering memory"))?;
        let keys = RegionKeys::new(address, region.lkey, region.rkey);
        let destroy = |file: &File, id| file.command(abi::DEREG_MR, &id);
        Ok((Handle::new(&self.file, region.mr_handle, destroy), keys))
    }

    fn create_channel(&self) -> Result<(Self::Channel, Arc<Descriptor>)> {
        let descriptor = Arc::new(self.file.create_channel()?);
        Ok((Arc::clone(&descriptor), descriptor))
    }

    fn next_tag(&self, channel: &Self::Channel) -> Result<Option<u64>> {
        Ok(read_event(channel)?.map(|event: abi::CompletionEvent| event.cq_handle))
    }

    fn create_queue(
        &self,
        capacity: u32,
        channel: Option<(&Self::Channel, u64)>,
    ) -> Result<Self::Queue> {
        let request = abi::CreateCq {
            user_handle: channel.map_or(0, |(_, tag)| tag),
            cqe: capacity,
            comp_channel: channel.map_or(-1, |(channel, _)| channel.as_raw_fd()),
            ..FromZeros::new_zeroed()
        };
        let (queue, extra): (abi::CreateCqResponse, _) =
            (self.file.driver_command(abi::CREATE_CQ, &request))
                .map_err(Error::from_call("creating a completion queue"))?;
        let handle = Handle::new(&self.file, queue.cq_handle, |file, cq_handle| {
            let request = abi::DestroyCq {
                cq_handle,
                ..FromZeros::new_zeroed()
            };
            file.command::<abi::DestroyCqResponse>(abi::DESTROY_CQ, &request)
                .map(drop)
        });
        let queues = N::map_queue(&self.file, extra)?;
        Ok(Mapped { handle, queues })
    }

    #[inline]
    fn poll(&self, queue: &Self::Queue) -> Result<Option<WorkCompletion>, Errno> {
        Ok(N::poll(&queue.queues))
    }

    fn arm(&self, queue: &Self::Queue) -> Result<()> {
        let request = abi::ReqNotifyCq {
            cq_handle: queue.handle.id,
            solicited_only: 0,
        };
        let armed = self.file.command(abi::REQ_NOTIFY_CQ, &request);
        armed.map_err(Error::from_call("arming a completion queue"))
    }

    fn create_pair(
        &self,
        domain: &Handle,
        [sends, receives]: [&Self::Queue; 2],
        capacities: &mut Capacities,
        cookie: u64,
    ) -> Result<(Self::Pair, u32)> {
        let request = abi::CreateQp {
            user_handle: cookie,
            pd_handle: domain.id,
            send_cq_handle: sends.handle.id,
            recv_cq_handle: receives.handle.id,
            max_send_wr: capacities.send_requests,
            max_recv_wr: capacities.receive_requests,
            max_send_sge: capacities.send_segments,
            max_recv_sge: capacities.receive_segments,
            max_inline_data: capacities.inline_bytes,
            qp_type: QPT_RC,
            ..FromZeros::new_zeroed()
        };
        let (pair, extra): (abi::CreateQpResponse, _) =
            (self.file.driver_command(abi::CREATE_QP, &request))
                .map_err(Error::from_call("creating a queue pair"))?;
        let handle = Handle::new(&self.file, pair.qp_handle, |file, qp_handle| {
            let request = abi::DestroyQp {
                qp_handle,
                ..FromZeros::new_zeroed()
            };
            file.command::<abi::DestroyQpResponse>(abi::DESTROY_QP, &request)
                .map(drop)
        });
        capacities.send_requests = pair.max_send_wr;
        capacities.receive_requests = pair.max_recv_wr;
        capacities.send_segments = pair.max_send_sge;
        capacities.receive_segments = pair.max_recv_sge;
        capacities.inline_bytes = pair.max_inline_data;
        let queues = N::map_pair(&self.file, extra)?;
        Ok((Mapped { handle, queues }, pair.qpn))
    }

    fn modify(&self, pair: &mut Self::Pair, change: &Change) -> Result<()> {
        let route = &change.route;
        let request = abi::ModifyQp {
            dest: abi::Destination {
                dgid: route.gid,
                flow_label: route.flow_label,
                dlid: route.lid,
                reserved: 0,
                sgid_index: route.source_gid_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
                sl: route.service_level,
                src_path_bits: route.source_path_bits,
                static_rate: route.static_rate,
                is_global: route.is_global.into(),
                port_num: change.port,
            },
            qp_handle: pair.handle.id,
            attr_mask: change.mask,
            rq_psn: change.receive_sequence,
            sq_psn: change.send_sequence,
            dest_qp_num: change.peer_number,
            qp_access_flags: change.access,
            pkey_index: change.partition_index,
            qp_state: change.state,
            path_mtu: change.mtu,
            max_rd_atomic: change.reads_out,
            max_dest_rd_atomic: change.reads_in,
            min_rnr_timer: change.not_ready_delay,
            port_num: change.port,
            timeout: change.retries.timeout,
            retry_cnt: change.retries.transport,
            rnr_retry: change.retries.receiver_not_ready,
            ..FromZeros::new_zeroed()
        };
        let modified = self.file.command(abi::MODIFY_QP, &request);
        modified.map_err(Error::from_call("changing a queue pair's state"))
    }

    #[inline]
    fn post_send(&self, pair: &mut Self::Pair, work: &Work<'_>) -> Result<(), Errno> {
        let qp_handle = pair.handle.id;
        N::post_send(&mut pair.queues, work, || {
            let request = abi::PostSend {
                qp_handle,
                // The kernel checks this, and allocates that much, even with no request to read.
                wqe_size: size_of::<abi::SendRequest>() as u32,
                ..FromZeros::new_zeroed()
            };
            match self
                .file
                .command::<abi::PostSendResponse>(abi::POST_SEND, &request)
            {
                Ok(_) => Ok(()),
                // The request is in the queue, so this must not look like a full one.
                Err(Errno::NOMEM) => Err(Errno::NOBUFS),
                Err(errno) => Err(errno),
            }
        })
    }

    #[inline]
    fn post_receives(
        &self,
        pair: &mut Self::Pair,
        id: u64,
        into: &[Segment],
        count: u32,
    ) -> Result<(), Errno> {
        N::post_receives(&mut pair.queues, id, into, count)
    }
}

/// The kernel needs no acknowledgement: that is libibverbs's way of guarding its pointers.
fn read_event<E: Response>(descriptor: &Descriptor) -> Result<Option<E>> {
    let mut event = E::new_zeroed();
    let read = rustix::io::read(descriptor, event.as_mut_bytes());
    Ok(unless_empty("reading an event", read)?.map(|_| event))
}
