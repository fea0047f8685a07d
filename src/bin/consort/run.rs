//! `consort run`.

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use consort::library::safetensors;
use consort::nn::Module;
use consort::onnx::{OnnxFile, OnnxModel};
use consort::{Device, Tensor, get_client};
use serde_json::json;

use crate::Outcome;
use crate::overwriting::require_other_file;
use crate::printing::printable;

/// The runs before those that are timed. The first one prepares the weights and compiles the kernels.
const WARM_UP_RUNS: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// An ONNX file, a folder with one, or a name on the Hugging Face hub.
    model: PathBuf,
    /// A safetensors file with the inputs, named as the graph names them.
    #[arg(long, value_name = "FILE")]
    inputs: PathBuf,
    /// The safetensors file to write the outputs to.
    #[arg(long, value_name = "FILE")]
    outputs: PathBuf,
    /// The device to run on.
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Warm up, run the model this many times, and give the median time of a run.
    #[arg(long, value_name = "N")]
    repeat: Option<NonZeroUsize>,
    /// Print JSON: the seconds with --repeat, and otherwise each output's dtype and shape.
    #[arg(long)]
    json: bool,
    /// Record what the device does, for `consort profile` or Perfetto.
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
}

impl Options {
    /// Refuses to write over a file that is read, or to write two things to one file.
    pub(crate) fn require_distinct(&self) -> Outcome {
        let written = [("--outputs", Some(&self.outputs)), ("--trace", self.trace.as_ref())];
        let mut taken = vec![self.inputs.clone()];
        if written.iter().any(|(_, path)| path.is_some_and(|path| path.exists())) {
            let model = OnnxFile::find(&self.model)?;
            taken.extend(model.data_paths().into_iter().chain([model.path().into()]));
        }
        for (flag, path) in written.into_iter().filter_map(|(flag, path)| Some((flag, path?))) {
            require_other_file(flag, path, &taken)?;
            taken.push(path.clone());
        }
        Ok(())
    }
}

pub(crate) fn run(options: &Options) -> Outcome {
    let model = OnnxModel::from_pretrained(&options.model, options.device)?.detached();
    let inputs = safetensors::load(&options.inputs, options.device)?;
    let client = get_client(options.device)?;
    let run = || -> consort::Result<BTreeMap<String, Tensor>> {
        let _span = tracing::info_span!("step").entered();
        let outputs = model.run(&inputs)?;
        client.sync().map(|()| outputs)
    };
    let outputs = run()?;
    safetensors::save(&options.outputs, &outputs)?;

    let Some(repeat) = options.repeat else {
        if options.json {
            let described =
                |(name, x): (&String, &Tensor)| (name.clone(), json!({"dtype": x.dtype(), "shape": x.shape()}));
            let outputs: serde_json::Map<_, _> = outputs.iter().map(described).collect();
            return Ok(writeln!(stdout(), "{}", json!({"outputs": outputs}))?);
        }
        let line =
            |(name, x): (&String, &Tensor)| writeln!(stdout(), "{}: {} {:?}", printable(name), x.dtype(), x.shape());
        return Ok(outputs.iter().try_for_each(line)?);
    };
    drop(outputs);
    (1..WARM_UP_RUNS).try_for_each(|_| run().map(drop))?;
    let mut times = Vec::new();
    for _ in 0..repeat.get() {
        let start = Instant::now();
        run()?;
        times.push(start.elapsed());
    }
    times.sort();
    let median = (times[times.len() / 2] + times[(times.len() - 1) / 2]) / 2;
    match options.json {
        true => Ok(writeln!(stdout(), "{}", json!({"seconds": median.as_secs_f64()}))?),
        false => Ok(writeln!(stdout(), "{median:.3?} for one run, as the median of {repeat}")?),
    }
}
