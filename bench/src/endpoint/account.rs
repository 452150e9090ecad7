//! Which providers carried a round of the direct API. The kernel can only say that TCP did not.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rsocket::Counters;

/// What one stream of the direct API says of itself.
pub struct Account {
    provider: &'static str,
    bytes: u64,
}

impl Account {
    pub fn new(provider: &'static str, counters: Counters) -> Self {
        Self {
            provider,
            bytes: counters.bytes_written + counters.bytes_read,
        }
    }
}

/// The providers of streams that must account for every byte. Kernel sockets give no accounts.
pub fn providers(
    accounts: impl IntoIterator<Item = Account>,
    payload_bytes: u64,
) -> Result<BTreeSet<String>> {
    let (mut providers, mut counted) = (BTreeSet::new(), 0);
    for account in accounts {
        ensure!(!account.provider.is_empty(), "a stream names no provider");
        providers.insert(account.provider.to_owned());
        counted += account.bytes;
    }
    ensure!(
        providers.is_empty() || counted == payload_bytes,
        "the streams counted {counted} bytes, and the program {payload_bytes}"
    );
    Ok(providers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn providers_are_named_only_for_all_of_the_bytes() {
        let of = |streams: &[(&'static str, u64)]| {
            let streams = streams.iter();
            let accounts = streams.map(|&(provider, bytes)| Account { provider, bytes });
            let names = providers(accounts, 10).map_err(|error| error.to_string())?;
            Ok::<_, String>(Vec::from_iter(names).join(","))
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
