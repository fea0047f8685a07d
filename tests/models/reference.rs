//! Every family against the outputs and the losses of transformers, on the devices in `CONSORT_TEST_DEVICES`.
//!
//! `CONSORT_MODEL_CASES` names another file of cases, such as one for models on the hub.

use std::path::PathBuf;

use consort::models::{
    Encoding, ImageClassifier, LanguageModel, Pretrained, TextClassifier, TextEmbedder, TextGeneratorOptions, Tokens,
};
use consort::nn::Module;
use consort::{Device, Job, Priority, Result, Tensor};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::fixtures::*;
use crate::generator::{start, together};
use crate::listed::listed;

/// Outputs are within this share of the largest expected one.
const TOLERANCE: f64 = 1e-4;
/// A product with Q8_0 weights may round the activations too.
const QUANTIZED_TOLERANCE: f64 = 1e-2;

struct Case {
    json: Value,
    workspace: Workspace,
}

impl Case {
    fn get<T: DeserializeOwned>(&self, key: &str) -> T {
        T::deserialize(&self.json[key]).unwrap()
    }

    fn name(&self) -> String {
        ["hub", "folders", "file", "changes"].map(|key| self.json[key].to_string()).join(" ").replace("null ", "")
    }

    fn source(&self) -> PathBuf {
        let local = self.workspace.path("model").join(self.json["file"].as_str().unwrap_or_default());
        self.json["hub"].as_str().map_or(local, PathBuf::from)
    }

    /// The expected values are taken at even steps through the whole.
    fn check_within(&self, tolerance: f64, got: &Tensor, want: &Value) -> Result<()> {
        let want: Vec<f32> = serde_json::from_value(want.clone()).unwrap();
        let got: Vec<f32> = got.to_vec()?.into_iter().step_by((got.numel() / 48).max(1) | 1).collect();
        let error = distance(&got, &want) / f64::from(want.iter().fold(0.0, |largest, x| x.abs().max(largest)));
        println!("{error:.1e} {}", self.name());
        assert!(error <= tolerance, "{}: {got:?} {want:?}", self.name());
        Ok(())
    }

    fn check(&self, got: &Tensor, want: &Value) -> Result<()> {
        self.check_within(TOLERANCE, got, want)
    }
}

