//! The paged cache: attention over it, sharing prefixes, setting sequences aside, and surviving failures.

use std::hash::{DefaultHasher, Hash, Hasher};

use consort::faults::Fault;
use consort::nn::{KvSequence, PagedKvCache, PagedKvOptions};
use consort::{AttentionOptions, DType, Device, ErrorKind, Priority, Result, Tensor, get_client};

use crate::values::{close, floats, live_bytes, peak_bytes, reserved, tested};

const LAYERS: usize = 2;
const KEY_HEADS: usize = 2;
const WIDTH: usize = 12;
const TOKEN_BYTES: usize = LAYERS * 2 * KEY_HEADS * WIDTH * 4;
const SCALE: f64 = 0.4;

fn options() -> PagedKvOptions {
    PagedKvOptions::new(LAYERS, KEY_HEADS, WIDTH)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The queries, keys and values that follow from each of these texts, as in a model. Every half type holds them exactly.
fn projections(texts: &[&[u32]], layer: usize, device: Device) -> [Tensor; 3] {
    [(0, 3 * KEY_HEADS), (1, KEY_HEADS), (2, KEY_HEADS)].map(|(part, heads)| {
        let seeds = texts.iter().map(hash);
        let values = seeds.flat_map(|seed| (0..heads * WIDTH).map(move |place| hash((seed, layer, part, place)) % 64));
        Tensor::from_vec(values.map(|value| value as f32 / 32.0 - 1.0).collect(), [texts.len(), heads, WIDTH], device)
    })
}

/// Plain attention for the last tokens of a text, on the CPU.
fn expected(text: &[u32], last: usize, layer: usize, window: Option<usize>) -> Vec<f32> {
    let count = text.len();
    let prefixes: Vec<&[u32]> = (1..=count).map(|end| &text[..end]).collect();
    let [query, key, value] = projections(&prefixes, layer, Device::Cpu(0)).map(|x| x.transpose(0, 1).unsqueeze(0));
    let near = Tensor::ones([count, count], DType::Bool, Device::Cpu(0)).triu(1 - window.unwrap_or(count) as i64);
    let all = query.attention(&key, &value, AttentionOptions::default().causal(true).mask(&near).scale(SCALE));
    floats(&all.squeeze(0).transpose(0, 1).narrow(0, count - last, last))
}

struct Text {
    tokens: Vec<u32>,
    sequence: KvSequence,
}

impl Text {
    fn new(cache: &PagedKvCache, tokens: impl IntoIterator<Item = u32>, priority: Priority) -> Self {
        let tokens: Vec<u32> = tokens.into_iter().collect();
        Self { sequence: cache.sequence(&tokens, priority, 0), tokens }
    }

    fn push(&mut self, token: u32) {
        self.tokens.push(token);
        self.sequence.extend(&[token]);
    }
}

/// Takes a step of at most `most` tokens of each text, checks its results, and gives each one's number of tokens. The
/// second layer has a window.
fn step(cache: &mut PagedKvCache, texts: &[&Text], most: usize, device: Device) -> Result<Vec<usize>> {
    let mut step = cache.step();
    let counts = texts.iter().map(|text| step.add(&text.sequence, most)).collect::<Result<Vec<_>>>()?;
    let owners = texts.iter().zip(&counts).flat_map(|(text, &count)| std::iter::repeat_n(text, count));
    let prefixes: Vec<&[u32]> =
        owners.zip(step.positions()).map(|(text, position)| &text.tokens[..=position]).collect();
    assert!(prefixes.iter().map(|prefix| prefix.last().unwrap()).eq(step.tokens()));
    for (layer, window) in [None, Some(21)].into_iter().enumerate().filter(|_| !prefixes.is_empty()) {
        let got = step.attend(layer, projections(&prefixes, layer, device).each_ref(), SCALE, window).to_vec()?;
        let mut want = Vec::new();
        let mut end = 0;
        for &count in counts.iter().filter(|&&count| count > 0) {
            end += count;
            want.extend(expected(prefixes[end - 1], count, layer, window));
        }
        assert!(close(&got, &want, 2e-5), "layer {layer} of {counts:?}: {got:?} is not {want:?}");
    }
    step.commit().map(|()| counts)
}

fn read_all(cache: &mut PagedKvCache, texts: &[&Text], device: Device) -> usize {
    let counts = std::iter::repeat_with(|| step(cache, texts, 70, device).unwrap().iter().sum::<usize>());
    counts.take_while(|&count| count > 0).sum()
}

/// Texts come, grow and go at random, in a cache that is too small for them all.
fn crowd(dtype: DType, device: Device) {
    let bytes = 176 * TOKEN_BYTES / if dtype == DType::F32 { 1 } else { 2 };
    let mut cache = PagedKvCache::new(options().dtype(dtype).max_bytes(bytes).retained_tokens(64), device).unwrap();
    let mut texts: Vec<(Priority, Text)> = Vec::new();
    for round in 0..60u64 {
        let draw = |what: &str, bound: u64| hash((round, what)) % bound;
        if texts.len() < 5 {
            let common = (0..draw("common", 50) as u32).map(|place| place + draw("family", 2) as u32);
            let own = (0..=draw("own", 30)).map(|place| hash((round, place)) as u32);
            let priority = Priority::ALL[draw("priority", 3) as usize];
            texts.push((priority, Text::new(&cache, common.chain(own), priority)));
            texts.sort_by_key(|(priority, _)| std::cmp::Reverse(*priority));
        }
        let all: Vec<&Text> = texts.iter().map(|(_, text)| text).collect();
        assert!(step(&mut cache, &all, [1, 1, 7, 40][draw("most", 4) as usize], device).unwrap()[0] > 0);
        texts.iter_mut().filter(|(_, text)| text.sequence.pending() == 0).for_each(|(_, text)| text.push(round as u32));
        if draw("leaves", 4) == 0 {
            texts.remove(draw("which", texts.len() as u64) as usize);
        }
        assert!(cache.status().bytes <= bytes);
    }
    assert!(cache.status().set_aside > 0);
    drop(texts);
    assert!(cache.status().used_tokens == 0 && cache.status().retained_tokens <= 64);
}

#[test]
fn attention_over_pages_equals_plain_attention_in_a_crowd() {
    let client = get_client(tested()).unwrap();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        match client.supports_dtype(dtype) {
            true => crowd(dtype, tested()),
            false => println!("{} has no {dtype}", tested()),
        }
    }
}

