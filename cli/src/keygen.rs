//! `rsocket keygen`: writes a new key for connections between hosts, readable only by its owner.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

#[derive(clap::Args)]
#[command(
    after_help = "Copy the file to each host, give it to the user that starts the program, \
    and name it in RSOCKET_KEY_FILE or with `rsocket run --key-file`."
)]
pub struct Arguments {
    /// The file to make, which must not exist; or - for standard output
    file: PathBuf,
}

pub fn run(Arguments { file: path }: &Arguments) -> Result<()> {
    let text = rsocket_core::config::key_file::generate().context("cannot get random bytes")?;
    if path.as_os_str() == "-" {
        // Bypasses the buffer of `Stdout`, where a core dump would find the key.
        let stdout = io::stdout().as_fd().try_clone_to_owned();
        return (stdout.and_then(|stdout| File::from(stdout).write_all(&text)))
            .context("cannot write the results");
    }
    let name = path.display();
    let mut options = File::options();
    let mut file = match options.write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} exists, and may be a key that other hosts have; remove it first")
        }
        opened => opened.with_context(|| format!("cannot make {name}"))?,
    };
    let written = file.write_all(&text).and_then(|()| file.sync_all());
    written
        .inspect_err(|_| _ = fs::remove_file(path))
        .with_context(|| format!("cannot write {name}"))
}
