//! One `rdma_cm_id` in the kernel, on an fd of its own, with a method for each command.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rsocket_sys::Descriptor;
use rsocket_sys::process_id::ProcessId;
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, FromZeros};

use super::abi;
use super::sys::{self, Command};
use crate::error::{self, Error};
use crate::path::PathRecord;

/// Our `uid` for every id. The kernel reports no events for an id whose `uid` is zero, as a
/// request's is until it is accepted.
const TAG: u64 = 1;

#[derive(Debug)]
pub struct KernelId {
    pub file: Descriptor,
    id: u32,
    creator: ProcessId,
}

/// Turns the `errno` of a failed command into an error, for `map_err`.
pub fn command_error(command: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::ACCESS => Error::Disowned,
        Errno::TIMEDOUT => Error::TimedOut(command),
        errno => Error::from_call(command)(errno),
    }
}

impl KernelId {
    /// `None` if the host has no connection manager, or none that this process may open.
    pub fn create() -> error::Result<Option<Self>> {
        let file = match sys::open() {
            Err(Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::ACCESS | Errno::PERM) => {
                return Ok(None);
            }
            opened => long_lived(opened)?,
        };
        let abi::Created { id } =
            sys::send_query(&file, abi::CREATE_ID, |response| abi::CreateId {
                uid: TAG,
                response,
                ps: abi::PORT_SPACE,
                ..FromZeros::new_zeroed()
            })
            .map_err(command_error("creating an id"))?;
        let creator = ProcessId::current();
        Ok(Some(Self { file, id, creator }))
    }

    /// Moves a request off this listener's descriptor, or else destroys it, which rejects it.
    pub fn take_request(&self, id: u32) -> error::Result<Self> {
        let fd = self.file.as_raw_fd() as u32;
        let moved = long_lived(sys::open()).and_then(|file| {
            let command = |response| abi::MigrateId { response, id, fd };
            sys::send_query::<_, abi::Migrated>(&file, abi::MIGRATE_ID, command)
                .map_err(command_error("taking a request"))?;
            let creator = self.creator;
            Ok(Self { file, id, creator })
        });
        moved.inspect_err(|_| destroy(&self.file, id))
    }

    /// Sends a command that has no response.
    fn send(&self, code: u32, command: impl Command) -> Result<()> {
        sys::send(&self.file, code, command, 0)
    }

    pub fn set_type_of_service(&self, value: u8) -> error::Result<()> {
        self.set(abi::LEVEL_ID, abi::TOS, &value)
            .map_err(command_error("setting TOS"))
    }

    pub fn set_flag(&self, name: u32, on: bool) -> Result<()> {
        self.set(abi::LEVEL_ID, name, &i32::from(on))
    }

    pub fn set_path(&self, path: &PathRecord) -> Result<()> {
        let data = abi::PathData {
            flags: abi::PRIMARY_PATH,
            reserved: 0,
            path_rec: path.to_bytes(),
        };
        self.set(abi::LEVEL_IB, abi::IB_PATH, &data)
    }

    fn set<V: Command>(&self, level: u32, optname: u32, value: &V) -> Result<()> {
        let command = abi::SetOption {
            optval: value.as_bytes().as_ptr().expose_provenance() as u64,
            id: self.id,
            level,
            optname,
            optlen: size_of::<V>() as u32,
        };
        self.send(abi::SET_OPTION, command)
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let (addr, addr_size) = sys::pack_address(address);
        let command = abi::Bind {
            id: self.id,
            addr_size,
            reserved: 0,
            addr,
        };
        self.send(abi::BIND, command)
    }

    pub fn listen(&self, backlog: u32) -> Result<()> {
        let id = self.id;
        self.send(abi::LISTEN, abi::Listen { id, backlog })
    }

