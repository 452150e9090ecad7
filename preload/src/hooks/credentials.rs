//! Changes of user and group, after which the kernel refuses commands for the cards that are open.

use libc::{c_char, c_int, gid_t, size_t, uid_t};

use crate::process::changing_credentials;
use crate::runtime::real;

macro_rules! changes {
    ($($name:ident($($argument:ident: $kind:ty),*);)*) => {
        hooks! {$(
            fn $name($($argument: $kind),*) -> c_int {
                changing_credentials(|| real::$name($($argument),*))
            }
        )*}
    };
}

changes! {
    setuid(user: uid_t);
    seteuid(user: uid_t);
    setreuid(real_user: uid_t, effective: uid_t);
    setresuid(real_user: uid_t, effective: uid_t, saved: uid_t);
    setgid(group: gid_t);
    setegid(group: gid_t);
    setregid(real_group: gid_t, effective: gid_t);
    setresgid(real_group: gid_t, effective: gid_t, saved: gid_t);
    setgroups(count: size_t, groups: *const gid_t);
    initgroups(user: *const c_char, group: gid_t);
}
