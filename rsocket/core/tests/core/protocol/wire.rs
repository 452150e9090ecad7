//! The bytes on the wire, against the layout of librdmacm's version 1.

use rsocket_core::protocol::{Dialect, Endpoint, Geometry, Hello, Inbound, Message, Violation};
use rsocket_verbs::RemoteAddress;

pub fn greet(dialect: Dialect) -> (Inbound, [u8; 40]) {
    let ring = RemoteAddress {
        address: 0x1122_3344_5566_7788,
        key: 0xaabb,
    };
    let table = RemoteAddress {
        address: 0x1000,
        key: 7,
    };
    let (inbound, hello) = Inbound::new(dialect, Geometry::DEFAULT, ring, table);
    (inbound, hello.encode())
}

#[test]
fn the_native_greeting_has_the_layout_of_version_1() {
    let expected = [
        &[
            1,
            cfg!(target_endian = "big").into(),
            0x01,
            0xe0,
            0,
            0,
            0,
            0,
        ][..],
        &[0, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0, 7, 0, 0, 0, 16],
        &[
            0x11, 0x22, 0x33, 0x44, 0x55, 0x66, 0x77, 0x88, 0, 0, 0xaa, 0xbb, 0, 0, 7, 0x40,
        ],
    ];
    assert_eq!(greet(Dialect::Native).1[..], expected.concat());
}

#[test]
fn immediate_data_has_the_codes_of_version_1() {
    for (message, code) in [
        (Message::Data { bytes: 65536 }, 0x0001_0000),
        (Message::Credits { limit: 384 }, 0x8000_0180),
        (
            Message::Mapping {
                slot: 3,
                is_staged: false,
            },
            0xc000_0003,
        ),
        (Message::Disconnect, 0xe000_0000),
        (Message::KeepAlive, 0xe000_0001),
        (Message::Shutdown, 0xe000_0002),
    ] {
        assert_eq!(message.encode(), code);
        assert_eq!(Message::parse(code, Dialect::Native), Ok(message));
    }
    assert_eq!(
        Message::parse(0x8001_0002, Dialect::Native),
        Ok(Message::Credits { limit: 2 })
    );
}

#[test]
fn the_extension_is_unknown_in_the_native_dialect() {
    for message in [
        Message::MarkHigh(1),
        Message::MarkLow(1),
        Message::Spill,
        Message::Urgent(0xff),
        Message::Detour,
        Message::End,
    ] {
        let immediate = message.encode();
        assert_eq!(Message::parse(immediate, Dialect::BesideTcp), Ok(message));
        assert_eq!(
            Message::parse(immediate, Dialect::Native),
            Err(Violation::UnknownMessage { immediate })
        );
    }
}

#[test]
fn a_greeting_of_another_version_or_shape_is_refused() {
    let refusal = |index: usize, value| {
        let (inbound, mut bytes) = greet(Dialect::BesideTcp);
        bytes[index] = value;
        Endpoint::new(inbound, &Hello::parse(&bytes).unwrap())
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        refusal(0, 2),
        "it speaks version 2.2 of the protocol, and we speak 1.2"
    );
    assert_eq!(
        refusal(4, 0),
        "it speaks version 1.0 of the protocol, and we speak 1.2"
    );
    assert_eq!(refusal(23, 0), "its greeting is malformed");
    assert_eq!(Hello::parse(&[1; 39]), Err(Violation::MalformedHello));
}

#[test]
fn a_sender_with_two_slots_is_soon_given_large_windows() {
    let (inbound, mut bytes) = greet(Dialect::Native);
    bytes[23] = 2;
    let mut endpoint = Endpoint::new(inbound, &Hello::parse(&bytes).unwrap()).unwrap();
    endpoint
        .inbound
        .grant(&mut super::pair::Wire::default())
        .unwrap();
    let bytes = Geometry::DEFAULT.small_block as u32;
    for wants_large_ring in [false, true] {
        endpoint
            .handle(Message::Data { bytes }.encode(), bytes, |_| [0; 16])
            .unwrap();
        assert_eq!(endpoint.inbound.wants_large_ring(), wants_large_ring);
    }
}