    pub fn resolve_address(&self, to: SocketAddr, timeout: Duration) -> Result<()> {
        let (dst_addr, dst_size) = sys::pack_address(to);
        let command = abi::ResolveAddress {
            id: self.id,
            timeout_ms: milliseconds(timeout),
            dst_size,
            dst_addr,
            ..FromZeros::new_zeroed()
        };
        self.send(abi::RESOLVE_ADDR, command)
    }

    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let (id, timeout_ms) = (self.id, milliseconds(timeout));
        let command = abi::ResolveRoute { id, timeout_ms };
        self.send(abi::RESOLVE_ROUTE, command)
    }

    pub fn addresses(&self) -> error::Result<abi::Addresses> {
        self.query(abi::QUERY_ADDR)
            .map_err(command_error("querying an id"))
    }

    pub fn path(&self) -> Result<Option<PathRecord>> {
        let paths: abi::Paths = self.query(abi::QUERY_PATH)?;
        Ok((paths.count.num_paths > 0).then(|| PathRecord::from_bytes(paths.primary.path_rec)))
    }

    fn query<A: FromBytes>(&self, option: u32) -> Result<A> {
        sys::send_query(&self.file, abi::QUERY, |response| abi::Query {
            response,
            id: self.id,
            option,
        })
    }

    /// What a queue pair needs to enter `qp_state`.
    pub fn pair_attributes(&self, qp_state: u32) -> Result<abi::PairAttributes> {
        sys::send_query(&self.file, abi::INIT_QP_ATTR, |response| abi::InitPair {
            response,
            id: self.id,
            qp_state,
        })
    }

    pub fn connect(&self, conn_param: abi::Parameters) -> Result<()> {
        let command = abi::Connect {
            conn_param,
            id: self.id,
            ..FromZeros::new_zeroed()
        };
        self.send(abi::CONNECT, command)
    }

    /// Accepts a request or, with no parameters, confirms the peer's reply.
    pub fn accept(&self, parameters: Option<abi::Parameters>) -> Result<()> {
        let command = abi::Accept {
            uid: TAG,
            conn_param: parameters.unwrap_or_else(FromZeros::new_zeroed),
            id: self.id,
            ..FromZeros::new_zeroed()
        };
        self.send(abi::ACCEPT, command)
    }

    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let mut command = abi::Reject {
            id: self.id,
            private_data_len: data.len() as u8,
            ..FromZeros::new_zeroed()
        };
        command.private_data[..data.len()].copy_from_slice(data);
        self.send(abi::REJECT, command)
    }

    /// Asks to disconnect, or answers a peer that has.
    pub fn disconnect(&self) -> Result<()> {
        self.send(abi::DISCONNECT, abi::Disconnect { id: self.id })
    }

    pub fn next_event(&self) -> error::Result<Option<abi::Event>> {
        let command = |response| abi::GetEvent { response };
        match sys::send_query(&self.file, abi::GET_EVENT, command) {
            Err(Errno::AGAIN) => Ok(None),
            event => event.map(Some).map_err(command_error("taking an event")),
        }
    }
}

impl Drop for KernelId {
    fn drop(&mut self) {
        // Closing the fd would not destroy the id while a forked child holds the same file.
        if self.creator.is_current() {
            destroy(&self.file, self.id);
        }
    }
}

fn destroy(file: &Descriptor, id: u32) {
    // This is refused after a change of credentials. The id then goes when the file is closed.
    let _ =
        sys::send_query::<_, abi::Destroyed>(file, abi::DESTROY_ID, |response| abi::DestroyId {
            response,
            id,
            reserved: 0,
        });
}

fn long_lived(opened: Result<Descriptor>) -> error::Result<Descriptor> {
    let file = opened.map_err(Error::from_call("opening /dev/infiniband/rdma_cm"))?;
    file.into_long_lived().map_err(Error::from_call("dup"))
}

/// A timeout for the kernel: rounded up, and within what it takes to be positive.
fn milliseconds(timeout: Duration) -> u32 {
    (timeout.as_millis() + 1).min(i32::MAX as u128) as u32
}
