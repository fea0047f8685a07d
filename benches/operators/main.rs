//! Times single operators on one CPU thread, and prints a line of JSON for each, with its least time.
//!
//!     cargo bench --bench operators -- [PART_OF_A_NAME...]
//!
//! A name that ends in `_fb` times the forward and backward passes together. `rows_KIND_N` multiplies `N` rows by
//! weights of one dtype or scheme.

mod cases;
mod research;
mod rows;
mod timer;

use consort::{Error, ErrorKind, Result};
use timer::Timer;

fn main() -> Result<()> {
    consort::set_threads(1)?;
    consort::seed(0);
    let asked: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let mut timer = Timer::new(asked.clone());
    cases::run(&mut timer)?;
    research::run(&mut timer)?;
    rows::run(&mut timer)?;
    if timer.has_run() { Ok(()) } else { Err(Error::new(ErrorKind::Invalid, format!("no name has any of {asked:?}"))) }
}
