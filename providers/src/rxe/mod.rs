//! The `rxe` provider: Soft-RoCE with no C library. Set-up goes through the kernel's uverbs
//! commands, and the data path through queues that the kernel maps into this process.

pub mod abi;
mod ring;
mod uverbs;
pub mod uverbs_abi;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{Access, Capacities, Error, RegionKeys, Result, Window};
use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use self::abi::{ReceiveEntry, SendEntry};
use self::ring::Ring;
use self::uverbs::{File, KernelObject, NO_ARGUMENTS, Response};
use self::uverbs_abi as cmd;
use crate::kernel::abi::{GidEntry, QPT_RC, WorkCompletion};
use crate::kernel::driver::{AsyncEvent, Driver, Limits, unless_empty};
use crate::kernel::provider::Kernel;
use crate::kernel::sysfs::Listing;
use crate::kernel::transition::{ModifyQp, RawPort};
use crate::kernel::work::{Receives, WorkRequest};

pub type Rxe = Kernel<Context>;

pub struct Context {
    file: Arc<File>,
    events: Descriptor,
}

pub struct Queue {
    object: KernelObject,
    ring: Ring,
}

pub struct Pair {
    object: KernelObject,
    sends: Ring,
    receives: Ring,
}

impl Driver for Context {
    const NAME: &str = "rxe";

    type Domain = KernelObject;
    type Region = KernelObject;
    type Channel = Arc<Descriptor>;
    type Queue = Queue;
    type Pair = Pair;

    fn open(listing: &Listing) -> Result<Self> {
        let (name, theirs, ours) = (&listing.name, listing.abi_version, abi::VERSION);
        if theirs != ours {
            let cause = format!("the driver of {name} has interface version {theirs}, not {ours}");
            return Err(Error::Driver(cause));
        }
        let (file, events) = File::open(listing)?;
        let file = Arc::new(file);
        Ok(Self { file, events })
    }

    fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn limits(&self) -> Result<Limits> {
        let device: cmd::QueryDeviceResponse = (self.file.command(cmd::QUERY_DEVICE, NO_ARGUMENTS))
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

    fn port(&self, port_num: u8) -> Result<RawPort> {
        let request = cmd::QueryPort {
            port_num,
            ..FromZeros::new_zeroed()
        };
        let port: cmd::QueryPortResponse = (self.file.command(cmd::QUERY_PORT, &request))
            .map_err(Error::from_call("querying the port"))?;
        Ok(RawPort {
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
        let event: Option<cmd::AsyncEvent> = read_event(&self.events)?;
        Ok(event.map(|event| AsyncEvent {
            kind: event.event_type,
            subject: event.element,
        }))
    }

    fn create_domain(&self) -> Result<KernelObject> {
        let domain: cmd::AllocPdResponse = (self.file.command(cmd::ALLOC_PD, NO_ARGUMENTS))
            .map_err(Error::from_call("creating a protection domain"))?;
        let destroy = |file: &File, id| file.command(cmd::DEALLOC_PD, &id);
        Ok(KernelObject::new(&self.file, domain.pd_handle, destroy))
    }

    fn register(
        &self,
        domain: &KernelObject,
        memory: Window<'_>,
        access: Access,
    ) -> Result<(KernelObject, RegionKeys)> {
        let address = memory.as_ptr().expose_provenance() as u64;
        let request = cmd::RegMr {
            response: 0,
            start: address,
            length: memory.len() as u64,
            hca_va: address,
            pd_handle: domain.id,
            access_flags: access.bits(),
        };
        let region: cmd::RegMrResponse = (self.file.command(cmd::REG_MR, &request))
            .map_err(Error::from_call("registering memory"))?;
        let keys = RegionKeys::new(address, region.lkey, region.rkey);
        let destroy = |file: &File, id| file.command(cmd::DEREG_MR, &id);
        let object = KernelObject::new(&self.file, region.mr_handle, destroy);
        Ok((object, keys))
    }

    fn create_channel(&self) -> Result<(Self::Channel, Arc<Descriptor>)> {
        let descriptor = Arc::new(self.file.create_channel()?);
        Ok((Arc::clone(&descriptor), descriptor))
    }

    fn next_tag(&self, channel: &Self::Channel) -> Result<Option<u64>> {
        Ok(read_event(channel)?.map(|event: cmd::CompletionEvent| event.cq_handle))
    }

    fn create_queue(&self, capacity: u32, channel: Option<(&Self::Channel, u64)>) -> Result<Queue> {
        let request = cmd::CreateCq {
            user_handle: channel.map_or(0, |(_, tag)| tag),
            cqe: capacity,
            comp_channel: channel.map_or(-1, |(channel, _)| channel.as_raw_fd()),
            ..FromZeros::new_zeroed()
        };
        let (queue, extra): (cmd::CreateCqResponse, abi::CreateCqResponse) =
            (self.file.driver_command(cmd::CREATE_CQ, &request))
                .map_err(Error::from_call("creating a completion queue"))?;
        let object = KernelObject::new(&self.file, queue.cq_handle, |file, cq_handle| {
            let request = cmd::DestroyCq {
                cq_handle,
                ..FromZeros::new_zeroed()
            };
            file.command::<cmd::DestroyCqResponse>(cmd::DESTROY_CQ, &request)
                .map(drop)
        });
        let ring = Ring::map(&self.file, &extra.mi, size_of::<WorkCompletion>())?;
        Ok(Queue { object, ring })
    }

    #[inline]
    fn poll(&self, queue: &Self::Queue) -> Result<Option<WorkCompletion>, Errno> {
        let mut entry = WorkCompletion::new_zeroed();
        Ok(queue.ring.pop(entry.as_mut_bytes()).map(|()| entry))
    }

    fn arm(&self, queue: &Self::Queue) -> Result<()> {
        let request = cmd::ReqNotifyCq {
            cq_handle: queue.object.id,
            solicited_only: 0,
        };
        let armed = self.file.command(cmd::REQ_NOTIFY_CQ, &request);
        armed.map_err(Error::from_call("arming a completion queue"))
    }

    fn create_pair(
        &self,
        domain: &KernelObject,
        [sends, receives]: [&Self::Queue; 2],
        capacities: &mut Capacities,
        cookie: u64,
    ) -> Result<(Self::Pair, u32)> {
        let request = cmd::CreateQp {
            user_handle: cookie,
            pd_handle: domain.id,
            send_cq_handle: sends.object.id,
            recv_cq_handle: receives.object.id,
            max_send_wr: capacities.send_requests,
            max_recv_wr: capacities.receive_requests,
            max_send_sge: capacities.send_segments,
            max_recv_sge: capacities.receive_segments,
            max_inline_data: capacities.inline_bytes,
            qp_type: QPT_RC,
            ..FromZeros::new_zeroed()
        };
        let (pair, extra): (cmd::CreateQpResponse, abi::CreateQpResponse) =
            (self.file.driver_command(cmd::CREATE_QP, &request))
                .map_err(Error::from_call("creating a queue pair"))?;
        let object = KernelObject::new(&self.file, pair.qp_handle, |file, qp_handle| {
            let request = cmd::DestroyQp {
                qp_handle,
                ..FromZeros::new_zeroed()
            };
            file.command::<cmd::DestroyQpResponse>(cmd::DESTROY_QP, &request)
                .map(drop)
        });
        capacities.send_requests = pair.max_send_wr;
        capacities.receive_requests = pair.max_recv_wr;
        capacities.send_segments = pair.max_send_sge;
        capacities.receive_segments = pair.max_recv_sge;
        capacities.inline_bytes = pair.max_inline_data;
        let mapped = Pair {
            object,
            sends: Ring::map(&self.file, &extra.sq_mi, size_of::<SendEntry>())?,
            receives: Ring::map(&self.file, &extra.rq_mi, size_of::<ReceiveEntry>())?,
        };
        Ok((mapped, pair.qpn))
    }

    fn modify(&self, pair: &mut Self::Pair, change: &ModifyQp) -> Result<()> {
        let mut request = *change;
        request.qp_handle = pair.object.id;
        let modified = self.file.command(cmd::MODIFY_QP, &request);
        modified.map_err(Error::from_call("changing a queue pair's state"))
    }

    #[inline]
    fn post_send(&self, pair: &mut Self::Pair, work: &WorkRequest<'_>) -> Result<(), Errno> {
        pair.sends.push_send(work)?;
        // A command with no request in it is the doorbell.
        let doorbell = cmd::PostSend {
            qp_handle: pair.object.id,
            // The kernel checks this, and allocates that much, even with no request to read.
            wqe_size: size_of::<cmd::SendRequest>() as u32,
            ..FromZeros::new_zeroed()
        };
        match self.file.command(cmd::POST_SEND, &doorbell) {
            Ok(cmd::PostSendResponse { .. }) => Ok(()),
            // The request is in the queue, so this must not look like a full one.
            Err(Errno::NOMEM) => Err(Errno::NOBUFS),
            Err(errno) => Err(errno),
        }
    }

    #[inline]
    fn post_receives(&self, pair: &mut Self::Pair, work: Receives<'_>) -> Result<(), Errno> {
        pair.receives.push_receives(work)
    }
}

/// Reads one event without blocking. The kernel needs no acknowledgement: that is libibverbs's way
/// of guarding its pointers.
fn read_event<E: Response>(descriptor: &Descriptor) -> Result<Option<E>> {
    let mut event = E::new_zeroed();
    let read = rustix::io::read(descriptor, event.as_mut_bytes());
    Ok(unless_empty("reading an event", read)?.map(|_| event))
}
