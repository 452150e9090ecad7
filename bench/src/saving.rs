//! `--save`: writes the table, the JSON and the plots into one folder.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use crate::report::Report;
use crate::{plot, table};

/// Makes the folder before the run, and fails if it is not writable or already holds files.
pub fn prepare(folder: &Path) -> Result<()> {
    let cannot = || format!("cannot save to {}", folder.display());
    fs::create_dir_all(folder).with_context(cannot)?;
    access(folder, Access::WRITE_OK).with_context(cannot)?;
    let is_empty = fs::read_dir(folder).with_context(cannot)?.next().is_none();
    ensure!(is_empty, "{}: the folder is not empty", cannot());
    Ok(())
}

pub fn save(folder: &Path, report: &Report) -> Result<()> {
    let write = |name: &str, contents: String| {
        let path = folder.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
    };
    write("results.json", report.to_json()?)?;
    write("results.txt", table::render(report))?;
    for group in report.results.chunk_by(|a, b| a.workload == b.workload) {
        write(&format!("{}.svg", group[0].workload), plot::render(group)?)?;
    }
    Ok(())
}
