//! The queue pair attributes of a connection over a NIC: those that we offer in the handshake, and
//! those that the kernel derives from both ends' messages.

use rsocket_verbs::{Endpoint, Gid, Path, Retries};
use rustix::io::Result;
use zerocopy::FromZeros;

use super::abi::{self, PairAttributes, state};
use super::id::KernelId;
use crate::backend::HandshakeNumbers;
use crate::error::{self, Error};
use crate::path::mtu_bytes;

/// Queue pair and sequence numbers have 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;

/// RDMA reads that may be outstanding, seen from this end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reads {
    pub incoming: u8,
    pub outgoing: u8,
}

impl Reads {
    /// What a request asks for: one read each way. A peer may reject more than its device allows.
    pub fn asked(max_reads: u8) -> Self {
        let [incoming, outgoing] = [max_reads.min(1); 2];
        Self { incoming, outgoing }
    }
}

/// The parameters of a request or a reply. `data` must be within that message's limit.
pub fn parameters(pair: u32, reads: Reads, data: &[u8]) -> abi::Parameters {
    let retries = Retries::default();
    let mut parameters = abi::Parameters {
        qp_num: pair,
        private_data_len: data.len() as u8,
        responder_resources: reads.incoming,
        initiator_depth: reads.outgoing,
        flow_control: 1,
        retry_count: retries.transport,
        rnr_retry_count: retries.receiver_not_ready,
        valid: 1,
        ..FromZeros::new_zeroed()
    };
    parameters.private_data[..data.len()].copy_from_slice(data);
    parameters
}

/// The kernel's attributes for each step, which it has once the peer's message has come.
pub struct Negotiated {
    init: PairAttributes,
    receiving: PairAttributes,
    sending: PairAttributes,
}

impl Negotiated {
    pub fn of(id: &KernelId) -> Result<Self> {
        Ok(Self {
            init: id.pair_attributes(state::INIT)?,
            receiving: id.pair_attributes(state::READY_TO_RECEIVE)?,
            sending: id.pair_attributes(state::READY_TO_SEND)?,
        })
    }

    /// The reads to allow: no more than the peer offers, nor than the device allows.
    pub fn reads(&self, max_reads: u8) -> Reads {
        Reads {
            incoming: self.receiving.max_dest_rd_atomic.min(max_reads),
            outgoing: self.sending.max_rd_atomic.min(max_reads),
        }
    }

    pub fn handshake_numbers(&self) -> HandshakeNumbers {
        HandshakeNumbers {
            peer_number: self.receiving.dest_qp_num & NUMBER_MASK,
            peer_sequence: self.receiving.rq_psn & NUMBER_MASK,
            own_sequence: self.sending.sq_psn & NUMBER_MASK,
        }
    }

    pub fn path(&self, reads: Reads) -> error::Result<Path> {
        let (receiving, vector) = (&self.receiving, &self.receiving.ah_attr);
        let mut peer = Endpoint::default();
        let numbers = self.handshake_numbers();
        (peer.number, peer.sequence) = (numbers.peer_number, numbers.peer_sequence);
        peer.gid = Gid(vector.grh.dgid);
        peer.lid = vector.dlid;

        let mut path = Path::to(peer);
        path.mtu = Some(mtu_bytes(receiving.path_mtu).ok_or(Error::Handshake("an unknown MTU"))?);
        path.source_gid_index = vector.grh.sgid_index;
        path.traffic_class = vector.grh.traffic_class;
        path.hop_limit = vector.grh.hop_limit;
        path.flow_label = vector.grh.flow_label;
        path.is_global = Some(vector.is_global != 0);
        path.service_level = vector.sl;
        path.source_path_bits = vector.src_path_bits;
        path.static_rate = vector.static_rate;
        path.partition_index = self.init.pkey_index;
        path.sequence = Some(numbers.own_sequence);
        (path.reads_in, path.reads_out) = (reads.incoming, reads.outgoing);
        Ok(path)
    }

    /// The retry counts are ours whatever the peer asked: librdmacm's 7 would never give up on a
    /// dead link.
    pub fn retries(&self) -> Retries {
        let mut retries = Retries::default();
        retries.timeout = self.sending.timeout;
        retries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn negotiated() -> Negotiated {
        let [init, mut receiving, sending] = [PairAttributes::new_zeroed(); 3];
        receiving.path_mtu = 2;
        Negotiated {
            init,
            receiving,
            sending,
        }
    }

    #[test]
    fn the_path_has_what_the_kernel_chose() {
        let mut negotiated = negotiated();
        let vector = &mut negotiated.receiving.ah_attr;
        (vector.dlid, vector.sl, vector.src_path_bits) = (11, 12, 13);
        (vector.grh.traffic_class, vector.grh.sgid_index) = (96, 3);
        (negotiated.receiving.rq_psn, negotiated.sending.sq_psn) = (0xff00_0001, 2);
        negotiated.init.pkey_index = 4;

        let path = negotiated.path(Reads::asked(16)).unwrap();
        assert_eq!((path.mtu, path.traffic_class), (Some(512), 96));
        assert_eq!((path.peer.sequence, path.sequence), (1, Some(2)));
        assert_eq!((path.source_gid_index, path.partition_index), (3, 4));
        assert_eq!((path.peer.lid, path.service_level), (11, 12));
        assert_eq!((path.source_path_bits, path.is_global), (13, Some(false)));

        negotiated.receiving.path_mtu = 15;
        let error = negotiated.path(Reads::asked(16)).unwrap_err();
        assert!(matches!(error, Error::Handshake("an unknown MTU")));
    }

    #[test]
    fn a_peer_cannot_make_us_retry_for_ever() {
        let mut negotiated = negotiated();
        (negotiated.sending.retry_cnt, negotiated.sending.timeout) = (7, 17);
        let retries = negotiated.retries();
        assert_eq!((retries.transport, retries.receiver_not_ready), (6, 7));
        assert_eq!(retries.timeout, 17);
    }

    #[test]
    fn reads_stay_within_the_offer_and_the_device() {
        let mut negotiated = negotiated();
        negotiated.receiving.max_dest_rd_atomic = 200;
        let Reads { incoming, outgoing } = negotiated.reads(16);
        assert_eq!((incoming, outgoing), (16, 0));
        assert_eq!([0, 16].map(|max| Reads::asked(max).outgoing), [0, 1]);
    }
}
