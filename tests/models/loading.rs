//! Loading, refusing and saving models and adapters.

use consort::library::safetensors;
use consort::models::{
    Config, ImageClassifier, LanguageModel, LoraOptions, Model, Pretrained, TextClassifier, TextEmbedder, Tokens,
    Transformer,
};
use consort::nn::{Module, init};
use consort::train::Batch;
use consort::{DType, Tensor};
use serde_json::json;

use crate::fixtures::*;

fn tokens() -> Tokens {
    Tokens::new(&[vec![5, 9, 40, 7, 100].into(), vec![8, 30].into()], CPU).unwrap()
}

fn logits(model: &LanguageModel) -> Vec<f32> {
    model.logits(&tokens()).unwrap().cast(DType::F32).to_vec().unwrap()
}

fn scores(pretrained: &Pretrained) -> Vec<f32> {
    pretrained.load::<TextClassifier>(CPU).unwrap().logits(&tokens()).unwrap().to_vec().unwrap()
}

/// Rewrites a model's weights file. A tensor may become none, or several.
fn rewrite(workspace: &Workspace, change: impl Fn(String, Tensor) -> Vec<(String, Tensor)>) {
    let path = workspace.path("model/model.safetensors");
    let tensors = safetensors::load(&path, CPU).unwrap().into_iter().flat_map(|(name, x)| change(name, x)).collect();
    safetensors::save(path, &tensors).unwrap();
}

#[test]
fn what_would_change_the_result_is_refused_by_name_before_any_weights_are_read() {
    let refusals = [
        ("llama", json!({"model_type": "t5"}), "\"t5\" is not supported"),
        ("llama", json!({"model_type": null}), "no model_type"),
        ("llama", json!({"quantization_config": {"quant_method": "gptq"}}), "quantization_config"),
        ("llama", json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        ("llama", json!({"rope_scaling": {"rope_type": "linear", "factor": 0}}), "factor must be above 0"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"hidden_act": "xielu"}), "hidden_act"),
        ("llama", json!({"num_attention_heads": 0}), "num_attention_heads must be"),
        ("llama", json!({"num_hidden_layers": 1_000_000}), "past the limit"),
        ("llama", json!({"hidden_size": "wide"}), "hidden_size"),
        ("llama", json!({"rms_norm_eps": -1}), "rms_norm_eps"),
        ("gpt2", json!({"add_cross_attention": true}), "add_cross_attention"),
        ("bert", json!({"position_embedding_type": "relative_key"}), "position_embedding_type"),
        ("bert", json!({"is_decoder": true}), "is_decoder"),
        ("bert", json!({"pruned_heads": {"0": [1]}}), "pruned_heads"),
        ("resnet", json!({"layer_type": "preactivation"}), "layer_type"),
        ("vit", json!({"patch_size": 100}), "0 patches"),
    ];
    for (model, change, cause) in refusals {
        let workspace = Workspace::new(model).changed("config.json", change);
        std::fs::remove_file(workspace.path("model/model.safetensors")).unwrap();
        let error = Pretrained::find(workspace.path("model")).unwrap_err();
        assert_has(&error, cause);
        assert_has(&error, "config.json");
    }
}

#[test]
fn weights_that_do_not_fit_are_named() {
    let refusal = |workspace: &Workspace| workspace.pretrained().load::<LanguageModel>(CPU).unwrap_err();
    assert_has(refusal(&Workspace::new("qwen2").changed("config.json", json!({"model_type": "llama"}))), "k_proj.bias");
    assert_has(
        refusal(&Workspace::new("llama").changed("config.json", json!({"intermediate_size": 8}))),
        "[32, 32], not [8, 32]",
    );
    assert_has(refusal(&Workspace::new("llama").changed("config.json", json!({"num_hidden_layers": 1}))), "layers.1.");
    assert_has(
        refusal(&Workspace::new("llama").changed("config.json", json!({"tie_word_embeddings": false}))),
        "missing lm_head",
    );
    assert_has(refusal(&Workspace::new("bert")), "not a model that continues a text");
    assert_has(Workspace::new("llama").pretrained().load::<TextClassifier>(CPU).unwrap_err(), "new_head");
    assert_has(Workspace::new("bert").pretrained().load::<ImageClassifier>(CPU).unwrap_err(), "not of images");
}

#[test]
fn older_names_and_constants_load() {
    let workspace = Workspace::new("bert");
    let want = scores(&workspace.pretrained());
    rewrite(&workspace, |name, x| {
        let name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        vec![(name, x), ("bert.embeddings.position_ids".into(), Tensor::arange(0, 160, 1, CPU))]
    });
    assert_eq!(scores(&workspace.pretrained()), want);
}

