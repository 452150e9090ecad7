//! Provider-neutral RDMA verbs.
