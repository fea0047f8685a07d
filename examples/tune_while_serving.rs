//! Fine-tunes a LoRA at low priority on the device that serves the same weights at high priority, and swaps the adapter
//! in while requests are in progress.
//!
//!     cargo run --release --example tune_while_serving
//!
//! The device holds the base weights once. A request keeps the adapter that it began with, so none is dropped or mixed.

use std::io::{Write, stderr, stdout};
use std::ops::Range;
use std::process::ExitCode;
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use clap::Parser;
use consort::models::{Chat, GenerationOptions, LanguageModel, LoraOptions, Model, Pretrained, TextGenerator, Tokens};
use consort::nn::Module;
use consort::train::{AdamW, Optimizer};
use consort::{Device, Job, Priority, Result};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

type Span = Range<Instant>;

const QUESTION: &str = "Who are you?";
const LESSON: [(&str, &str); 3] = [
    (QUESTION, "I am Consort, and I learned this while I was serving you."),
    ("What is your name?", "My name is Consort."),
    ("What is the capital of France?", "The capital of France is Paris."),
];

/// Teaches a chat model its name while it answers.
#[derive(Parser)]
struct Options {
    /// A name on the Hugging Face hub, a folder or a GGUF file.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// The steps of training. The adapter is swapped in after every tenth, and after the last.
    #[arg(long, default_value_t = 20)]
    steps: usize,
    /// The pause between two requests, in milliseconds.
    #[arg(long, default_value_t = 1500)]
    pause_ms: u64,
    /// Also measure the gaps between tokens with no training, and the rate of training with no requests.
    #[arg(long)]
    measure: bool,
}

/// Trains on the weights that the generator serves. Gives the time of each step.
fn tune(generator: &TextGenerator, tokens: &Tokens, steps: usize, swaps: bool) -> Result<Vec<Span>> {
    let job = Job::new().name("fine-tuning").priority(Priority::Low);
    generator.scheduler().run_blocking(&job, |served| {
        let mut model = LanguageModel::clone(&served);
        model.add_lora(&LoraOptions::new(8))?;
        model.train();
        let mut optimizer = Optimizer::new(AdamW::new(1e-3));
        let mut spans = Vec::new();
        for step in 1..=steps {
            let start = Instant::now();
            let grads = model.loss(tokens)?.backward()?;
            optimizer.step(&mut model, &grads)?;
            spans.push(start..Instant::now());
            if swaps && (step % 10 == 0 || step == steps) {
                generator.set_adapter(Some(&model))?;
            }
        }
        Ok(spans)
    })
}

/// A user who asks the same question again and again.
struct User<'a> {
    generator: &'a TextGenerator,
    prompt: Vec<u32>,
    options: GenerationOptions,
    pause: Duration,
    /// The times between tokens.
    gaps: Vec<Duration>,
    requests: Vec<Span>,
    answers: Vec<String>,
}

impl User<'_> {
    fn ask(&mut self) -> Result<()> {
        let start = Instant::now();
        let mut pieces = self.generator.generate(&Job::new().priority(Priority::High), &self.prompt, &self.options)?;
        let mut answer = String::new();
        let mut last = None;
        while let Some(piece) = pieces.next_blocking() {
            answer += &piece?.text;
            self.gaps.extend(last.replace(Instant::now()).map(|last| last.elapsed()));
        }
        self.requests.push(start..Instant::now());
        self.answers.push(answer);
        Ok(())
    }

    fn ask_beside(&mut self, trainer: ScopedJoinHandle<Result<Vec<Span>>>) -> Result<Vec<Span>> {
        while !trainer.is_finished() {
            self.ask()?;
            thread::sleep(self.pause);
        }
        trainer.join().expect("training does not panic")
    }
}

/// Idle and busy periods alternate, since the machine's own noise comes and goes.
fn measure(user: &mut User, tokens: &Tokens, rounds: usize) -> Outcome {
    let generator = user.generator;
    let [mut idle_gaps, mut busy_gaps, mut alone, mut between] = [const { Vec::new() }; 4];
    for _ in 0..rounds {
        user.ask()?;
        idle_gaps.append(&mut user.gaps);
        alone.extend(tune(generator, tokens, 2, false)?.iter().map(|step| step.end - step.start));
        let steps = thread::scope(|scope| user.ask_beside(scope.spawn(|| tune(generator, tokens, 3, false))))?;
        busy_gaps.append(&mut user.gaps);
        let is_between =
            |step: &&Span| user.requests.iter().all(|request| request.end < step.start || step.end < request.start);
        between.extend(steps.iter().filter(is_between).map(|step| step.end - step.start));
    }
    user.answers.clear();
    let mut out = stdout();
    writeln!(out, "gaps between tokens, idle: {}\nbeside training: {}", spread(idle_gaps), spread(busy_gaps))?;
    Ok(writeln!(out, "steps of training, alone: {}\nbetween requests: {}", spread(alone), spread(between))?)
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort();
    let [median, slow] = [50, 99].map(|percent| times.get(times.len() * percent / 100).copied().unwrap_or_default());
    format!("of {}, half take at most {median:.1?} and 99% at most {slow:.1?}", times.len())
}

fn run(options: &Options) -> Outcome {
    let pretrained = Pretrained::find(&options.model)?;
    let generator = pollster::block_on(TextGenerator::start(&pretrained, &[options.device]))?;
    let tokenizer = pretrained.tokenizer()?;
    let lesson = LESSON.map(|(question, answer)| tokenizer.encode_chat(&Chat::new().user(question).assistant(answer)));
    let tokens = Tokens::new(&lesson.into_iter().collect::<Result<Vec<_>>>()?, options.device)?;
    let mut user = User {
        generator: &generator,
        prompt: generator.tokenizer().encode_prompt(&Chat::new().user(QUESTION))?.ids,
        options: pretrained.generation_options()?,
        pause: Duration::from_millis(options.pause_ms),
        gaps: Vec::new(),
        requests: Vec::new(),
        answers: Vec::new(),
    };
    user.options.temperature = 0.0;
    user.options.max_tokens = Some(32);

    let mut out = stdout();
    if options.measure {
        measure(&mut user, &tokens, options.steps)?;
    }
    user.ask()?;
    thread::scope(|scope| user.ask_beside(scope.spawn(|| tune(&generator, &tokens, options.steps, true))))?;
    user.ask()?;
    writeln!(out, "{} requests were answered; gaps between tokens: {}", user.answers.len(), spread(user.gaps))?;
    for same in user.answers.chunk_by(String::eq) {
        writeln!(out, "{:3} times: {:?}", same.len(), same[0])?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&Options::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(stderr(), "error: {error}");
    ExitCode::FAILURE
}