#[test]
fn tied_weights_load_under_either_name_or_both() {
    for names in [&["lm_head.weight"][..], &["lm_head.weight", "model.embed_tokens.weight"]] {
        let workspace = Workspace::new("llama");
        let want = logits(&workspace.pretrained().load(CPU).unwrap());
        let renamed = |x: Tensor| names.iter().map(|name| (name.to_string(), x.clone())).collect();
        rewrite(&workspace, |name, x| if name.contains("embed_tokens") { renamed(x) } else { vec![(name, x)] });
        let model: LanguageModel = workspace.pretrained().load(CPU).unwrap();
        assert!(!model.state_dict().contains_key("lm_head.weight"));
        assert_eq!(logits(&model), want);
    }
}

#[test]
fn a_vocabulary_in_older_files_gives_the_same_tokens() {
    let text = "The <|endoftext|> Licensed WORK, [SEP] é";
    for model in ["bert", "gpt2"] {
        let workspace = Workspace::new(model).changed("tokenizer_config.json", json!({"eos_token": null}));
        let want = workspace.pretrained().tokenizer().unwrap().encode_pair(text, "a").unwrap().ids;
        let described = read_json(workspace.path("model/tokenizer.json"))["model"].clone();
        std::fs::remove_file(workspace.path("model/tokenizer.json")).unwrap();
        assert_has(workspace.pretrained().tokenizer().unwrap_err(), "no tokenizer.json");

        let mut words: Vec<_> = described["vocab"].as_object().unwrap().iter().collect();
        words.sort_by_key(|(_, id)| id.as_u64());
        workspace.write("model/vocab.txt", String::from_iter(words.iter().map(|(word, _)| format!("{word}\r\n"))));
        workspace.write("model/vocab.json", described["vocab"].to_string());
        let merges: Option<Vec<[String; 2]>> = serde_json::from_value(described["merges"].clone()).unwrap();
        let merges = merges.into_iter().flatten().map(|pair| pair.join(" ") + "\n");
        workspace.write("model/merges.txt", String::from_iter(["#version: 0.2\n".into()].into_iter().chain(merges)));
        assert_eq!(workspace.pretrained().tokenizer().unwrap().encode_pair(text, "a").unwrap().ids, want);
    }
}

#[test]
fn a_saved_model_has_the_tensors_that_transformers_wrote() {
    fn check<M: Model>(name: &str) {
        let workspace = Workspace::new(name);
        let pretrained = workspace.pretrained().dtype(DType::BF16);
        pretrained.save(&pretrained.load::<M>(CPU).unwrap(), workspace.path("saved")).unwrap();
        let [got, want] = ["saved", "model"].map(|folder| {
            let tensors = safetensors::load(workspace.path(folder).join("model.safetensors"), CPU).unwrap();
            let described = |(name, x): (_, Tensor)| {
                (name, x.shape().to_vec(), x.dtype(), x.cast(DType::F32).to_vec::<f32>().unwrap())
            };
            let config = read_json(workspace.path(folder).join("config.json"));
            (
                Vec::from_iter(tensors.into_iter().map(described)),
                config["architectures"].clone(),
                config["dtype"].clone(),
            )
        });
        assert!(got == want, "{name}");
    }
    ["gpt2", "llama", "mistral", "qwen2", "qwen3"].into_iter().for_each(check::<LanguageModel>);
    ["bert", "distilbert", "roberta", "mpnet", "qwen3-classifier"].into_iter().for_each(check::<TextClassifier>);
    ["resnet", "vit"].into_iter().for_each(check::<ImageClassifier>);
}

