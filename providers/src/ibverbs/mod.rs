//! Any card, through libibverbs and its vendor's driver. The library is loaded when the first device
//! is opened, and its drivers order memory for their cards when they post and poll.
#![allow(unsafe_code)]

pub mod abi;
mod change;
mod handles;
mod library;

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_verbs::{Access, Capacities, Error, RegionKeys, Result, Segment, Window};
use rustix::io::Errno;
use zerocopy::FromZeros;

use self::handles::{Destroy, Handle, take_over};
use self::library::{Call, Library, pointer, status};
use crate::kernel::abi::{GidEntry, QPT_RC, WorkCompletion};
use crate::kernel::sysfs::Listing;
use crate::kernel::{
    AsyncEvent, Change, Data, Driver, Kernel, Limits, Port, Process, Work, is_pair_failure,
    unless_empty,
};

pub type Ibverbs = Kernel<Context>;

/// Receives in one call, and so under one lock and one doorbell.
const BATCH: usize = 64;

pub struct Context {
    handle: Handle<abi::Context>,
    operations: abi::Operations,
    file: Descriptor,
    _events: Descriptor,
}

pub struct Channel {
    handle: Handle<abi::CompChannel>,
    _descriptor: Arc<Descriptor>,
}

/// Calls a function of the library, or of its driver, and checks the result with `$check`.
macro_rules! call {
    ($check:ident, $function:expr, $($argument:expr),*) => {{
        let _call = Call::begin();
        $check(($function)($($argument),*))
    }};
}

impl Context {
    fn library(&self) -> &'static Library {
        self.handle.library
    }

    /// # Safety
    /// As for [`Handle::new`].
    unsafe fn own<T: Destroy>(
        &self,
        call: &'static str,
        made: Result<*mut T, Errno>,
    ) -> Result<Handle<T>> {
        let raw = made.map_err(Error::from_call(call))?;
        // SAFETY: the caller vouches for it.
        Ok(unsafe { Handle::new(raw, self.library(), self.handle.process) })
    }
}

impl Driver for Context {
    const NAME: &str = "ibverbs";

    type Domain = Handle<abi::Pd>;
    type Region = Handle<abi::Mr>;
    type Channel = Channel;
    type Queue = Handle<abi::Cq>;
    type Pair = Handle<abi::Qp>;

    fn open(listing: &Listing) -> Result<Self> {
        let (library, process) = (Library::get()?, Process::current()?);
        let raw = library.open(&listing.name, process)?;
        // SAFETY: the context is new and ours alone, with both of its descriptors open.
        unsafe {
            let handle = Handle::new(raw, library, process);
            let file = take_over(&raw mut (*raw).cmd_fd);
            let events = take_over(&raw mut (*raw).async_fd);
            Ok(Self {
                operations: (*raw).ops,
                file: file?,
                _events: events?,
                handle,
            })
        }
    }

    fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    fn limits(&self) -> Result<Limits> {
        let mut device = abi::DeviceAttr::new_zeroed();
        // SAFETY: the context is live, and the attributes are writable.
        unsafe {
            call!(
                status,
                self.library().ibv_query_device,
                self.handle.raw(),
                &mut device
            )
        }
        .map_err(Error::from_call("ibv_query_device"))?;
        Ok(Limits {
            ports: device.phys_port_cnt,
            requests: device.max_qp_wr,
            segments: device.max_sge,
            completions: device.max_cqe,
            regions: device.max_mr,
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom),
        })
    }

    fn port(&self, number: u8) -> Result<Port> {
        let mut port = abi::PortAttr::new_zeroed();
        // SAFETY: the context is live, and the attributes are writable.
        unsafe {
            call!(
                status,
                self.library().ibv_query_port,
                self.handle.raw(),
                number,
                &mut port
            )
        }
        .map_err(Error::from_call("ibv_query_port"))?;
        Ok(Port {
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
        let query = self.library().query_gid_table?;
        let (room, size) = (into.len(), size_of::<GidEntry>());
        let _call = Call::begin();
        // SAFETY: the context is live, and `room` entries of that size are writable.
        let count = unsafe { query(self.handle.raw(), into.as_mut_ptr(), room, 0, size) };
        count.try_into().ok()
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let library = self.library();
        let _call = Call::begin();
        let mut event = abi::AsyncEvent {
            element: abi::Element {
                qp: ptr::null_mut(),
            },
            event_type: 0,
        };
        // SAFETY: the context is live, and the event is writable.
        let read = status(unsafe { (library.ibv_get_async_event)(self.handle.raw(), &mut event) });
        Ok(unless_empty("ibv_get_async_event", read)?.map(|()| {
            let kind = event.event_type;
            // SAFETY: the kind says what the element is, and destroying a pair waits for the
            // acknowledgement.
            unsafe {
                let subject = if is_pair_failure(kind) {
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
        let create = self.library().ibv_alloc_pd;
        // SAFETY: the context is live, and the domain is new.
        unsafe { self.own("ibv_alloc_pd", call!(pointer, create, self.handle.raw())) }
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
            let made = call!(
                pointer,
                self.library().ibv_reg_mr,
                domain.raw(),
                start,
                len,
                access.bits()
            );
            let region = self.own("ibv_reg_mr", made)?;
            let raw = region.raw();
            (region, (*raw).lkey, (*raw).rkey)
        };
        Ok((region, RegionKeys::new(address, local, remote)))
    }

    fn create_channel(&self) -> Result<(Channel, Arc<Descriptor>)> {
        // SAFETY: the context is live, and the channel is new, with an open descriptor.
        let (descriptor, handle) = unsafe {
            let made = call!(
                pointer,
                self.library().ibv_create_comp_channel,
                self.handle.raw()
            );
            let handle = self.own("ibv_create_comp_channel", made)?;
            (Arc::new(take_over(&raw mut (*handle.raw()).fd)?), handle)
        };
        let _descriptor = Arc::clone(&descriptor);
        Ok((
            Channel {
                handle,
                _descriptor,
            },
            descriptor,
        ))
    }

    fn next_tag(&self, channel: &Channel) -> Result<Option<u64>> {
        let library = self.library();
        let _call = Call::begin();
        let (mut queue, mut tag) = (ptr::null_mut(), 0);
        // SAFETY: the channel is live, and both results are writable.
        let read =
            unsafe { (library.ibv_get_cq_event)(channel.handle.raw(), &mut queue, &mut tag) };
        Ok(unless_empty("ibv_get_cq_event", status(read))?.map(|()| {
            // SAFETY: destroying the queue waits for this.
            unsafe { (library.ibv_ack_cq_events)(queue, 1) };
            tag as u64
        }))
    }

    fn create_queue(&self, capacity: u32, channel: Option<(&Channel, u64)>) -> Result<Self::Queue> {
        let (channel, tag) = channel.map_or((ptr::null_mut(), 0), |(channel, tag)| {
            (channel.handle.raw(), tag as usize)
        });
        let create = self.library().ibv_create_cq;
        // SAFETY: the context and any channel are live, and the queue is new.
        unsafe {
            let made = call!(
                pointer,
                create,
                self.handle.raw(),
                capacity as c_int,
                tag,
                channel,
                0
            );
            self.own("ibv_create_cq", made)
        }
    }

    #[inline]
    fn poll(&self, queue: &Self::Queue) -> Result<Option<WorkCompletion>, Errno> {
        let mut entry = WorkCompletion::new_zeroed();
        let _call = Call::begin();
        // SAFETY: the queue is live, and one entry is writable.
        match unsafe { (self.operations.poll_cq)(queue.raw(), 1, &mut entry) } {
            0 => Ok(None),
            1.. => Ok(Some(entry)),
            _ => Err(Errno::IO),
        }
    }

    fn arm(&self, queue: &Self::Queue) -> Result<()> {
        // SAFETY: the queue is live.
        unsafe { call!(status, self.operations.req_notify_cq, queue.raw(), 0) }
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
            let made = call!(
                pointer,
                self.library().ibv_create_qp,
                domain.raw(),
                &mut wanted
            );
            let pair = self.own("ibv_create_qp", made)?;
            ((*pair.raw()).qp_num, pair)
        };
        capacities.send_requests = wanted.cap.max_send_wr;
        capacities.receive_requests = wanted.cap.max_recv_wr;
        capacities.send_segments = wanted.cap.max_send_sge;
        capacities.receive_segments = wanted.cap.max_recv_sge;
        capacities.inline_bytes = wanted.cap.max_inline_data;
        Ok((pair, number))
    }

    fn modify(&self, pair: &mut Self::Pair, change: &Change) -> Result<()> {
        let mut attributes = change::attributes(change);
        // SAFETY: the pair is live, and the attributes are whole.
        unsafe {
            call!(
                status,
                self.library().ibv_modify_qp,
                pair.raw(),
                &mut attributes,
                change.mask
            )
        }
        .map_err(Error::from_call("ibv_modify_qp"))
    }

    #[inline]
    fn post_send(&self, pair: &mut Self::Pair, work: &Work<'_>) -> Result<(), Errno> {
        let inline;
        let list = match work.data {
            Data::Segments(list) => list,
            Data::Inline(bytes) => {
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
        // SAFETY: the pair is live, and the request, its list and any inline bytes outlast the
        // call. The device checks other addresses against their keys.
        unsafe {
            call!(
                status,
                self.operations.post_send,
                pair.raw(),
                &mut request,
                &mut ptr::null_mut()
            )
        }
    }

    fn post_receives(
        &self,
        pair: &mut Self::Pair,
        id: u64,
        into: &[Segment],
        count: u32,
    ) -> Result<(), Errno> {
        let mut batch = [const { std::mem::MaybeUninit::<abi::RecvWr>::uninit() }; BATCH];
        let mut left = count as usize;
        while left > 0 {
            let now = left.min(BATCH);
            let mut first = ptr::null_mut();
            for place in &mut batch[..now] {
                first = place.write(abi::RecvWr {
                    wr_id: id,
                    next: first,
                    sg_list: into.as_ptr(),
                    num_sge: into.len() as c_int,
                });
            }
            // SAFETY: the pair is live, and the chain and its list outlast the call.
            unsafe {
                call!(
                    status,
                    self.operations.post_recv,
                    pair.raw(),
                    first,
                    &mut ptr::null_mut()
                )
            }?;
            left -= now;
        }
        Ok(())
    }
}
