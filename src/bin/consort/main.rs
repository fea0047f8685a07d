//! The `consort` command. Results go to stdout; progress and errors go to stderr.

mod convert;
mod dataset;
mod devices;
mod finetune;
mod flight;
mod generate;
mod logging;
mod new;
mod overwriting;
mod printing;
mod profile;
mod run;
mod serve;
mod tensors;
mod train;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use consort::profile::{Profiler, Recording};
use consort::train::Cluster;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// An actor-based multi-device tensor runtime.
#[derive(Parser)]
#[command(name = "consort", version)]
enum Command {
    /// Try each device, and say why the others cannot be used.
    Devices(devices::Options),
    /// Train an image classifier, data-parallel over a list of devices.
    Train(Box<train::Options>),
    /// Fine-tune a pretrained model on a data file or a folder of images.
    Finetune(Box<finetune::Options>),
    /// Continue a text, or answer in a chat, with a language model.
    Generate(Box<generate::Options>),
    /// Serve chat, completions, embeddings, reranking and classification over HTTP. OpenAI's and Cohere's clients work.
    Serve(Box<serve::Options>),
    /// Run an ONNX model on the tensors in a file.
    Run(run::Options),
    /// Say where the time in a trace went, and what to do about it.
    Profile(profile::Options),
    /// List the tensors of a model, or show one.
    Tensors(tensors::Options),
    /// Write a model's weights as safetensors, in another dtype or quantized.
    Convert(convert::Options),
    /// Write a small training project that uses Consort.
    New(new::Options),
}

/// Runs a command that trains, on every rank.
fn on_cluster(cluster: &mut Cluster, recording: Option<Recording>, run: impl FnOnce(&Cluster) -> Outcome) -> Outcome {
    *cluster = Cluster::current()?;
    let recording = recording.map(|recording| recording.across(cluster));
    let outcome = run(cluster);
    // All ranks stop together for a signal, so their traces can still be merged.
    if outcome.as_ref().err().is_none_or(|error| error.is::<train::Interrupted>()) {
        recording.map_or(Ok(()), Recording::finish)?;
    }
    outcome
}

fn run(command: Command, cluster: &mut Cluster) -> Outcome {
    // A recording writes its file however the run ends, so that must be none of the run's other files.
    let trace = match &command {
        Command::Train(options) => train::require_distinct(options).map(|()| options.trace.as_deref())?,
        Command::Finetune(options) => options.require_distinct().map(|()| options.trace.as_deref())?,
        Command::Generate(options) => options.require_distinct().map(|()| options.trace.as_deref())?,
        Command::Serve(options) => options.require_distinct().map(|()| options.trace.as_deref())?,
        Command::Run(options) => options.require_distinct().map(|()| options.trace.as_deref())?,
        _ => None,
    };
    let has_flight_recorder = match &command {
        Command::Finetune(options) => options.flight.is_wanted(),
        Command::Serve(options) => options.flight.is_wanted(),
        _ => false,
    };
    let profiler = Profiler::new();
    logging::install((trace.is_some() || has_flight_recorder).then_some(&profiler))?;
    let recording = trace.map(|path| profiler.record_to(path)).transpose()?;
    match command {
        Command::Devices(options) => devices::run(&options),
        Command::Train(options) => on_cluster(cluster, recording, |cluster| train::run(&options, cluster)),
        Command::Finetune(options) => {
            on_cluster(cluster, recording, |cluster| finetune::run(&options, cluster, &profiler))
        }
        Command::Generate(options) => {
            generate::run(&options)?;
            Ok(recording.map_or(Ok(()), Recording::finish)?)
        }
        Command::Serve(options) => {
            serve::run(&options, &profiler)?;
            Ok(recording.map_or(Ok(()), Recording::finish)?)
        }
        Command::Run(options) => {
            run::run(&options)?;
            Ok(recording.map_or(Ok(()), Recording::finish)?)
        }
        Command::Profile(options) => profile::run(&options),
        Command::Tensors(options) => tensors::run(&options),
        Command::Convert(options) => convert::run(&options),
        Command::New(options) => new::run(&options),
    }
}

fn main() -> ExitCode {
    // It lasts until the message is out, since a launcher stops every rank once one has ended.
    let mut cluster = Cluster::default();
    let outcome = run(Command::parse(), &mut cluster);
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if let Some(train::Interrupted(code)) = error.downcast_ref() {
        return ExitCode::from(*code);
    }
    // A reader that has seen enough, such as `head`, needs no message.
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "error: {error}");
    }
    ExitCode::FAILURE
}
