//! Generating for many users at once. `reference.rs` compares it with transformers; this has what can go wrong.

use consort::faults::Fault;
use consort::models::*;
use consort::nn::Module;
use consort::{DType, Device, ErrorKind, Job, Priority, SchedulerOptions, get_client};
use futures_util::StreamExt;
use futures_util::future::join_all;
use pollster::block_on;

use crate::fixtures::*;

pub(crate) fn start(pretrained: &Pretrained, devices: &[Device], options: TextGeneratorOptions) -> TextGenerator {
    let tokenizer = pretrained.tokenizer().unwrap();
    let pretrained = pretrained.clone();
    let pool = SchedulerOptions::new(devices).start(move |device| pretrained.load(device)).unwrap();
    block_on(TextGenerator::from_scheduler(&pool, &tokenizer, options)).unwrap()
}

/// The tokens of texts that are generated together.
pub(crate) fn together(streams: impl IntoIterator<Item = PieceStream>) -> Vec<Vec<u32>> {
    block_on(join_all(streams.into_iter().map(|pieces| pieces.map(|piece| piece.unwrap().token).collect())))
}

fn greedy(tokens: usize) -> GenerationOptions {
    let mut options = GenerationOptions::default();
    options.max_tokens = Some(tokens);
    options
}

fn prompt(user: u32, length: u32) -> Vec<u32> {
    (0..length).map(|place| 3 + (place * 7 + user * place * place) % 250).collect()
}

/// One at a time, with the plain cache.
fn alone(model: &LanguageModel, generator: &TextGenerator, prompt: &[u32], options: &GenerationOptions) -> Vec<u32> {
    model.generate(generator.tokenizer(), prompt, options).unwrap().map(|piece| piece.unwrap().token).collect()
}

fn check_crowd(generator: &TextGenerator, model: &LanguageModel, options: &GenerationOptions) {
    let prompts: Vec<Vec<u32>> = (0..9).map(|user| prompt(user, 20 + 9 * user)).collect();
    let jobs = Priority::ALL.iter().cycle().map(|&priority| Job::new().priority(priority));
    let streams: Vec<_> =
        prompts.iter().zip(jobs).map(|(prompt, job)| generator.generate(&job, prompt, options).unwrap()).collect();
    let expected: Vec<_> = prompts.iter().map(|prompt| alone(model, generator, prompt, options)).collect();
    assert_eq!(together(streams), expected);
}

#[test]
fn texts_that_are_set_aside_for_want_of_room_get_the_same_tokens_and_draws() {
    let workspace = Workspace::new("llama");
    let model = workspace.pretrained().load(CPU).unwrap();
    let roomy = start(&workspace.pretrained(), &[CPU], TextGeneratorOptions::default());
    together([roomy.generate(&Job::new(), &[5], &greedy(2)).unwrap()]);
    let small = TextGeneratorOptions::default().cache_bytes(roomy.caches()[0].1.bytes);
    let generator = start(&workspace.pretrained(), &[Device::Cpu(20)], small);
    let mut options = greedy(50);
    check_crowd(&generator, &model, &options);
    options.temperature = 0.8;
    options.top_p = 0.9;
    check_crowd(&generator, &model, &options);
    assert!(generator.caches()[0].1.set_aside > 0);
}

#[test]
fn texts_go_on_when_their_device_is_lost() {
    let workspace = Workspace::new("llama");
    let devices = [21, 22].map(Device::Cpu);
    let generator = start(&workspace.pretrained(), &devices, TextGeneratorOptions::default());
    let fault = Fault::lose_device().on("paged attention").after(100).times(1).inject(devices[0]);
    check_crowd(&generator, &workspace.pretrained().load(CPU).unwrap(), &greedy(40));
    assert_eq!(fault.strikes(), 1);
}

#[test]
fn under_a_tight_budget_passes_shrink_and_a_text_that_cannot_fit_fails_alone() {
    let workspace = Workspace::new("llama");
    let device = Device::Cpu(23);
    let generator = start(&workspace.pretrained(), &[device], TextGeneratorOptions::default().prompt_tokens(512));
    let client = get_client(device).unwrap();
    let weights = client.memory().unwrap().live_bytes;
    client.set_memory_budget(weights + 120_000);
    check_crowd(&generator, &workspace.pretrained().load(CPU).unwrap(), &greedy(8));
    assert!(client.status().failures > 0, "the budget was not tight");

    client.set_memory_budget(weights + 100);
    let mut pieces = generator.generate(&Job::new(), &prompt(1, 30), &greedy(8)).unwrap();
    assert_eq!(pieces.next_blocking().unwrap().unwrap_err().kind(), ErrorKind::OutOfMemory);
    client.set_memory_budget(None);
    check_crowd(&generator, &workspace.pretrained().load(CPU).unwrap(), &greedy(8));
}

