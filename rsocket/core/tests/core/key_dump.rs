//! Checks that a core dump would hold no trace of a key. The test binary runs itself again as the process
//! that uses the key, and that process's memory is then searched.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::process::{Command, Stdio};

use rsocket_core::config::key_file;
use sha2::block_api::compress256;

const KEY_FILE: &str = "TEST_KEY_FILE";
const SHA256_START: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];

/// Pieces of the key, of its two HMAC pads, and of the hash states that follow those.
fn traces(key: &[u8]) -> Vec<Vec<u8>> {
    let mut forms = vec![key.to_vec()];
    for pad in [0x36, 0x5c] {
        let (block, mut state) = (std::array::from_fn(|at| key[at] ^ pad), SHA256_START);
        compress256(&mut state, &[block]);
        forms.extend([block.to_vec(), state.map(u32::to_ne_bytes).concat()]);
    }
    let pieces = forms.iter().flat_map(|form| form.chunks(16));
    pieces.map(<[u8]>::to_vec).collect()
}

/// The writable mappings that hold any of `traces`, each with whether it would be dumped.
fn search(process: u32, traces: &[Vec<u8>]) -> Vec<(String, bool)> {
    let memory = File::open(format!("/proc/{process}/mem")).unwrap();
    let smaps = fs::read_to_string(format!("/proc/{process}/smaps")).unwrap();
    let headings = smaps
        .lines()
        .filter(|line| !line.starts_with(char::is_uppercase));
    let flags = smaps.lines().filter(|line| line.starts_with("VmFlags:"));
    let holds_a_trace = |(heading, _): &(&str, &str)| {
        let mut ends = heading.split(['-', ' ']);
        let [start, end] = [(); 2].map(|()| u64::from_str_radix(ends.next().unwrap(), 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        let mut windows = bytes.windows(16).filter(|window| *window != [0; 16]);
        windows.any(|window| traces.iter().any(|trace| trace == window))
    };
    (headings.zip(flags))
        .filter(|(_, flags)| flags.contains(" wr"))
        .filter(holds_a_trace)
        .map(|(heading, flags)| (heading.to_owned(), !flags.contains(" dd")))
        .collect()
}

#[test]
fn no_trace_of_the_key_is_in_memory_that_is_dumped() {
    if let Some(path) = std::env::var_os(KEY_FILE) {
        let key = key_file::load(path.as_ref()).unwrap();
        assert!(key.verifies(&[b"nonce"], &key.sign(&[b"nonce"])));
        eprintln!("used");
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let text = key_file::generate().unwrap();
    let path = std::env::temp_dir().join(format!("rsocket-dumped-key-{}", std::process::id()));
    let mut options = File::options();
    let file = options.write(true).create_new(true).mode(0o600).open(&path);
    file.unwrap().write_all(&text).unwrap();
    let mut user = Command::new(std::env::current_exe().unwrap())
        .args(["--nocapture", "key_dump::"])
        .env(KEY_FILE, &path)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let said = BufReader::new(user.stderr.as_mut().unwrap()).lines().next();
    fs::remove_file(path).unwrap();
    assert_eq!(said.unwrap().unwrap(), "used");
    let found = search(user.id(), &traces(&text[..64]));
    assert!(user.wait().unwrap().success());
    assert!(matches!(found[..], [(_, false)]), "{found:#?}");
}
