//! A device's file in `/dev/infiniband`, and how uverbs commands are sent to it.
//!
//! Commands go by `ioctl` (Linux 5.0), which unlike `write` works after a change of credentials.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rsocket_sys::Descriptor;
use rsocket_sys::generation::ForkGeneration;
use rsocket_verbs::{Error, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::abi::DRIVER_ID;
use super::uverbs_abi::{self as abi, Attribute, IoctlHeader};
use crate::kernel::abi::GidEntry;
use crate::kernel::sys::adopt;
use crate::kernel::sysfs::Listing;

const IOCTL: Opcode = abi::IOCTL as Opcode;
/// A command that holds nothing but the unused address of its response.
pub const NO_ARGUMENTS: &u64 = &0;

/// Plain bytes that the kernel fills in.
pub trait Response: FromBytes + IntoBytes {}
impl<T: FromBytes + IntoBytes> Response for T {}

pub struct File {
    descriptor: Descriptor,
    generation: ForkGeneration,
}

#[repr(C)]
struct Message {
    header: IoctlHeader,
    attributes: [Attribute; 4],
}

impl File {
    /// Opens the file and creates a context. Also returns the fd of its asynchronous events.
    pub fn open(listing: &Listing) -> Result<(Self, Descriptor)> {
        let path = format!("/dev/infiniband/{}", listing.node);
        let opened = rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        let failed = Error::from_call("opening the device's file in /dev/infiniband");
        let kept = Descriptor::long_lived(opened.map_err(failed)?);
        let file = Self {
            descriptor: kept.map_err(Error::from_call("moving a descriptor"))?,
            generation: ForkGeneration::current(),
        };
        let context: abi::GetContextResponse = file
            .command(abi::GET_CONTEXT, NO_ARGUMENTS)
            .map_err(Error::from_call("creating a uverbs context"))?;
        // SAFETY: the kernel has just opened it for us.
        Ok((file, unsafe { adopt(context.async_fd) }?))
    }

    pub fn create_channel(&self) -> Result<Descriptor> {
        let channel: abi::CreateChannelResponse = self
            .command(abi::CREATE_COMP_CHANNEL, NO_ARGUMENTS)
            .map_err(Error::from_call("creating a completion channel"))?;
        // SAFETY: the kernel has just opened it for us.
        unsafe { adopt(channel.fd) }
    }

    #[inline]
    pub fn command<R: Response>(
        &self,
        code: u64,
        request: &(impl IntoBytes + Immutable),
    ) -> Result<R, Errno> {
        self.driver_command(code, request)
            .map(|(response, ())| response)
    }

    /// A command to whose response the driver adds one of its own.
    pub fn driver_command<R: Response, X: Response>(
        &self,
        code: u64,
        request: &(impl IntoBytes + Immutable),
    ) -> Result<(R, X), Errno> {
        let (mut response, mut extra) = (R::new_zeroed(), X::new_zeroed());
        let attributes = [
            input(abi::ATTR_WRITE_CMD, code.as_bytes()),
            input(abi::ATTR_CORE_IN, request.as_bytes()),
            output(abi::ATTR_CORE_OUT, response.as_mut_bytes()),
            output(abi::ATTR_UHW_OUT, extra.as_mut_bytes()),
        ];
        // SAFETY: the buffers outlast the call, and any bytes are valid in the two outputs.
        unsafe { self.invoke(abi::METHOD_INVOKE_WRITE, attributes) }?;
        Ok((response, extra))
    }

    /// Fetches the GID entries in use, and counts them. Needs Linux 5.10.
    pub fn gids(&self, into: &mut [GidEntry]) -> Result<usize, Errno> {
        let mut count = 0u64;
        let size = size_of::<GidEntry>() as u64;
        let count_bytes = count.as_mut_bytes();
        let attributes = [
            input(abi::ATTR_QUERY_GID_TABLE_ENTRY_SIZE, size.as_bytes()),
            output(abi::ATTR_QUERY_GID_TABLE_RESP_ENTRIES, into.as_mut_bytes()),
            output(abi::ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, count_bytes),
        ];
        // SAFETY: the buffers outlast the call, and any bytes are valid in the two outputs.
        unsafe { self.invoke(abi::METHOD_QUERY_GID_TABLE, attributes) }?;
        Ok(count as usize)
    }

    /// Makes the `ioctl`, with the attributes that are not empty.
    ///
    /// # Safety
    /// Each attribute's buffer must be valid, and an output's must be free to overwrite.
    unsafe fn invoke<const N: usize>(
        &self,
        method: u16,
        attributes: [Attribute; N],
    ) -> Result<(), Errno> {
        let mut message = Message {
            header: IoctlHeader {
                length: size_of::<IoctlHeader>() as u16,
                object_id: abi::OBJECT_DEVICE,
                method_id: method,
                // The kernel refuses the command if the device has another driver.
                driver_id: DRIVER_ID,
                ..FromZeros::new_zeroed()
            },
            attributes: FromZeros::new_zeroed(),
        };
        for attribute in attributes.into_iter().filter(|it| it.len != 0) {
            message.attributes[usize::from(message.header.num_attrs)] = attribute;
            message.header.num_attrs += 1;
            message.header.length += size_of::<Attribute>() as u16;
        }
        // SAFETY: the header counts the attributes after it, and the caller vouches for those.
        unsafe { ioctl(self, Updater::<IOCTL, _>::new(&mut message)) }
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

fn attribute(id: u16, len: usize, data: u64) -> Attribute {
    Attribute {
        attr_id: id,
        len: len as u16,
        flags: abi::ATTR_F_MANDATORY,
        attr_data: 0,
        data,
    }
}

/// An input attribute. Up to eight bytes travel in place of their address.
fn input(id: u16, bytes: &[u8]) -> Attribute {
    let mut data = 0u64;
    match data.as_mut_bytes().get_mut(..bytes.len()) {
        Some(place) => place.copy_from_slice(bytes),
        None => data = bytes.as_ptr().expose_provenance() as u64,
    }
    attribute(id, bytes.len(), data)
}

fn output(id: u16, bytes: &mut [u8]) -> Attribute {
    let address = bytes.as_mut_ptr().expose_provenance() as u64;
    attribute(id, bytes.len(), address)
}

/// One of the kernel's objects, destroyed when the process that made it drops this.
pub struct KernelObject {
    pub id: u32,
    destroy: fn(&File, u32) -> Result<(), Errno>,
    file: Arc<File>,
}

impl KernelObject {
    pub fn new(file: &Arc<File>, id: u32, destroy: fn(&File, u32) -> Result<(), Errno>) -> Self {
        let file = Arc::clone(file);
        Self { id, destroy, file }
    }
}

impl Drop for KernelObject {
    fn drop(&mut self) {
        if self.file.generation.is_current() {
            // If this fails the device has gone, and closing the file frees what is left.
            let _ = (self.destroy)(&self.file, self.id);
        }
    }
}
