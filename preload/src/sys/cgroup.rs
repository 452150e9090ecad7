//! The limits of the process's memory cgroup and its ancestors, and what is free under them.

use once_cell::race::OnceBox;
use rustix::io::Result;

use super::lines::{each_line, fields, number};

/// Version 1 shows a number above this for no limit.
const NO_LIMIT: usize = 1 << 62;

/// One cgroup that has a limit, in bytes.
#[derive(Debug, PartialEq, Eq)]
pub struct MemoryLevel {
    /// Clean page cache counts as free, since the kernel reclaims it before it kills.
    pub free: usize,
    /// All the shared memory that is charged there, which includes every process's rings.
    pub shared: usize,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub levels: Vec<MemoryLevel>,
    /// How many processes are in our own cgroup. They are counted only if there is a limit.
    pub processes: usize,
}

/// What a version of cgroups calls things.
struct Version {
    file_system: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// Page cache on its two lists, dirty, and under writeback; shared memory; the ancestors' lowest limit.
    statistics: [&'static str; 6],
}

const V1: Version = Version {
    file_system: "cgroup",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    statistics: [
        "total_active_file",
        "total_inactive_file",
        "total_dirty",
        "total_writeback",
        "total_shmem",
        "hierarchical_memory_limit",
    ],
};

const V2: Version = Version {
    file_system: "cgroup2",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    statistics: [
        "active_file",
        "inactive_file",
        "file_dirty",
        "file_writeback",
        "shmem",
        "",
    ],
};

struct Mount {
    file_system: String,
    /// The cgroup that shows at `folder`. Neither path has a slash at its end.
    root: String,
    folder: String,
}

/// The cgroup mounts, read once since a host can have thousands of mounts. Lock-free, and so safe across `fork`.
static MOUNTS: OnceBox<Vec<Mount>> = OnceBox::new();

/// The process's cgroup is looked up each time, since it can be moved.
pub fn limits() -> Result<Limits> {
    const PROCESS: &str = "/proc/self";
    let mounts = MOUNTS.get_or_try_init(|| read_mounts(PROCESS).map(Box::new))?;
    match read_limits(PROCESS, mounts)? {
        // The process may have entered other namespaces.
        None if !mounts.is_empty() => read_limits(PROCESS, &read_mounts(PROCESS)?),
        found => Ok(found),
    }
    .map(Option::unwrap_or_default)
}

fn has_memory(controllers: &str) -> bool {
    controllers.split(',').any(|name| name == "memory")
}

fn read_mounts(process: &str) -> Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    let path = format!("{process}/mountinfo");
    each_line(&path, |line| mounts.extend(parse_mount(line)))?;
    Ok(mounts)
}

fn parse_mount(line: &str) -> Option<Mount> {
    let (place, kind) = line.split_once(" - ")?;
    let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
    let (file_system, options) = (kind.next()?, kind.nth(1)?);
    if file_system != V2.file_system && !(file_system == V1.file_system && has_memory(options)) {
        return None;
    }
    let unescape = |path: &str| {
        let path = path.trim_end_matches('/').replace("\\040", " ");
        path.replace("\\134", "\\")
    };
    Some(Mount {
        file_system: file_system.into(),
        root: unescape(place.next()?),
        folder: unescape(place.next()?),
    })
}

/// `None` if none of the mounts shows the process's cgroup.
fn read_limits(process: &str, mounts: &[Mount]) -> Result<Option<Limits>> {
    let mut own = None;
    each_line(&format!("{process}/cgroup"), |line| {
        let rest = line.split_once(':').map_or("", |(_, rest)| rest);
        match rest.split_once(':') {
            Some((names, path)) if has_memory(names) => own = Some((&V1, path.to_owned())),
            Some(("", path)) if own.is_none() => own = Some((&V2, path.to_owned())),
            _ => {}
        }
    })?;
    let Some((version, path)) = own else {
        return Ok(Some(Limits::default()));
    };
    // The mount with the shortest root shows the most ancestors.
    let found = mounts
        .iter()
        .filter(|mount| mount.file_system == version.file_system)
        .filter_map(|mount| Some((mount, path.trim_end_matches('/').strip_prefix(&mount.root)?)))
        .filter(|(_, below)| {
            below.is_empty() || below.starts_with('/') && !below.starts_with("/..")
        })
        .max_by_key(|(_, below)| below.len());
    let Some((mount, below)) = found else {
        return Ok(None);
    };
    let mut limits = Limits::default();
    let ends = below.match_indices('/').map(|(end, _)| end);
    for end in ends.chain([below.len()]) {
        let folder = format!("{}{}", mount.folder, &below[..end]);
        let may_hide_ancestors = end == 0 && version.file_system == V1.file_system;
        (limits.levels).extend(read_level(version, &folder, may_hide_ancestors));
    }
    if !limits.levels.is_empty() {
        let list = format!("{}{below}/cgroup.procs", mount.folder);
        each_line(&list, |_| limits.processes += 1)?;
    }
    Ok(Some(limits))
}

