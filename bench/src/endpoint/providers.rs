//! Finds which providers carried a round of the Rust API. The kernel can only say that TCP did not.

use anyhow::{Result, ensure};

use crate::sample::Sample;

/// The provider that a stream of the Rust API reports, and the bytes that it has counted.
pub type StreamUsage = (&'static str, u64);

/// Adds the providers of `streams`, which must have counted every byte. Kernel sockets have none.
pub fn add_to(
    mut sample: Sample,
    streams: impl IntoIterator<Item = StreamUsage>,
) -> Result<Sample> {
    let (payload_bytes, mut counted) = (sample.payload_bytes.unwrap_or(0), 0);
    for (provider, bytes) in streams {
        ensure!(!provider.is_empty(), "a stream names no provider");
        sample.providers.insert(provider.to_owned());
        counted += bytes;
    }
    ensure!(
        sample.providers.is_empty() || counted == payload_bytes,
        "the streams counted {counted} bytes, and the program {payload_bytes}"
    );
    Ok(sample)
}

pub fn usage(provider: &'static str, counters: rsocket::Counters) -> StreamUsage {
    (provider, counters.bytes_written + counters.bytes_read)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::Work;

    #[test]
    fn providers_are_named_only_for_all_of_the_bytes() {
        let of = |streams: &[StreamUsage]| {
            let sample = Sample::new(Vec::new(), Work::Bytes(10), Some(10));
            let sample = add_to(sample, streams.to_vec()).map_err(|error| error.to_string())?;
            Ok::<_, String>(Vec::from_iter(sample.providers).join(","))
        };
        assert_eq!(of(&[]).unwrap(), "");
        assert_eq!(
            of(&[("shm", 3), ("rxe", 3), ("shm", 4)]).unwrap(),
            "rxe,shm"
        );
        assert_eq!(
            of(&[("shm", 9)]).unwrap_err(),
            "the streams counted 9 bytes, and the program 10"
        );
        assert_eq!(of(&[("", 10)]).unwrap_err(), "a stream names no provider");
    }
}
