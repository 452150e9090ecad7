//! The `ibverbs` provider: any NIC, through libibverbs and its vendor's driver. The library is
//! loaded when the first device is opened. Its drivers issue the memory barriers that their NICs
//! need when they post and poll.
#![allow(unsafe_code)]

pub mod abi;
mod library;
mod owned;

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{Access, Capacities, Error, RegionKeys, Result, Segment, Window};
use rustix::io::Errno;
use zerocopy::FromZeros;

use self::library::{CallGuard, Library, pointer, status};
use self::owned::{Owned, take_over};
use crate::kernel::abi::{GidEntry, QPT_RC, WorkCompletion};
use crate::kernel::driver::{AsyncEvent, Driver, Limits, unless_empty};
use crate::kernel::provider::Kernel;
use crate::kernel::sysfs::Listing;
use crate::kernel::transition::{ModifyQp, RawPort};
use crate::kernel::work::{Receives, WorkData, WorkRequest};

pub type Ibverbs = Kernel<Context>;

/// How many receives are posted in one call, and so under one lock and with one doorbell.
const BATCH: usize = 64;

pub struct Context {
    context: Owned<abi::Context>,
    operations: abi::Operations,
    file: Descriptor,
    _events: Descriptor,
}

/// The descriptor is held so that it outlives the library's object.
type Channel = (Owned<abi::CompChannel>, Arc<Descriptor>);

/// Calls a function of libibverbs that returns a status.
macro_rules! call {
    ($this:ident.$function:ident($($argument:expr),*)) => {{
        let _guard = CallGuard::begin();
        status(($this.context.library.$function)($($argument),*))
            .map_err(Error::from_call(stringify!($function)))
    }};
}

/// Calls a function of libibverbs that returns a new object, and takes ownership of that.
macro_rules! create {
    ($this:ident.$function:ident($($argument:expr),*)) => {{
        let (_guard, library) = (CallGuard::begin(), $this.context.library);
        pointer((library.$function)($($argument),*))
            .map(|raw| Owned::new(raw, library))
            .map_err(Error::from_call(stringify!($function)))
    }};
}

impl Driver for Context {
    const NAME: &str = "ibverbs";

    type Domain = Owned<abi::Pd>;
    type Region = Owned<abi::Mr>;
    type Channel = Channel;
    type Queue = Owned<abi::Cq>;
    type Pair = Owned<abi::Qp>;

    fn open(listing: &Listing) -> Result<Self> {
        let library = Library::get()?;
        let raw = library.open(&listing.name)?;
        // SAFETY: the context is new and ours alone, with both of its descriptors open.
        unsafe {
            let context = Owned::new(raw, library);
            let file = take_over(&raw mut (*raw).cmd_fd);
            let events = take_over(&raw mut (*raw).async_fd);
            Ok(Self {
                operations: (*raw).ops,
                file: file?,
                _events: events?,
                context,
            })
        }
    }

    fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn limits(&self) -> Result<Limits> {
        let mut device = abi::DeviceAttr::new_zeroed();
        // SAFETY: the context is live, and the attributes are writable.
        unsafe { call!(self.ibv_query_device(self.context.raw(), &mut device)) }?;
        Ok(Limits {
            ports: device.phys_port_cnt,
            requests: device.max_qp_wr,
            segments: device.max_sge,
            completions: device.max_cqe,
            regions: device.max_mr,
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom),
        })
    }

    fn port(&self, number: u8) -> Result<RawPort> {
        let mut port = abi::PortAttr::new_zeroed();
        // SAFETY: the context is live, and the attributes are writable.
        unsafe { call!(self.ibv_query_port(self.context.raw(), number, &mut port)) }?;
        Ok(RawPort {
            state: port.state as u8,
            link_layer: port.link_layer,
            flags: port.flags,
            mtu: port.active_mtu as u8,
            max_message: port.max_msg_sz,
            lid: port.lid,
            gid_table_len: port.gid_tbl_len,
        })
    }

    fn gids(&self, into: &mut [GidEntry]) -> Option<usize> {
        let query = self.context.library.query_gid_table?;
        let (room, size) = (into.len(), size_of::<GidEntry>());
        let _guard = CallGuard::begin();
        // SAFETY: the context is live, and `room` entries of that size are writable.
        let count = unsafe { query(self.context.raw(), into.as_mut_ptr(), room, 0, size) };
        count.try_into().ok()
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let library = self.context.library;
        let _guard = CallGuard::begin();
        let mut event = abi::AsyncEvent {
            element: abi::Element {
                qp: ptr::null_mut(),
            },
            event_type: 0,
        };
        // SAFETY: the context is live, and the event is writable.
        let read = status(unsafe { (library.ibv_get_async_event)(self.context.raw(), &mut event) });
        Ok(unless_empty("ibv_get_async_event", read)?.map(|()| {
            let kind = event.event_type;
            // SAFETY: the kind says what the element is, and destroying a pair waits for the
            // acknowledgement.
            unsafe {
                let subject = if AsyncEvent::is_pair_failure(kind) {
                    (*event.element.qp).qp_context as u64
                } else {
                    event.element.port_num as u64
                };
                (library.ibv_ack_async_event)(&mut event);
                AsyncEvent { kind, subject }
            }
        }))
    }

    fn create_domain(&self) -> Result<Self::Domain> {
        // SAFETY: the context is live, and the domain is new.
        unsafe { create!(self.ibv_alloc_pd(self.context.raw())) }
    }

    fn register(
        &self,
        domain: &Self::Domain,
        memory: Window<'_>,
        access: Access,
    ) -> Result<(Self::Region, RegionKeys)> {
        let (start, len) = (memory.as_ptr().cast(), memory.len());
        let address = memory.as_ptr().expose_provenance() as u64;
        // Relaxed ordering is not asked for: a message must not overtake the writes before it.
        // SAFETY: the domain is live, the region is new, and the memory expects a device's writes.
        let (region, local, remote) = unsafe {
            let region = create!(self.ibv_reg_mr(domain.raw(), start, len, access.bits()))?;
            let raw = region.raw();
            (region, (*raw).lkey, (*raw).rkey)
        };
        Ok((region, RegionKeys::new(address, local, remote)))
    }

    fn create_channel(&self) -> Result<(Channel, Arc<Descriptor>)> {
        // SAFETY: the context is live, and the channel is new, with an open descriptor.
        let (descriptor, channel) = unsafe {
            let channel = create!(self.ibv_create_comp_channel(self.context.raw()))?;
            (Arc::new(take_over(&raw mut (*channel.raw()).fd)?), channel)
        };
        Ok(((channel, Arc::clone(&descriptor)), descriptor))
    }

    fn next_tag(&self, channel: &Channel) -> Result<Option<u64>> {
        let library = self.context.library;
        let _guard = CallGuard::begin();
        let (mut queue, mut tag) = (ptr::null_mut(), 0);
        // SAFETY: the channel is live, and both results are writable.
        let read = unsafe { (library.ibv_get_cq_event)(channel.0.raw(), &mut queue, &mut tag) };
        Ok(unless_empty("ibv_get_cq_event", status(read))?.map(|()| {
            // SAFETY: destroying the queue waits for this.
            unsafe { (library.ibv_ack_cq_events)(queue, 1) };
            tag as u64
        }))
    }

    fn create_queue(&self, capacity: u32, channel: Option<(&Channel, u64)>) -> Result<Self::Queue> {
        let (channel, tag) = channel.map_or((ptr::null_mut(), 0), |(channel, tag)| {
            (channel.0.raw(), tag as usize)
        });
        let (context, capacity) = (self.context.raw(), capacity as c_int);
        // SAFETY: the context and any channel are live, and the queue is new.
        unsafe { create!(self.ibv_create_cq(context, capacity, tag, channel, 0)) }
    }

    #[inline]
    fn poll(&self, queue: &Self::Queue) -> Result<Option<WorkCompletion>, Errno> {
        let mut entry = WorkCompletion::new_zeroed();
        let _guard = CallGuard::begin();
        // SAFETY: the queue is live, and one entry is writable.
        match unsafe { (self.operations.poll_cq)(queue.raw(), 1, &mut entry) } {
            0 => Ok(None),
            1.. => Ok(Some(entry)),
            _ => Err(Errno::IO),
        }
    }

    fn arm(&self, queue: &Self::Queue) -> Result<()> {
        let _guard = CallGuard::begin();
        // SAFETY: the queue is live.
        status(unsafe { (self.operations.req_notify_cq)(queue.raw(), 0) })
            .map_err(Error::from_call("ibv_req_notify_cq"))
    }

    fn create_pair(
        &self,
        domain: &Self::Domain,
        [sends, receives]: [&Self::Queue; 2],
        capacities: &mut Capacities,
        cookie: u64,
    ) -> Result<(Self::Pair, u32)> {
        let mut wanted = abi::QpInitAttr {
            qp_context: cookie as usize,
            send_cq: sends.raw(),
            recv_cq: receives.raw(),
            cap: abi::QpCap {
                max_send_wr: capacities.send_requests,
                max_recv_wr: capacities.receive_requests,
                max_send_sge: capacities.send_segments,
                max_recv_sge: capacities.receive_segments,
                max_inline_data: capacities.inline_bytes,
            },
            qp_type: QPT_RC.into(),
            ..FromZeros::new_zeroed()
        };
        // SAFETY: the domain and the queues are live, and the pair is new.
        let (number, pair) = unsafe {
            let pair = create!(self.ibv_create_qp(domain.raw(), &mut wanted))?;
            ((*pair.raw()).qp_num, pair)
        };
        capacities.send_requests = wanted.cap.max_send_wr;
        capacities.receive_requests = wanted.cap.max_recv_wr;
        capacities.send_segments = wanted.cap.max_send_sge;
        capacities.receive_segments = wanted.cap.max_recv_sge;
        capacities.inline_bytes = wanted.cap.max_inline_data;
        Ok((pair, number))
    }

    fn modify(&self, pair: &mut Self::Pair, change: &ModifyQp) -> Result<()> {
        let mut attributes = abi::qp_attributes(change);
        // SAFETY: the pair is live, and the attributes are whole.
        unsafe { call!(self.ibv_modify_qp(pair.raw(), &mut attributes, change.attr_mask)) }
    }

    #[inline]
    fn post_send(&self, pair: &mut Self::Pair, work: &WorkRequest<'_>) -> Result<(), Errno> {
        let inline;
        let list = match work.data {
            WorkData::Segments(list) => list,
            WorkData::Inline(bytes) => {
                inline = [Segment {
                    address: bytes.as_ptr().expose_provenance() as u64,
                    len: bytes.len() as u32,
                    key: 0,
                }];
                &inline
            }
        };
        let mut request = abi::SendWr {
            wr_id: work.id,
            sg_list: list.as_ptr(),
            num_sge: list.len() as c_int,
            opcode: work.opcode,
            send_flags: work.flags,
            imm_data: work.immediate,
            remote_addr: work.remote.address,
            rkey: work.remote.key,
            ..FromZeros::new_zeroed()
        };
        let (_guard, mut refused) = (CallGuard::begin(), ptr::null_mut());
        // SAFETY: the pair is live, and the request, its list and any inline bytes outlast the
        // call. The device checks other addresses against their keys.
        status(unsafe { (self.operations.post_send)(pair.raw(), &mut request, &mut refused) })
    }

    fn post_receives(&self, pair: &mut Self::Pair, work: Receives<'_>) -> Result<(), Errno> {
        let mut batch = [const { std::mem::MaybeUninit::<abi::RecvWr>::uninit() }; BATCH];
        let mut left = work.count as usize;
        while left > 0 {
            let now = left.min(BATCH);
            let mut first = ptr::null_mut();
            for place in &mut batch[..now] {
                first = place.write(abi::RecvWr {
                    wr_id: work.id,
                    next: first,
                    sg_list: work.into.as_ptr(),
                    num_sge: work.into.len() as c_int,
                });
            }
            let (_guard, mut refused) = (CallGuard::begin(), ptr::null_mut());
            // SAFETY: the pair is live, and the chain and its list outlast the call.
            status(unsafe { (self.operations.post_recv)(pair.raw(), first, &mut refused) })?;
            left -= now;
        }
        Ok(())
    }
}
