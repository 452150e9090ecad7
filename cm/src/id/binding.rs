//! One port, and one listener, across the back ends.

use std::net::SocketAddr;

use rsocket_sys::Descriptor;

use crate::local::ports::{self, Port};
use crate::options::Options;
use crate::{Address, Error, Event, Permit, Result, host, kernel, local};

#[derive(Debug)]
pub struct Binding {
    pub address: Address,
    pub local: Option<Port>,
    pub kernel: Option<kernel::Port>,
}

impl Binding {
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

    /// The kernel chooses first, since it alone sees the ports of other RDMA programs.
    fn take(mut address: SocketAddr, options: Options, permit: Option<&Permit>) -> Result<Self> {
        let may_share = options.reuse_address && address.port() != 0;
        let (mut kernel, mut local) = (None, None);
        if options.providers.has_devices() {
            kernel = kernel::Port::bind(address, options)?;
        }
        match &kernel {
            Some(port) => address.set_port(port.number()),
            None if options.providers.has_shm() => {}
            None => return Err(Error::NoDevice(address.ip())),
        }
        if options.providers.has_shm() {
            address = local
                .insert(Port::bind(address, options, may_share, permit)?)
                .address;
        }
        Ok(Self {
            address: address.into(),
            local,
            kernel,
        })
    }

    /// Hands the ports over, or keeps them if it fails.
    pub fn listen(&mut self, backlog: u32, options: Options) -> Result<Listener> {
        if let Some(port) = &self.local {
            port.check(false)?;
            port.permit.iter().for_each(Permit::assign_to_current_user);
        }
        let is_local = self.local.is_some() || self.kernel.is_none();
        let local = is_local
            .then(|| local::Listener::new(self.address, backlog, options))
            .transpose()?;
        // Last, because it cannot be undone.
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
    local: Option<local::Listener>,
    _port: Option<Port>,
    kernel: Option<kernel::Port>,
    is_kernels_turn: bool,
}

impl Listener {
    /// The back ends take turns, so that a crowd on one cannot starve the other.
    pub fn next_event(&mut self, options: Options) -> Option<Event> {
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
        let local = self.local.iter().flat_map(local::Listener::descriptors);
        local.chain(self.kernel.as_ref().map(kernel::Port::descriptor))
    }
}
