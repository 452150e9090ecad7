//! Compares our C structures and constants with the headers of libibverbs-dev and of the kernel.

use std::mem::offset_of;

use rsocket_sys::layout::check;
use rsocket_verbs::{Access, Segment};

use crate::{ibverbs, kernel, rxe};

/// Facts about the types of the `verbs` crate that are passed to drivers unconverted.
fn borrowed_facts(segment: &str, access: &str) -> Vec<(String, u64)> {
    let field = |name, offset| (format!("offsetof(struct {segment}, {name})"), offset as u64);
    let size = size_of::<Segment>() as u64;
    let flag = |name, flag: Access| (format!("{access}_{name}"), flag.bits().into());
    vec![
        (format!("sizeof(struct {segment})"), size),
        field("addr", offset_of!(Segment, address)),
        field("length", offset_of!(Segment, len)),
        field("lkey", offset_of!(Segment, key)),
        flag("LOCAL_WRITE", Access::LOCAL_WRITE),
        flag("REMOTE_WRITE", Access::REMOTE_WRITE),
        flag("REMOTE_READ", Access::REMOTE_READ),
    ]
}

#[test]
fn libibverbs_layouts_match_its_header() {
    let borrowed = borrowed_facts("ibv_sge", "IBV_ACCESS");
    let facts = [kernel::abi::facts(), ibverbs::abi::facts(), borrowed].concat();
    assert_eq!(check(&["infiniband/verbs.h"], &facts), Ok(()));
}

#[test]
fn kernel_layouts_match_its_headers() {
    // The kernel's headers have the shared structures under other names, and not the constants.
    let mut shared = kernel::abi::facts();
    shared.retain(|(what, _)| what.contains("struct"));
    let shared = shared.into_iter().map(|(what, value)| {
        let what = what.replace("ibv_", "ib_uverbs_");
        let what = what.replace("imm_data", "ex.imm_data");
        (what.replace("ndev_ifindex", "netdev_ifindex"), value)
    });
    let borrowed = borrowed_facts("rxe_sge", "IB_UVERBS_ACCESS");
    let facts = [
        shared.collect(),
        kernel::transition::facts(),
        rxe::uverbs_abi::facts(),
        rxe::abi::facts(),
        borrowed,
    ];
    let headers = [
        "rdma/ib_user_verbs.h",
        "rdma/ib_user_ioctl_cmds.h",
        "rdma/ib_user_ioctl_verbs.h",
        "rdma/rdma_user_ioctl_cmds.h",
        "rdma/rdma_user_rxe.h",
    ];
    assert_eq!(check(&headers, &facts.concat()), Ok(()));
}
