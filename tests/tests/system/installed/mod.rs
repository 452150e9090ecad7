//! rsocket as a new user gets it: from the repository's URL or a package, and by its README.

mod manual;
mod packages;
mod readme;
mod stranger;
mod systemd;
