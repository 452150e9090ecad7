//! The command finds its library wherever the two were installed.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::install::{Install, LIBRARY, finish};

#[track_caller]
fn assert_library_is_loaded(install: &Install, program: &Path) {
    let mut command = install.command(program);
    let ended = finish(command.args(["run", "cat", "/proc/self/maps"]));
    assert!(ended.output().contains(install.library.to_str().unwrap()));
    assert_eq!(ended.stderr, "");
}

#[test]
fn the_library_is_found_beside_the_command_or_in_lib() {
    for folder in ["bin", "lib"] {
        let install = Install::in_folders("bin", folder);
        assert_library_is_loaded(&install, &install.program);
    }
}

#[test]
fn a_link_to_the_command_is_followed() {
    let install = Install::in_folders("opt/bin", "opt/lib");
    let link = install.path("shortcut");
    symlink(&install.program, &link).unwrap();
    assert_library_is_loaded(&install, &link);
}

#[test]
fn a_missing_library_is_named_with_the_places_searched() {
    let install = Install::in_folders("bin", "elsewhere");
    let ended = finish(&mut install.rsocket(&["run", "echo", "ran"]));
    ended.assert_failed(125, LIBRARY);
    ended.assert_failed(125, "/bin nor in /");
    finish(&mut install.rsocket(&["bench"])).assert_failed(1, LIBRARY);
}

#[test]
fn a_path_that_the_loader_cannot_take_is_reached_through_a_link() {
    for folder in ["my files", "a:b", "$LIB"] {
        let install = Install::in_folders(folder, folder);
        // The second run finds the link in place.
        assert_library_is_loaded(&install, &install.program);
        assert_library_is_loaded(&install, &install.program);
    }
}

#[test]
fn the_link_is_never_put_where_others_can_replace_it() {
    let install = Install::in_folders("my files", "my files");
    let shared = install.path("shared");
    fs::create_dir(&shared).unwrap();
    fs::set_permissions(&shared, Permissions::from_mode(0o777)).unwrap();
    let mut command = install.rsocket(&["run", "echo", "ran"]);
    finish(command.env("XDG_CACHE_HOME", &shared)).assert_failed(125, "another user can change");
}

#[test]
fn without_a_cache_the_space_is_named_as_the_cause() {
    let install = Install::in_folders("my files", "my files");
    let mut command = install.rsocket(&["run", "echo", "ran"]);
    finish(command.env("XDG_CACHE_HOME", "/proc/absent"))
        .assert_failed(125, "the path has a space");
}
