//! PHP loads its extensions with `RTLD_DEEPBIND`. They are accelerated, and can take over a
//! connection that PHP's own streams have upgraded. The `servers` suite has pdo_pgsql.

use crate::programs::mirror::Runtime::{Php, Tokio};
use crate::programs::mirror::converse;
use crate::programs::site::ACCELERATED_EACH_WAY;

#[test]
fn a_stream_stays_accelerated_after_socket_import_stream() {
    converse(Php.build(), Tokio.build(), "echo", ACCELERATED_EACH_WAY);
}

#[test]
fn the_curl_extension_is_accelerated() {
    converse(Php.build(), Tokio.build(), "http", ACCELERATED_EACH_WAY);
}