#[test]
fn a_conversations_next_turn_finds_the_device_that_has_its_cache() {
    let workspace = Workspace::new("llama");
    let generator = start(&workspace.pretrained(), &[24, 25].map(Device::Cpu), TextGeneratorOptions::default());
    let mut text = prompt(1, 40);
    for cached in [0, 48, 80] {
        let mut pieces = generator.generate(&Job::new(), &text, &greedy(10)).unwrap();
        text.extend(std::iter::from_fn(|| pieces.next_blocking()).map(|piece| piece.unwrap().token));
        assert_eq!((pieces.cached_tokens(), pieces.finish_reason()), (cached, Some(FinishReason::Length)));
        text.extend(prompt(2, 22));
    }
}

#[test]
fn a_long_prompt_is_read_in_pieces_while_others_stream_and_a_dropped_text_frees_its_cache() {
    let workspace = Workspace::new("llama");
    let device = Device::Cpu(26);
    let generator = start(&workspace.pretrained(), &[device], TextGeneratorOptions::default().prompt_tokens(8));
    let _slow = Fault::delay(std::time::Duration::from_millis(3)).on("paged attention").inject(device);
    let [long, short] = [(1, 120), (2, 4)].map(|(user, length)| {
        generator.generate(&Job::new(), &prompt(user, length), &greedy(40)).unwrap().map(move |_| user)
    });
    let mut both = futures_util::stream::select(long, short);
    let before: Vec<u32> = block_on(both.by_ref().take_while(|&user| std::future::ready(user == 2)).collect());
    assert!(before.len() >= 8, "only {} tokens came while the prompt was read", before.len());
    drop(both);
    while generator.caches()[0].1.used_tokens > 0 {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert!(generator.caches()[0].1.retained_tokens < 120 + 40 + 16);
}

#[test]
fn an_adapter_serves_later_requests_and_never_earlier_ones_or_their_cache() {
    let workspace = Workspace::new("llama");
    let device = Device::Cpu(27);
    let generator = start(&workspace.pretrained(), &[device], TextGeneratorOptions::default());
    let base: LanguageModel = workspace.pretrained().load(CPU).unwrap();
    let mut tuned = base.clone();
    assert_has(generator.set_adapter(Some(&tuned)).unwrap_err(), "has no adapter");
    tuned.add_lora(&LoraOptions::new(2).targets(["k_proj", "v_proj", "up_proj"])).unwrap();
    let draws = consort::Generator::new(3);
    let changed = |name: &str, x: &consort::Tensor| {
        if name.contains("lora") { draws.randn(x.shape(), CPU) * 0.3 } else { x.clone() }
    };
    tuned.map_parameters(changed).unwrap();

    let text = prompt(3, 50);
    let options = greedy(30);
    let [plain, adapted] = [&base, &tuned].map(|model| alone(model, &generator, &text, &options));
    assert_ne!(plain, adapted);
    let ask = || generator.generate(&Job::new(), &text, &options).unwrap();
    assert_eq!(together([ask()]), [&plain[..]]);
    let earlier = ask();
    generator.set_adapter(Some(&tuned)).unwrap();
    assert_eq!(together([earlier, ask()]), [&plain[..], &adapted]);

    let _fault = Fault::lose_device().on("paged attention").after(20).times(1).inject(device);
    assert_eq!(together([ask()]), [&adapted[..]], "a rebuilt replica has the adapter again");
    let mut other: LanguageModel = Workspace::new("gpt2").pretrained().load(CPU).unwrap();
    other.add_lora(&LoraOptions::new(2)).unwrap();
    assert_has(generator.set_adapter(Some(&other)).unwrap_err(), "does not fit");
    generator.set_adapter(None).unwrap();
    assert_eq!(together([ask()]), [plain]);
}

#[test]
fn a_cache_in_a_half_type_takes_half_the_memory_and_mistakes_are_named() {
    let workspace = Workspace::new("llama");
    let [whole, half] = [DType::F32, DType::F16].map(|dtype| {
        let generator = start(&workspace.pretrained(), &[CPU], TextGeneratorOptions::default().cache_dtype(dtype));
        let tokens = together([generator.generate(&Job::new(), &prompt(1, 30), &greedy(6)).unwrap()]);
        (tokens, generator.caches()[0].1.bytes, generator)
    });
    assert_eq!((whole.0, whole.1), (half.0, 2 * half.1));
    let refusal = |prompt: &[u32], tokens| whole.2.generate(&Job::new(), prompt, &greedy(tokens)).unwrap_err();
    assert_has(refusal(&[], 1), "the prompt is empty");
    assert_has(refusal(&[5, 9999], 1), "the token 9999");
    assert_has(refusal(&[5], 160), "limit of 160");
    assert_eq!(together([whole.2.generate(&Job::new(), &[5], &greedy(0)).unwrap()]), [[0; 0]]);
}
