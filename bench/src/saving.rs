//! `--save`: the table, the JSON and the plots, in one folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use crate::report::Report;
use crate::{plot, table};

pub struct Folder(PathBuf);

impl Folder {
    /// Fails before the run for a folder that could not take its results, or would lose others.
    pub fn claim(path: &Path) -> Result<Self> {
        let cannot = || format!("cannot save to {}", path.display());
        fs::create_dir_all(path).with_context(cannot)?;
        access(path, Access::WRITE_OK).with_context(cannot)?;
        let is_empty = fs::read_dir(path).with_context(cannot)?.next().is_none();
        ensure!(is_empty, "{}: the folder is not empty", cannot());
        Ok(Self(path.to_owned()))
    }

    pub fn save(&self, report: &Report) -> Result<()> {
        self.write("results.json", &report.to_json()?)?;
        self.write("results.txt", &table::render(report))?;
        for sides in report.results.chunk_by(|a, b| a.workload == b.workload) {
            self.write(&format!("{}.svg", sides[0].workload), &plot::render(sides)?)?;
        }
        Ok(())
    }

    fn write(&self, name: &str, contents: &str) -> Result<()> {
        let path = self.0.join(name);
        fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
    }
}