fn cases(kind: &str) -> Vec<Case> {
    let path = std::env::var_os("CONSORT_MODEL_CASES").map_or_else(|| fixture("cases.jsonl"), PathBuf::from);
    let lines = std::fs::read_to_string(path).unwrap();
    let case = |json: Value| {
        let folders: Vec<&str> = json["folders"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let mut workspace = Workspace::of(&folders);
        for (file, change) in json["changes"].as_object().into_iter().flatten() {
            workspace = workspace.changed(file, change.clone());
        }
        Case { json, workspace }
    };
    let all = lines.lines().map(|line| line.parse::<Value>().unwrap());
    let cases: Vec<Case> = all.filter(|json| json["kind"] == kind).map(case).collect();
    assert!(!cases.is_empty(), "there is no case of the kind {kind}");
    cases
}

fn on_each_case(kind: &str, check: impl Fn(&Case, &Pretrained, Device) -> Result<()>) {
    for case in cases(kind) {
        for (name, device) in listed("cpu") {
            let checked = Pretrained::find(case.source()).and_then(|pretrained| check(&case, &pretrained, device));
            checked.unwrap_or_else(|error| panic!("{} on {name}: {error}", case.name()));
        }
    }
}

#[test]
fn outputs_of_language_models_are_those_of_transformers() {
    on_each_case("language", |case, pretrained, device| {
        let tokenizer = pretrained.tokenizer()?;
        let texts: Vec<String> = case.get("texts");
        let encoded: Vec<Encoding> = texts.iter().map(|text| tokenizer.encode(text)).collect::<Result<_>>()?;
        assert_eq!(Vec::from_iter(encoded.iter().map(|text| text.ids.clone())), case.get::<Vec<Vec<u32>>>("ids"));
        let check_logits = |model: &LanguageModel, tolerance| {
            let logits = model.logits(&Tokens::new(&encoded, device)?)?;
            encoded.iter().enumerate().try_for_each(|(row, text)| {
                let own = logits.narrow(0, row, 1).narrow(1, 0, text.ids.len());
                case.check_within(tolerance, &own, &case.json["logits"][row])
            })
        };
        if case.json["is_quantized"] == true {
            let packed: LanguageModel = pretrained.load(device)?;
            assert!(packed.parameters().iter().all(|(_, param)| param.scheme().is_some() == (param.rank() == 2)));
            check_logits(&packed, QUANTIZED_TOLERANCE)?;
        }
        let model: LanguageModel = pretrained.clone().dequantize().load(device)?;
        check_logits(&model, TOLERANCE)?;
        check_logits(&model.detached(), TOLERANCE)?;

        let mut options = pretrained.generation_options()?;
        options.max_tokens = case.get("max_tokens");
        let pieces = model.generate(&tokenizer, &encoded[0].ids, &options)?.collect::<Result<Vec<_>>>()?;
        assert_eq!(
            Vec::from_iter(pieces.iter().map(|piece| piece.token)),
            case.get::<Vec<u32>>("tokens"),
            "{}",
            case.name()
        );
        assert_eq!(String::from_iter(pieces.into_iter().map(|piece| piece.text)), case.get::<String>("text"));
        Ok(())
    });
}

/// The crowd has the same prompt at each priority, one that shares its start, and others.
#[test]
fn outputs_of_a_generator_are_those_of_transformers_alone_and_in_a_crowd() {
    let devices: Vec<Device> = listed("cpu:0,cpu:1").into_iter().map(|(_, device)| device).collect();
    for case in cases("language") {
        let pretrained = Pretrained::find(case.source()).unwrap().dequantize();
        let generator = start(&pretrained, &devices, TextGeneratorOptions::default().prompt_tokens(24));
        let prompt = case.get::<Vec<Vec<u32>>>("ids").swap_remove(0);
        let want: Vec<u32> = case.get("tokens");
        let mut options = pretrained.generation_options().unwrap();
        options.max_tokens = case.get("max_tokens");
        let ask =
            |prompt: &[u32], priority| generator.generate(&Job::new().priority(priority), prompt, &options).unwrap();
        assert_eq!(together([ask(&prompt, Priority::Normal)]), [&want[..]], "{}", case.name());

        let others = [&prompt[..1], &prompt[1..], &[&prompt[..prompt.len() - 1], &prompt[..1]].concat()]
            .map(|prompt| ask(prompt, Priority::High));
        let same = Priority::ALL.iter().map(|&priority| ask(&prompt, priority));
        assert_eq!(together(others.into_iter().chain(same))[3..], [&want[..]; 3], "{}", case.name());
    }
}

#[test]
fn outputs_of_classifiers_and_rankers_are_those_of_transformers() {
    on_each_case("classifier", |case, pretrained, device| {
        let tokenizer = pretrained.tokenizer()?;
        let texts: Vec<String> = case.get("texts");
        let tokens = match case.get::<Option<Vec<String>>>("pairs") {
            Some(pairs) => {
                let encoded = texts.iter().zip(&pairs).map(|(first, second)| tokenizer.encode_pair(first, second));
                Tokens::new(&encoded.collect::<Result<Vec<_>>>()?, device)?
            }
            None => tokenizer.batch(&texts, device)?,
        };
        let model: TextClassifier = pretrained.load(device)?;
        case.check(&model.logits(&tokens)?, &case.json["logits"])?;
        case.check(&model.detached().logits(&tokens)?, &case.json["logits"])?;
        case.json.get("scores").map_or(Ok(()), |scores| case.check(&model.scores(&tokens)?, scores))
    });
}

#[test]
fn outputs_of_embedders_are_those_of_sentence_transformers_and_survive_saving() {
    on_each_case("embedder", |case, pretrained, device| {
        let check = |pretrained: &Pretrained| {
            let tokenizer = pretrained.sentence_tokenizer(case.json["prompt"].as_str())?;
            let model = pretrained.load::<TextEmbedder>(device)?.detached();
            assert_eq!(model.dimensions(), case.get::<usize>("dimensions"));
            case.check(
                &model.embed(&tokenizer.batch(&case.get::<Vec<String>>("texts"), device)?)?,
                &case.json["vectors"],
            )?;
            Ok::<_, consort::Error>(model)
        };
        pretrained.save(&check(pretrained)?, case.workspace.path("saved"))?;
        check(&Pretrained::find(case.workspace.path("saved"))?).map(drop)
    });
}

#[test]
fn outputs_of_image_classifiers_and_their_preprocessing_are_those_of_transformers() {
    on_each_case("images", |case, pretrained, device| {
        let within = |folder: PathBuf| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let mut paths: Vec<PathBuf> = within(fixture("data/images")).flat_map(within).collect();
        paths.sort();
        let processor = pretrained.image_processor()?;
        let images =
            Tensor::stack(&paths.iter().map(|path| processor.open(path, device)).collect::<Result<Vec<_>>>()?, 0);
        case.check(&images, &case.json["pixels"])?;
        case.check(&pretrained.load::<ImageClassifier>(device)?.logits(&images)?, &case.json["logits"])
    });
}

#[test]
fn losses_follow_the_trainers_on_one_device_and_on_several() {
    let devices: Vec<String> = listed("cpu:0,cpu:1,cpu:2").into_iter().map(|(name, _)| name).collect();
    for case in cases("training") {
        let flags = case.get::<Vec<String>>("flags").join(" ");
        // Batch norm takes each device's own statistics, unless they are frozen.
        let has_batch_norm = case.name().contains("resnet") && !flags.contains("--freeze-batch-norm");
        for count in if has_batch_norm { vec![1] } else { vec![1, devices.len()] } {
            let run =
                format!("--data data/{} {flags} --devices {}", case.get::<String>("data"), devices[..count].join(","));
            let got = case.workspace.losses(&run);
            let want: Vec<f64> = case.get("losses");
            println!("{:.1e} {} on {count}", distance(&got, &want), case.name());
            assert!(distance(&got, &want) < 1e-4, "{} {run}: {got:?} {want:?}", case.name());
        }
    }
}
