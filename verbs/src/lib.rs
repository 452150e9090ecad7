//! Provider-neutral RDMA verbs: devices, protection domains, memory regions, completion queues,
//! completion channels and reliable connected queue pairs.
//!
//! The types here check arguments and states, and keep their parents alive so that everything is
//! freed in the right order. They carry out no request themselves: a [`Provider`] does. Dispatch is
//! static, and this layer neither allocates nor locks on the data path.

mod attributes;
mod completion;
mod copy;
mod device;
mod error;
mod events;
mod memory;
mod parameters;
mod path;
mod provider;
mod queue_pair;
mod state;
mod window;
mod work;

pub use attributes::{DeviceAttributes, Gid, LinkLayer, PortAttributes, PortState};
pub use completion::{CompletionChannel, CompletionQueue};
pub use device::{Device, WeakDevice};
pub use error::{Error, PostError, Result};
pub use events::{ChannelEvent, DeviceEvent};
pub use memory::{MemoryRegion, ProtectionDomain, Registration};
pub use parameters::{Access, Capacities, DomainOptions, RegionKeys, Sharing};
pub use path::{Endpoint, Path, Retries};
pub use provider::Provider;
pub use queue_pair::QueuePair;
#[doc(inline)]
pub use rsocket_sys::Descriptor;
pub use state::{Freeze, State, Transition};
pub use window::Window;
pub use work::{
    Completion, CompletionKind, Failure, Operation, Payload, RemoteAddress, Segment, SendRequest,
};
