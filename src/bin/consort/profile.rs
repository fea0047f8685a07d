//! `consort profile`.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read, Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use consort::profile::Trace;
use serde::Serialize;

use crate::Outcome;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A file from `--trace` or `consort::profile`, gzipped or not. Those of several ranks are merged.
    #[arg(value_name = "TRACE", required = true)]
    traces: Vec<PathBuf>,
    /// Tell why one job took as long as it did, with its critical path. A step goes by a name such as "step 43".
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    job: Option<String>,
    /// Group the work by a span's field, such as `index` for a model's layers; or by job, priority, device or module.
    #[arg(long, value_name = "FIELD")]
    by: Option<String>,
    /// Compare with an earlier trace, for each step or request. Repeat it for the files of several ranks.
    #[arg(long, value_name = "TRACE")]
    against: Vec<PathBuf>,
    /// List the tensors that were live this many seconds into the trace.
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    memory_at: Option<Duration>,
    /// Also write a page with a timeline, plots and the tables.
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the traces as one, for Perfetto.
    #[arg(long, value_name = "FILE")]
    merge: Option<PathBuf>,
    /// The most rows in a table [default: 12; all for --by]
    #[arg(long, value_name = "N")]
    rows: Option<u16>,
    /// Print the whole summary as JSON, or a line of JSON for each of the questions above.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Outcome {
    // A slip, such as `--merge *.json`, must not cost a trace.
    let first_byte =
        |path: &PathBuf| BufReader::new(path.is_file().then(|| File::open(path))?.ok()?).bytes().next()?.ok();
    let page = options.html.iter().filter(|page| first_byte(page).is_some_and(|byte| byte != b'<'));
    if let Some(taken) = page.chain(options.merge.iter().filter(|merged| first_byte(merged).is_some())).next() {
        return Err(format!("{} would be overwritten; remove it, or name another file", taken.display()).into());
    }
    let trace = load(&options.traces)?;
    let baseline = (!options.against.is_empty()).then(|| load(&options.against)).transpose()?;

    let mut answers = Vec::new();
    if let Some(name) = &options.job {
        answers.push(options.show(&trace.story(name)?, None)?);
    }
    if let Some(field) = &options.by {
        answers.push(options.show(&trace.group_by(field)?, Some(u16::MAX))?);
    }
    if let Some(baseline) = &baseline {
        answers.push(options.show(&trace.against(baseline), None)?);
    }
    for device in options.memory_at.iter().flat_map(|&time| trace.memory_at(time)) {
        answers.push(options.show(&device, None)?);
    }
    if answers.is_empty() {
        answers.push(options.show(&trace.summary(), None)?);
    }

    options.merge.as_ref().map(|path| trace.save(path)).transpose()?;
    match (&options.html, &baseline) {
        (Some(path), Some(baseline)) => trace.save_html_against(path, baseline)?,
        (Some(path), None) => trace.save_html(path)?,
        (None, _) => {}
    }
    Ok(stdout().write_all(answers.join(if options.json { "" } else { "\n" }).as_bytes())?)
}

impl Options {
    /// An answer as JSON or as tables, with so many rows unless others are asked for.
    fn show(&self, answer: &(impl Display + Serialize), rows: Option<u16>) -> Outcome<String> {
        let text = match self.rows.or(rows).map(usize::from) {
            _ if self.json => serde_json::to_string(answer)? + "\n",
            Some(rows) => format!("{answer:.rows$}"),
            None => answer.to_string(),
        };
        Ok(text.trim_start().into())
    }
}

/// There is at least one file.
fn load(paths: &[PathBuf]) -> Outcome<Trace> {
    let first = Trace::load(&paths[0])?;
    Ok(paths[1..].iter().try_fold(first, |trace, path| trace.merge(Trace::load(path)?))?)
}

fn parse_seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}
