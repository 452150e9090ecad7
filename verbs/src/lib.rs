//! Provider-neutral RDMA verbs: devices, protection domains, memory regions, completion queues,
//! completion channels and reliable connected queue pairs.
//!
//! The types here check arguments and states, and keep their parents alive so that everything is
//! freed in the right order. They carry out no request themselves: a [`Provider`] does. Dispatch is
//! static, and this layer neither allocates nor locks on the data path.

mod attributes;
mod completion;
#[cfg(feature = "conformance")]
pub mod conformance;
mod copy;
#[doc(hidden)]
pub mod descriptor;
mod device;
#[doc(hidden)]
pub mod disposal;
mod error;
#[cfg(fault_points)]
#[doc(hidden)]
pub mod fault;
#[cfg(not(fault_points))]
mod fault;
#[doc(hidden)]
pub mod generation;
#[doc(hidden)]
pub mod maker;
#[doc(hidden)]
pub mod memfd;
mod memory;
mod path;
#[doc(hidden)]
pub mod prefetch;
mod provider;
mod queue_pair;
#[doc(hidden)]
pub mod thread;
mod window;
mod work;

pub use attributes::{DeviceAttributes, Gid, LinkLayer, PortAttributes, PortState};
pub use completion::{ChannelEvent, CompletionChannel, CompletionQueue, Sharing};
#[doc(inline)]
pub use descriptor::Descriptor;
pub use device::{Device, DeviceEvent, WeakDevice};
pub use error::{Error, PostError, Result};
pub use memory::{Access, DomainOptions, MemoryRegion, ProtectionDomain, RegionKeys, Registration};
pub use path::{Endpoint, Path, Retries, Transition};
pub use provider::Provider;
pub use queue_pair::{Capacities, Freeze, QueuePair, State};
pub use window::Window;
pub use work::{
    Completion, CompletionKind, Failure, Operation, Payload, RemoteAddress, Segment, SendRequest,
};
