//! Language runtimes and everyday network tools do verified work under the library, and the kernel
//! counts how much of it crossed TCP. The small programs are in `tests/programs`.

mod erlang;
mod grpc;
mod inline_calls;
mod loaders;
mod mirror;
mod php;
mod rsync;
mod runtimes;
mod site;
mod socat;
mod ssh;
mod tools;
mod tree;
mod unhooked;
