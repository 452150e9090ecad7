//! `rsocket keygen`: a new key, in a file that only its owner can read.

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
    let text = rsocket_core::protocol::key::generate().context("cannot get random bytes")?;
    if path.as_os_str() == "-" {
        // Not through the buffer of `Stdout`, which a core dump would hold.
        let stdout = io::stdout().as_fd().try_clone_to_owned();
        return (stdout.and_then(|stdout| File::from(stdout).write_all(&text)))
            .context("cannot write the results");
    }
    let name = path.display();
    let mut file = match File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
    {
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