#[test]
fn its_decomposition_does_too() {
    let device = reserved(160);
    let _hidden = Fault::no_fused_kernels().inject(device);
    crowd(DType::F32, device);
    crowd(DType::BF16, device);
}

#[test]
fn eight_texts_that_come_together_compute_and_hold_their_prefix_once() {
    let device = reserved(161);
    let before = live_bytes(device);
    let mut cache = PagedKvCache::new(options(), device).unwrap();
    let texts: Vec<Text> = (0..8).map(|user| Text::new(&cache, (0..320).chain([user; 5]), Priority::Normal)).collect();
    assert_eq!(read_all(&mut cache, &Vec::from_iter(&texts), device), 320 + 8 * 5);
    assert_eq!(cache.status().used_tokens, 320 + 8 * 16);
    assert!(live_bytes(device) - before < 2 * 320 * TOKEN_BYTES);
    assert_eq!(cache.sequence(&texts[0].tokens, Priority::Normal, 1).pending(), 325, "namespaces share nothing");

    drop(texts);
    let later = Text::new(&cache, 0..320, Priority::Normal);
    assert_eq!(read_all(&mut cache, &[&later], device), 16, "the last token's results are still needed");
    assert_eq!(cache.status().used_tokens, 320);
}

#[test]
fn the_least_urgent_is_set_aside_and_the_more_urgent_never_is() {
    let device = tested();
    let mut cache = PagedKvCache::new(options().max_bytes(96 * TOKEN_BYTES), device).unwrap();
    let [low, old, young] = [(100, Priority::Low), (200, Priority::Normal), (300, Priority::Normal)]
        .map(|(first, priority)| Text::new(&cache, first..first + 32, priority));
    assert_eq!(read_all(&mut cache, &[&low, &old, &young], device), 96);
    let pending = || [&low, &old, &young].map(|text| text.sequence.pending());
    let mut high = Text::new(&cache, 0..32, Priority::High);
    read_all(&mut cache, &[&high], device);
    assert_eq!(pending(), [32, 0, 0]);
    high.push(7);
    assert_eq!(read_all(&mut cache, &[&high, &old, &young, &low], device), 1);
    assert_eq!(pending()[..2], [32, 0]);
    drop(high);
    read_all(&mut cache, &[&old, &young, &low], device);
    assert_eq!(pending(), [0; 3]);

    let long = Text::new(&cache, 0..97, Priority::High);
    let refusal = step(&mut cache, &[&long], 1, device).unwrap_err();
    assert!(refusal.kind() == ErrorKind::OutOfMemory && refusal.to_string().contains("a cache of 96"), "{refusal}");
}

