//! Takes a list of steps on the two ends of one connection, and prints what each step sees.
//!
//! ```text
//! LD_PRELOAD=$PWD/target/release/librsocket_preload.so target/debug/sequence \
//!     'upgrade; client send writev 5000; server shutdown write; server recv recv+peek 100'
//! ```
//!
//! [`player::Player::step`] lists the steps. Any list is valid, so that it can be shrunk: a step
//! that cannot be taken says so. The transcript depends neither on timing nor on the lane, except
//! for the lines that start with `#`. Every byte received is compared with the byte that was sent.

mod bulk;
mod calls;
mod endings;
mod interruptions;
mod lane;
mod model;
mod options;
mod pattern;
mod player;
mod processes;
mod quiescence;
mod races;
mod reuse;
mod transfer;
mod waiting;
mod worker;

use std::process::ExitCode;

fn main() -> ExitCode {
    rsocket_tests::exit_on_panic();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [processes::READER, descriptor, offset, length] => {
            let [descriptor, offset, length] = [descriptor, offset, length].map(player::number);
            processes::run_reader(descriptor, offset, length);
        }
        [list] => {
            let steps = list.split(';').map(str::trim);
            let steps: Vec<_> = steps.filter(|step| !step.is_empty()).collect();
            player::Player::connect().play_to_the_end(&steps);
        }
        _ => {
            eprintln!("usage: sequence 'STEP; STEP; ...'");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
