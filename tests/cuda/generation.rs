//! Generating text for many users on GPUs: its tokens, and what a step launches and waits for.

use consort::models::{GenerationOptions, LanguageModel, Pretrained, TextGenerator, TextGeneratorOptions, Tokenizer};
use consort::{Device, Job, Priority, SchedulerOptions};
use futures_util::StreamExt;
use futures_util::future::join_all;
use pollster::block_on;

use crate::emulation::*;

fn generator(devices: &[Device]) -> TextGenerator {
    let tokenizer = Tokenizer::find("tests/fixtures/models/tokenizers/bytes").unwrap();
    let pretrained = Pretrained::find("tests/fixtures/models/llama").unwrap();
    let pool = SchedulerOptions::new(devices).start(move |device| pretrained.load::<LanguageModel>(device)).unwrap();
    block_on(TextGenerator::from_scheduler(&pool, &tokenizer, TextGeneratorOptions::default().prompt_tokens(256)))
        .unwrap()
}

/// The tokens of users whose prompts differ in length.
fn crowd(generator: &TextGenerator, users: u32, tokens: usize) -> Vec<Vec<u32>> {
    let mut options = GenerationOptions::default();
    options.max_tokens = Some(tokens);
    // Less urgent work would also wait for the fences that keep a GPU's queue short.
    let job = Job::new().priority(Priority::High);
    let texts = (0..users).map(|user| {
        let prompt: Vec<u32> = (0..5 + 4 * user).map(|place| 3 + place * (user + 1) % 250).collect();
        generator.generate(&job, &prompt, &options).unwrap().map(|piece| piece.unwrap().token).collect()
    });
    block_on(join_all(texts))
}

#[test]
fn a_crowd_on_two_gpus_gets_the_cpus_tokens() {
    on_each(&["--gpus 2"], |_| {
        assert_eq!(crowd(&generator(&gpus::<2>()), 6, 12), crowd(&generator(&[Device::Cpu(0)]), 6, 12));
        assert!(totals("launches").iter().all(|&launches| launches > 100));
    });
}

#[test]
fn a_step_of_decoding_launches_no_more_for_eight_texts_than_for_two_and_waits_at_most_twice() {
    on_each(&["--gpus 1"], |_| {
        let generator = generator(&gpus::<1>());
        // The launches and the waits between two reads near the end, when every text is still decoding.
        let [two, eight] = [2, 8].map(|users| {
            crowd(&generator, users, 10);
            let calls = calls();
            let step = calls.rsplit(|call| call.name == "download").nth(5).unwrap();
            let count = |names: &[&str]| step.iter().filter(|call| names.contains(&call.name.as_str())).count();
            [count(&["launch", "library"]), count(&["wait"])]
        });
        assert!(two[0] > 20 && eight[0] <= two[0] + 2 && eight[1] <= 2, "{two:?} {eight:?}");
    });
}