#[test]
fn writing_never_copies_the_cache_and_trimming_gives_memory_back() {
    let device = Device::Cpu(162);
    let mut cache = PagedKvCache::new(options(), device).unwrap();
    let filler = cache.sequence(&[1; 100_000], Priority::Normal, 0);
    cache.step().add(&filler, 1).unwrap();
    let mut text = Text::new(&cache, 0..40, Priority::Normal);
    read_all(&mut cache, &[&text], device);
    drop(filler);
    let full = live_bytes(device);
    get_client(device).unwrap().set_memory_budget(full + full / 10);
    for token in 0..20 {
        text.push(token);
        assert_eq!(read_all(&mut cache, &[&text], device), 1);
    }
    assert!(peak_bytes(device) < 2 * full);

    cache.trim(0).unwrap();
    assert!(live_bytes(device) < full / 100);
    text.push(1);
    assert_eq!(read_all(&mut cache, &[&text], device), 1, "its pages have moved");
    drop(text);
    cache.trim(0).unwrap();
    assert_eq!(live_bytes(device), 0);
}

#[test]
fn a_failed_step_or_a_refused_growth_costs_no_earlier_token() {
    let device = Device::Cpu(163);
    let mut cache = PagedKvCache::new(options(), device).unwrap();
    let mut text = Text::new(&cache, 0..31, Priority::Normal);
    read_all(&mut cache, &[&text], device);
    text.push(1);
    for after in 0..6 {
        let _fault = Fault::fail("no").on("paged attention").after(after).times(1).inject(device);
        assert!(step(&mut cache, &[&text], 1, device).is_err());
        assert_eq!(text.sequence.pending(), 1);
    }
    let mut unfinished = cache.step();
    unfinished.add(&text.sequence, 1).unwrap();
    let [query, key, value] = projections(&[&text.tokens], 0, device);
    assert_eq!(unfinished.attend(0, [&query, &query, &value], 1.0, None).wait().unwrap_err().kind(), ErrorKind::Shape);
    unfinished.attend(0, [&query, &key, &value], 1.0, None).wait().unwrap();
    assert!(unfinished.commit().unwrap_err().to_string().contains("1 of the 2 layers"));

    get_client(device).unwrap().set_memory_budget(live_bytes(device) + 50_000);
    let long = Text::new(&cache, 500..5000, Priority::Low);
    assert_eq!(step(&mut cache, &[&text, &long], 1, device).unwrap(), [1, 0]);
    drop(text);
    assert_eq!(step(&mut cache, &[&long], 1, device).unwrap_err().kind(), ErrorKind::OutOfMemory);
    get_client(device).unwrap().set_memory_budget(None);
    assert_eq!(step(&mut cache, &[&long], 9, device).unwrap(), [9]);
}

/// Widths and numbers of heads that take each form of the kernel for one token, in lengths around a page's.
#[test]
fn decoding_equals_plain_attention_for_any_width_and_sharing() {
    let draws = consort::Generator::new(5);
    let cases =
        [(16, 1, DType::F32), (64, 2, DType::F16), (80, 3, DType::BF16), (128, 7, DType::F32), (48, 4, DType::F32)];
    let client = get_client(tested()).unwrap();
    for (width, sharing, dtype) in cases {
        let dtype = if client.supports_dtype(dtype) { dtype } else { DType::F32 };
        let mut cache = PagedKvCache::new(PagedKvOptions::new(1, 2, width).dtype(dtype), tested()).unwrap();
        let sequence = cache.sequence(&[0; 19], Priority::Normal, 0);
        let [query, key, value] =
            [2 * sharing, 2, 2].map(|heads| draws.randn([19, heads, width], tested()).cast(dtype).cast(DType::F32));
        let [queries, keys, values] = [&query, &key, &value].map(|x| x.transpose(0, 1).unsqueeze(0));
        let want = queries.attention(&keys, &values, AttentionOptions::default().causal(true).scale(0.1));
        for token in 0..19 {
            let mut step = cache.step();
            step.add(&sequence, 1).unwrap();
            let got = step.attend(0, [&query, &key, &value].map(|x| x.narrow(0, token, 1)).each_ref(), 0.1, None);
            assert!(close(&floats(&got), &floats(&want.narrow(2, token, 1)), 2e-5), "token {token} of width {width}");
            step.commit().unwrap();
        }
    }
}
