//! `consort devices`.

use std::io::{Write, stdout};

use crate::Outcome;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print a JSON array instead of a table.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Outcome {
    let (devices, mut out) = (consort::devices(), stdout().lock());
    if options.json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&devices)?)?);
    }
    writeln!(out, "{:<12}{:<13}{:<7}STATUS", "DEVICE", "ENGINE", "COUNT")?;
    for info in devices {
        let status = match info.problem {
            Some(problem) => format!("unavailable: {problem}"),
            None => format!("ready: {}", info.description.unwrap_or_default()),
        };
        writeln!(out, "{:<12}{:<13}{:<7}{status}", info.device, info.engine, info.count)?;
    }
    Ok(())
}