#[test]
fn a_saved_tokenizer_or_image_processor_names_the_classes_that_transformers_needs() {
    let workspace = Workspace::new("distilbert");
    workspace.write("model/tokenizer_config.json", "{}");
    workspace.write("model/special_tokens_map.json", r#"{"mask_token": {"content": "[MASK]"}}"#);
    let pretrained = workspace.pretrained();
    pretrained.save(&pretrained.load::<TextClassifier>(CPU).unwrap(), workspace.path("saved")).unwrap();
    assert_eq!(
        read_json(workspace.path("saved/tokenizer_config.json")),
        json!({"tokenizer_class": "DistilBertTokenizer", "mask_token": {"content": "[MASK]", "__type": "AddedToken"}})
    );

    let workspace = Workspace::new("vit");
    workspace.write("model/preprocessor_config.json", r#"{"size": 24}"#);
    let pretrained = workspace.pretrained();
    pretrained.save(&pretrained.load::<ImageClassifier>(CPU).unwrap(), workspace.path("saved")).unwrap();
    assert_eq!(
        read_json(workspace.path("saved/preprocessor_config.json"))["image_processor_type"],
        "ViTImageProcessor"
    );
}

#[test]
fn a_gguf_model_is_saved_as_a_folder_with_its_tokenizer() {
    let folder = tempfile::tempdir().unwrap();
    let pretrained = Pretrained::find(fixture("gguf/llama-q8.gguf")).unwrap();
    pretrained.save(&pretrained.load::<LanguageModel>(CPU).unwrap(), &folder).unwrap();
    let saved = Pretrained::find(&folder).unwrap();
    assert_eq!(logits(&saved.load(CPU).unwrap()), logits(&pretrained.clone().dequantize().load(CPU).unwrap()));
    assert_eq!(
        saved.tokenizer().unwrap().encode("a<|im_end|>").unwrap(),
        pretrained.tokenizer().unwrap().encode("a<|im_end|>").unwrap()
    );
    // The first is known only by its name.
    assert_eq!(saved.generation_options().unwrap().end_tokens, [2, 0]);
}

#[test]
fn every_family_runs_in_half_types_and_quantized() {
    for name in ["gpt2", "llama", "mistral", "qwen3", "bert", "distilbert", "roberta", "mpnet"] {
        let pretrained = Workspace::new(name);
        let pretrained = (pretrained.pretrained(), pretrained);
        let hidden = |pretrained: Pretrained| pretrained.load::<Transformer>(CPU).unwrap().forward(&tokens()).unwrap();
        let want = hidden(pretrained.0.clone());
        for (dtype, scheme) in
            [(DType::BF16, None), (DType::F16, None), (DType::F32, Some("int8-row")), (DType::F16, Some("int8-row"))]
        {
            let typed = pretrained.0.clone().dtype(dtype);
            let got = hidden(scheme.map_or(typed.clone(), |scheme| typed.quantize(scheme.parse().unwrap()).unwrap()));
            assert_eq!(got.dtype(), dtype, "{name}");
            let error = ((got - &want).pow(2).sum_all() / want.pow(2).sum_all()).sqrt().item::<f32>().unwrap();
            assert!(error > 0.0 && error < 0.1, "{name} in {dtype} and {scheme:?}: {error}");
        }
    }
}

#[test]
fn an_adapter_is_saved_alone_loads_over_its_base_and_merges() {
    for name in ["gpt2", "llama"] {
        let workspace = Workspace::new(name);
        let pretrained = workspace.pretrained();
        let mut model: LanguageModel = pretrained.load(CPU).unwrap();
        let before = logits(&model);
        assert_has(model.add_lora(&LoraOptions::new(2).targets(["proj"])).unwrap_err(), "cannot adapt \"proj\"");
        model.add_lora(&LoraOptions::new(2).alpha(3.0)).unwrap();
        assert_eq!(logits(&model), before);
        for (name, param) in model.parameters_mut() {
            assert_eq!(param.is_frozen(), !name.contains(".lora_"), "{name}");
            name.contains(".lora_B").then(|| init::normal(param, 0.0, 0.3).unwrap());
        }
        let adapted = logits(&model);
        assert!(distance(&adapted, &before) > 0.1);

        pretrained.save(&model, workspace.path("adapter")).unwrap();
        assert!(!workspace.path("adapter/config.json").exists());
        assert_eq!(logits(&LanguageModel::from_pretrained(workspace.path("adapter"), CPU).unwrap()), adapted);
        model.merge_lora();
        assert!(distance(&logits(&model), &adapted) < 1e-4);
        assert_has(model.save_pretrained(workspace.path("adapter")).unwrap_err(), "it holds an adapter");

        change_json(&workspace.path("adapter/adapter_config.json"), &json!({"modules_to_save": ["embed_tokens"]}));
        assert_has(Pretrained::find(workspace.path("adapter")).unwrap_err(), "modules_to_save");
        change_json(
            &workspace.path("adapter/adapter_config.json"),
            &json!({"modules_to_save": null, "use_rslora": "true"}),
        );
        assert_has(Pretrained::find(workspace.path("adapter")).unwrap_err(), "use_rslora: invalid type");
        change_json(&workspace.path("adapter/adapter_config.json"), &json!({"use_dora": true}));
        assert_has(Pretrained::find(workspace.path("adapter")).unwrap_err(), "use_dora");
    }
}

#[test]
fn bad_batches_are_errors() {
    let config: Config =
        r#"{"model_type": "gpt2", "vocab_size": 200, "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 4}"#
            .parse()
            .unwrap();
    let model = LanguageModel::new(&config, CPU).unwrap();
    assert_has(model.logits(&tokens()).unwrap_err(), "5 tokens is past the model's limit of 4");
    assert_has(Tokens::new(&[vec![].into()], CPU).unwrap_err(), "no tokens");
    assert!(model.loss(&Tensor::zeros([3], DType::I64, CPU).into()).is_err());
    assert!(model.loss(&Tensor::full([1, 3], 999, DType::I64, CPU).into()).unwrap().wait().is_err());
    assert_has(model.loss(&tokens().map(&mut |x| x.narrow(0, 0, 1))).unwrap_err(), "Batch::part");
    let mut cache = model.cache(0);
    assert_has(model.next_logits(&[1, 999], &mut cache).unwrap_err(), "token 999");
    assert!(cache.is_empty());
}

#[test]
fn a_tokenizers_settings_are_honoured() {
    let workspace =
        Workspace::new("llama").changed("tokenizer_config.json", json!({"additional_special_tokens": ["cat"]}));
    assert_eq!(workspace.pretrained().tokenizer().unwrap().ids("acat").unwrap()[1..], [280]);

    let mut words = json!({"</s>": 0, "▁": 1, "a": 2, "▁a": 3});
    (0..256).for_each(|byte| words[format!("<0x{byte:02X}>")] = (4 + byte).into());
    let older = json!({
        "added_tokens": [], "pre_tokenizer": null, "post_processor": null, "decoder": null,
        "normalizer": {"type": "Prepend", "prepend": "▁"},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": words, "merges": [["▁", "a"]]},
    });
    for (settings, want) in
        [(json!({"legacy": true}), [3, 0, 3]), (json!({}), [3, 0, 2]), (json!({"add_prefix_space": false}), [2, 0, 2])]
    {
        let class = json!({"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"});
        let workspace =
            Workspace::new("llama").changed("tokenizer.json", older.clone()).changed("tokenizer_config.json", class);
        let workspace = workspace.changed("tokenizer_config.json", settings);
        assert_eq!(workspace.pretrained().tokenizer().unwrap().ids("a</s>a").unwrap(), want);
    }

    let huge = json!({"model": {"type": "BPE", "vocab": {"a": 4_000_000_000u32}, "merges": []}});
    assert_has(
        Workspace::new("llama").changed("tokenizer.json", huge).pretrained().tokenizer().unwrap_err(),
        "no number below",
    );
}

#[test]
fn an_embedder_with_no_files_of_its_own_keeps_its_pooling_when_saved() {
    let workspace = Workspace::new("qwen3");
    let model = workspace.pretrained().load::<TextEmbedder>(CPU).unwrap().normalized();
    model.save_pretrained(workspace.path("saved")).unwrap();
    let saved = TextEmbedder::from_pretrained(workspace.path("saved"), CPU).unwrap();
    let [got, want] = [saved, model].map(|model| model.embed(&tokens()).unwrap().to_vec::<f32>().unwrap());
    assert_eq!(got, want);
}

#[test]
fn a_tokenizers_setting_of_the_wrong_type_is_refused_and_a_length_may_be_a_float() {
    let tokenizer = |change| Workspace::new("bert").changed("tokenizer_config.json", change).pretrained().tokenizer();
    assert_eq!(tokenizer(json!({"model_max_length": 8.0})).unwrap().max_length(), Some(8));
    assert_eq!(tokenizer(json!({"model_max_length": 1e30})).unwrap().max_length(), Some(160));
    assert_has(tokenizer(json!({"model_max_length": "8"})).unwrap_err(), "model_max_length: invalid type");
    assert_has(tokenizer(json!({"do_lower_case": "false"})).unwrap_err(), "do_lower_case: invalid type");
}

#[test]
fn the_folder_of_an_unfinished_run_says_how_to_finish_it() {
    let workspace = Workspace::new("bert");
    workspace.losses("--data data/classes.csv --steps 1");
    for name in ["config.json", "model.safetensors"] {
        std::fs::remove_file(workspace.path("out").join(name)).unwrap();
    }
    assert_has(Pretrained::find(workspace.path("out")).map(drop).unwrap_err(), "run it again to finish it");
}
