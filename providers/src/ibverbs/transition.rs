//! Converts the kernel's form of a queue pair transition to libibverbs's `ibv_qp_attr`.

use zerocopy::FromZeros;

use super::abi::{AhAttr, GlobalRoute, QpAttr};
use crate::kernel::transition::ModifyQp;

pub fn attributes(change: &ModifyQp) -> QpAttr {
    let route = &change.dest;
    QpAttr {
        qp_state: change.qp_state.into(),
        path_mtu: change.path_mtu.into(),
        rq_psn: change.rq_psn,
        sq_psn: change.sq_psn,
        dest_qp_num: change.dest_qp_num,
        qp_access_flags: change.qp_access_flags,
        ah_attr: AhAttr {
            grh: GlobalRoute {
                _alignment: [],
                dgid: route.dgid,
                flow_label: route.flow_label,
                sgid_index: route.sgid_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            },
            dlid: route.dlid,
            sl: route.sl,
            src_path_bits: route.src_path_bits,
            static_rate: route.static_rate,
            is_global: route.is_global,
            port_num: route.port_num,
        },
        pkey_index: change.pkey_index,
        max_rd_atomic: change.max_rd_atomic,
        max_dest_rd_atomic: change.max_dest_rd_atomic,
        min_rnr_timer: change.min_rnr_timer,
        port_num: change.port_num,
        timeout: change.timeout,
        retry_cnt: change.retry_cnt,
        rnr_retry: change.rnr_retry,
        ..FromZeros::new_zeroed()
    }
}
