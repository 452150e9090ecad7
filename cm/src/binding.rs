//! A bound address and a listener, each of which spans both back ends: shared memory (`local`) and
//! the kernel's RDMA devices. One port number is held on both.

use std::net::SocketAddr;

use rsocket_sys::Descriptor;

use crate::address::Address;
use crate::backend::BackendEvent;
use crate::error::{Error, Result};
use crate::host;
use crate::kernel::port::KernelPort;
use crate::local::listener::LocalListener;
use crate::local::permit::Permit;
use crate::local::ports::{self, LocalPort};
use crate::options::Options;

#[derive(Debug)]
pub struct Binding {
    pub address: Address,
    pub local: Option<LocalPort>,
    pub kernel: Option<KernelPort>,
}

impl Binding {
    /// `permit` proves the right to a privileged port. An address that names a rendezvous takes no port.
    pub fn new(address: Address, options: Options, permit: Option<&Permit>) -> Result<Self> {
        let Address::Port(wanted) = address else {
            return Ok(Self {
                address,
                local: None,
                kernel: None,
            });
        };
        if !host::has_address(wanted)? {
            return Err(Error::AddressNotAvailable(wanted.ip()));
        }
        match wanted.port() {
            0 => ports::retry(|| Self::take(wanted, options, None)),
            _ => Self::take(wanted, options, permit),
        }
    }

    /// Binds on each back end. The kernel goes first, since it alone sees other RDMA programs'
    /// ports.
    fn take(mut address: SocketAddr, options: Options, permit: Option<&Permit>) -> Result<Self> {
        let may_share = options.reuse_address && address.port() != 0;
        let (mut kernel, mut local) = (None, None);
        if options.providers.has_nics() {
            kernel = KernelPort::bind(address, options)?;
        }
        match &kernel {
            Some(port) => address.set_port(port.number()),
            None if options.providers.has_shm() => {}
            None => return Err(Error::NoDevice(address.ip())),
        }
        if options.providers.has_shm() {
            let port = LocalPort::bind(address, options, may_share, permit)?;
            address = local.insert(port).address;
        }
        Ok(Self {
            address: address.into(),
            local,
            kernel,
        })
    }

    /// Moves the ports into a listener, or keeps them if listening fails.
    pub fn listen(&mut self, backlog: u32, options: Options) -> Result<Listener> {
        if let Some(port) = &self.local {
            let may_share = false;
            port.check(may_share)?;
            port.permit.iter().for_each(Permit::assign_to_current_user);
        }
        let is_local = self.local.is_some() || self.kernel.is_none();
        let local = is_local
            .then(|| LocalListener::new(self.address, backlog, options))
            .transpose()?;
        // The kernel's `listen` comes last, because it cannot be undone.
        if let Some(port) = &self.kernel {
            port.listen(backlog)?;
        }
        Ok(Listener {
            local,
            _port: self.local.take(),
            kernel: self.kernel.take(),
            is_kernels_turn: false,
        })
    }
}

#[derive(Debug)]
pub struct Listener {
    local: Option<LocalListener>,
    _port: Option<LocalPort>,
    kernel: Option<KernelPort>,
    is_kernels_turn: bool,
}

impl Listener {
    /// The back ends take turns, so that many requests on one cannot starve the other.
    pub fn next_event(&mut self, options: Options) -> Option<BackendEvent> {
        (0..2).find_map(|_| {
            self.is_kernels_turn = !self.is_kernels_turn;
            if self.is_kernels_turn {
                self.kernel.as_ref()?.next_event(options)
            } else {
                self.local.as_mut()?.next_event(options)
            }
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &Descriptor> {
        let local = self.local.iter().flat_map(LocalListener::descriptors);
        local.chain(self.kernel.as_ref().map(KernelPort::descriptor))
    }
}
