//! "Is it on, and if not, why not?": `rsocket ss`, `rsocket run --summary` and `rsocket doctor`.

mod choosing;
mod doctor;
mod listing;
mod reasons;
mod services;
mod situation;
mod summary;
