//! The sampler, stop strings, streamed decoding and `consort generate`.

use consort::Tensor;
use consort::models::{Detokenizer, FinishReason, GenerationOptions, LanguageModel, Sampler, Tokenizer};
use serde_json::json;

use crate::fixtures::*;

/// How often each of four tokens is drawn, whose probabilities are 0.4, 0.3, 0.2 and 0.1.
fn shares(change: impl Fn(&mut GenerationOptions)) -> Vec<f64> {
    const DRAWS: usize = 4000;
    let mut options = GenerationOptions::default();
    options.temperature = 1.0;
    change(&mut options);
    let mut sampler = Sampler::new(&options, &[]).unwrap();
    let logits = Tensor::from_vec(vec![0.4f32, 0.3, 0.2, 0.1], [4], CPU).log();
    let mut shares = vec![0.0; 4];
    (0..DRAWS).for_each(|_| shares[sampler.choose(&logits).unwrap() as usize] += 1.0 / DRAWS as f64);
    shares
}

#[test]
fn draws_follow_the_temperature_and_the_filters() {
    let check = |got: Vec<f64>, weights: [f64; 4]| {
        let want = weights.map(|weight| weight / weights.iter().sum::<f64>());
        assert!(
            distance(&got, &want) < 0.03 && got.iter().zip(want).all(|(&a, b)| (a == 0.0) == (b == 0.0)),
            "{got:?} {want:?}"
        );
    };
    check(shares(|_| ()), [4.0, 3.0, 2.0, 1.0]);
    check(shares(|options| options.temperature = 0.5), [16.0, 9.0, 4.0, 1.0]);
    check(shares(|options| options.top_k = 2), [4.0, 3.0, 0.0, 0.0]);
    check(shares(|options| options.top_p = 0.75), [4.0, 3.0, 2.0, 0.0]);
    check(shares(|options| options.top_p = 0.0), [1.0, 0.0, 0.0, 0.0]);
    check(shares(|options| options.min_p = 0.6), [4.0, 3.0, 0.0, 0.0]);
    // After `top_k`, the first two have 7/9.
    check(shares(|options| (options.top_k, options.top_p) = (3, 0.75)), [4.0, 3.0, 0.0, 0.0]);
}

#[test]
fn streamed_text_has_whole_characters_and_nothing_of_a_stop_string() {
    let tokenizer = Tokenizer::find(fixture("tokenizers/bytes")).unwrap();
    let streamed = |text: &str, stop: &[&str]| {
        let mut stream =
            Detokenizer::new(&tokenizer, &Vec::from_iter(stop.iter().map(|stop| stop.to_string()))).unwrap();
        let mut shown = String::from_iter(tokenizer.ids(text).unwrap().into_iter().map(|id| stream.push(id).unwrap()));
        shown += &stream.flush().unwrap();
        (shown, stream.is_stopped())
    };
    assert_eq!(streamed(" é 漢字 🙂", &[]), (" é 漢字 🙂".into(), false));
    assert_eq!(streamed("one 漢 two 漢字 three", &["ree", "漢字"]), ("one 漢 two ".into(), true));
    assert_eq!(streamed("aaab", &["aab"]), ("a".into(), true));
    assert_eq!(streamed("the en", &["end"]), ("the en".into(), false));
}

#[test]
fn a_generation_says_why_it_has_ended() {
    let workspace = Workspace::new("llama");
    let tokenizer = workspace.pretrained().tokenizer().unwrap();
    let model: LanguageModel = workspace.pretrained().load(CPU).unwrap();
    let run = |change: &dyn Fn(&mut GenerationOptions)| {
        let mut options = GenerationOptions::default();
        // Only letters are left.
        options.suppress_tokens =
            (0..280).filter(|&id| !tokenizer.decode(&[id]).unwrap().starts_with(char::is_alphabetic)).collect();
        change(&mut options);
        let mut generation = model.generate(&tokenizer, &[7, 8], &options).unwrap();
        (Vec::from_iter(generation.by_ref().map(Result::unwrap)), generation.finish_reason().unwrap())
    };
    let (pieces, finish) = run(&|_| ());
    assert_eq!((pieces.len(), finish), (158, FinishReason::Length));
    assert_eq!(
        run(&|options| options.end_tokens = vec![pieces[0].token]),
        (pieces[..1].to_vec(), FinishReason::EndToken)
    );
    let (stopped, finish) = run(&|options| options.stop = vec![pieces[0].text.clone() + &pieces[1].text]);
    assert_eq!((stopped.len(), finish), (2, FinishReason::StopString));
    assert!(stopped.iter().all(|piece| piece.text.is_empty()));
}

#[test]
fn the_command_continues_a_text_answers_a_chat_and_scores_a_file() {
    let workspace = Workspace::new("llama");
    let plain = &workspace.lines("generate model --prompt Hello --tokens 9")[0];
    assert_eq!(plain["tokens"].as_array().unwrap().len(), 9);
    let streamed = workspace.command("generate model --prompt Hello --tokens 9").output().unwrap().stdout;
    assert_eq!(String::from_utf8(streamed).unwrap(), plain["text"].as_str().unwrap().to_owned() + "\n");

    let chat = &workspace.lines("generate model --chat --system Be --prompt Hello --tokens 1")[0];
    let text = "<|im_start|>system\nBe<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(chat["prompt"], json!(workspace.pretrained().tokenizer().unwrap().ids(text).unwrap()));

    let drawn = |seed| workspace.lines(&format!("generate model --prompt Hello --temperature 2 --seed {seed}"));
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2));

    let [exact, packed] =
        ["", " --quant q8_0"].map(|flag| workspace.lines(&format!("generate model --perplexity data/text.txt{flag}")));
    let ratio = |key: &str| packed[0][key].as_f64().unwrap() / exact[0][key].as_f64().unwrap();
    assert!((ratio("perplexity") - 1.0).abs() < 0.05 && ratio("bytes") < 0.3, "{exact:?} {packed:?}");
}

#[test]
fn the_command_names_what_it_cannot_do() {
    let workspace = Workspace::new("llama");
    assert_has(workspace.refusal("generate model --prompt Hello --tokens 160"), "pass the model's limit of 160");
    assert_has(workspace.refusal("generate model --prompt="), "the prompt is empty");
    assert_has(workspace.refusal("generate model --prompt a --top-p 2"), "top_p must be from 0 to 1");
    assert_has(workspace.refusal("generate model --perplexity data/text.txt --trace data/text.txt"), "would overwrite");
    let workspace = workspace.changed("generation_config.json", json!({"typical_p": 0.5}));
    workspace.lines("generate model --prompt a");
    assert_has(workspace.refusal("generate model --prompt a --temperature 1"), "typical_p");
    let workspace = workspace.changed("generation_config.json", json!({"num_beams": 4}));
    assert_has(workspace.refusal("generate model --prompt a"), "generation_config.json: num_beams = 4");
}
