//! A transition's attributes in the library's structure.

use zerocopy::FromZeros;

use super::abi::{AhAttr, GlobalRoute, QpAttr};
use crate::kernel::Change;

pub fn attributes(change: &Change) -> QpAttr {
    let route = &change.route;
    QpAttr {
        qp_state: change.state.into(),
        path_mtu: change.mtu.into(),
        rq_psn: change.receive_sequence,
        sq_psn: change.send_sequence,
        dest_qp_num: change.peer_number,
        qp_access_flags: change.access,
        ah_attr: AhAttr {
            grh: GlobalRoute {
                _alignment: [],
                dgid: route.gid,
                flow_label: route.flow_label,
                sgid_index: route.source_gid_index,
                hop_limit: route.hop_limit,
                traffic_class: route.traffic_class,
            },
            dlid: route.lid,
            sl: route.service_level,
            src_path_bits: route.source_path_bits,
            static_rate: route.static_rate,
            is_global: route.is_global.into(),
            port_num: change.port,
        },
        pkey_index: change.partition_index,
        max_rd_atomic: change.reads_out,
        max_dest_rd_atomic: change.reads_in,
        min_rnr_timer: change.not_ready_delay,
        port_num: change.port,
        timeout: change.retries.timeout,
        retry_cnt: change.retries.transport,
        rnr_retry: change.retries.receiver_not_ready,
        ..FromZeros::new_zeroed()
    }
}