fn read_level(version: &Version, folder: &str, may_hide_ancestors: bool) -> Option<MemoryLevel> {
    let read = |name: &str| number(&format!("{folder}/{name}"));
    let limit = version.limits.iter().copied().filter_map(read).min()?;
    if limit >= NO_LIMIT && !may_hide_ancestors {
        return None;
    }
    let statistics = fields(&format!("{folder}/memory.stat"), version.statistics);
    let [amounts @ .., inherited_limit] = statistics.unwrap_or_default();
    let [active, inactive, dirty, in_writeback, shared] = amounts.map(Option::unwrap_or_default);
    let limit = limit.min(inherited_limit.unwrap_or(limit));
    let reclaimable = (active + inactive).saturating_sub(dirty + in_writeback);
    let used = (limit < NO_LIMIT).then(|| read(version.usage))??;
    Some(MemoryLevel {
        free: limit.saturating_sub(used.saturating_sub(reclaimable)),
        shared,
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// Makes the files in a new folder, whose path replaces each `@`, and reads the limits there.
    fn limits_in(name: &str, files: &[(&str, &str)]) -> Option<Limits> {
        let folder = std::env::temp_dir().join(format!("cgroup-{}-{name}", std::process::id()));
        let top = folder.to_str().unwrap();
        for (name, text) in files {
            let path = Path::new(top).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.replace('@', top) + "\n").unwrap();
        }
        let limits = read_limits(top, &read_mounts(top).unwrap());
        fs::remove_dir_all(top).unwrap();
        limits.unwrap()
    }

    fn expected(levels: &[(usize, usize)], processes: usize) -> Option<Limits> {
        let level = |&(free, shared)| MemoryLevel { free, shared };
        let levels = levels.iter().map(level).collect();
        Some(Limits { levels, processes })
    }

    #[test]
    fn version_2_has_each_ancestors_lower_limit_and_counts_clean_cache_as_free() {
        let statistics =
            "shmem 7\nfile_dirty 20\nfile_writeback 5\ninactive_file 100\nactive_file 50";
        let files = [
            ("cgroup", "0::/a/b/c"),
            ("mountinfo", "1 0 0:1 / @/fs rw shared:4 - cgroup2 none rw"),
            ("fs/a/memory.max", "1000"),
            ("fs/a/memory.high", "max"),
            ("fs/a/memory.current", "900"),
            ("fs/a/memory.stat", statistics),
            ("fs/a/b/memory.max", "max"),
            ("fs/a/b/memory.high", "max"),
            ("fs/a/b/c/memory.max", "800"),
            ("fs/a/b/c/memory.high", "500"),
            ("fs/a/b/c/memory.current", "600"),
            ("fs/a/b/c/cgroup.procs", "1\n2\n3"),
        ];
        assert_eq!(limits_in("v2", &files), expected(&[(225, 7), (0, 0)], 3));
    }

    #[test]
    fn a_cgroup_namespace_has_its_limit_at_the_mount() {
        let mounts = "1 0 0:1 /../.. @/host rw - cgroup2 none rw\n\
                      2 0 0:1 / @/my\\040fs rw - cgroup2 none rw";
        let files = [
            ("cgroup", "0::/"),
            ("mountinfo", mounts),
            ("my fs/memory.max", "1000"),
            ("my fs/memory.current", "400"),
            ("my fs/cgroup.procs", "1"),
        ];
        assert_eq!(limits_in("namespace", &files), expected(&[(600, 0)], 1));
    }

    #[test]
    fn a_containers_mount_of_version_1_has_the_limit_of_a_hidden_ancestor() {
        let mounts = "1 0 0:1 / @/unified rw - cgroup2 none rw\n\
                      2 0 0:2 /docker/ab @/cpu rw - cgroup none rw,cpu\n\
                      3 0 0:3 /docker/ab @/memory rw - cgroup none rw,memory";
        let statistics = "hierarchical_memory_limit 1000\ntotal_shmem 9";
        let files = [
            ("cgroup", "5:cpu:/docker/ab\n4:memory:/docker/ab\n0::/"),
            ("mountinfo", mounts),
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/memory.usage_in_bytes", "300"),
            ("memory/memory.stat", statistics),
            ("memory/cgroup.procs", "1"),
        ];
        assert_eq!(limits_in("v1", &files), expected(&[(700, 9)], 1));
    }

    #[test]
    fn a_mount_of_another_cgroup_is_not_taken_for_ours() {
        let files = [
            ("cgroup", "0::/ab"),
            ("mountinfo", "1 0 0:1 /a @/fs rw - cgroup2 none rw"),
            ("fs/memory.max", "1000"),
            ("fs/memory.current", "400"),
        ];
        assert_eq!(limits_in("other", &files), None);
    }
}
