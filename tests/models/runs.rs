//! Whole runs of `consort finetune`: devices, resuming, validation, adapters and what is refused.

use std::fs;
use std::ops::ControlFlow;

use consort::library::safetensors;
use consort::models::{FineTune, LanguageModel, Model, Pretrained, Task, TextClassifier, Tokens};
use consort::train::{AdamW, Optimizer, ParamGroup, Schedule};
use consort::{DType, Tensor};
use serde_json::json;

use crate::fixtures::*;

#[test]
fn dropout_and_padding_give_the_same_run_on_any_devices_in_parts_and_recomputed() {
    for (model, data) in [("gpt2", "chats.jsonl"), ("mpnet", "classes.csv"), ("distilbert", "classes.csv")] {
        let workspace = Workspace::new(model);
        let run =
            |flags: &str| workspace.losses(&format!("--data data/{data} --steps 4 --batch-size 5 --lr 1e-3{flags}"));
        let want = run("");
        assert!(distance(&run(" --no-dropout"), &want) > 1e-2, "{model}");
        for flags in [" --devices cpu:0,cpu:1,cpu:2", " --accumulate 2 --devices cpu:0,cpu:1", " --recompute"] {
            assert!(distance(&run(flags), &want) < 1e-4, "{model}{flags}");
        }
    }
}

#[test]
fn partitioned_runs_follow_one_device_and_save_the_same_model() {
    let runs = [
        ("gpt2", "chats.jsonl --validation data/chats.jsonl --accumulate 2"),
        ("llama", "chats.jsonl --lora 2 --merge --recompute"),
        ("distilbert", "classes.csv"),
        ("vit", "images --augment"),
    ];
    for (model, data) in runs {
        let workspace = Workspace::new(model);
        let run = |flags: &str| {
            let losses = workspace.losses(&format!("--data data/{data} --steps 3 --batch-size 5 --lr 1e-4{flags}"));
            (losses, safetensors::load(workspace.path("out/model.safetensors"), CPU).unwrap())
        };
        let (want, wanted_weights) = run("");
        for partition in ["state", "all"] {
            let (got, weights) = run(&format!(" --devices cpu:0,cpu:1,cpu:2 --partition {partition}"));
            assert!(distance(&got, &want) < 1e-4 && weights.keys().eq(wanted_weights.keys()), "{model} {partition}");
            // Adam turns rounding in a gradient near zero into a whole step, so single weights may differ by that.
            let gap = |(a, b): (&Tensor, &Tensor)| (a - b).abs().amax_all().item::<f32>().unwrap();
            assert!(weights.values().zip(wanted_weights.values()).all(|pair| gap(pair) < 4e-4), "{model} {partition}");
        }
    }
}

#[test]
fn half_types_follow_f32() {
    for (model, data) in
        [("llama", "chats.jsonl --lora 2"), ("mpnet", "classes.csv"), ("resnet", "images"), ("vit", "images --lora 2")]
    {
        let workspace = Workspace::new(model);
        let run = |dtype| workspace.losses(&format!("--data data/{data} --steps 2 --dtype {dtype}"));
        let want = run("f32");
        for dtype in ["bf16", "f16"] {
            let gap = distance(&run(dtype), &want);
            assert!(gap > 0.0 && gap < 0.1, "{model} in {dtype}: {gap}");
        }
    }
}

#[test]
fn a_run_that_was_stopped_resumes_bit_for_bit_however_its_model_is_spelled() {
    let workspace = Workspace::new("gpt2");
    let want = workspace.losses("--data data/chats.jsonl --batch-size 4");
    let weights = fs::read(workspace.path("out/model.safetensors")).unwrap();

    let command = |model: &str, steps: &str| {
        format!("finetune {model} --data data/chats.jsonl --batch-size 4 --out stopped --devices cpu{steps}")
    };
    // With nobody to read its output, it stops after a checkpoint.
    let mut child =
        workspace.command(&command("model", " --json")).stdout(std::process::Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert!(!child.wait().unwrap().success());
    let rest = losses(&workspace.lines(&command("./model/", "")));
    assert!((1..want.len()).contains(&rest.len()) && want.ends_with(&rest), "{rest:?} {want:?}");
    assert_eq!(fs::read(workspace.path("stopped/model.safetensors")).unwrap(), weights);
    assert!(workspace.lines(&command("model", "")).is_empty());
}

#[test]
fn a_checkpoint_of_the_first_releases_example_resumes() {
    let workspace = Workspace::of(&[]);
    copy(&fixture("../finetune-1/out"), &workspace.path("out"));
    // The checkpoint has the model's path as it was given, which is within the checkout.
    let mut run = FineTune::new("tests/fixtures/finetune-1/model/", "LICENSE-APACHE", workspace.path("out"));
    run.task = Some(Task::LanguageModeling);
    run.context = Some(16);
    run.steps = Some(6);
    run.set_optimizer(|steps| {
        let undecayed = ParamGroup::new(|name| name.ends_with(".bias") || name.contains("ln_")).weight_decay(0.0);
        Optimizer::new(AdamW::new(0.01))
            .group(undecayed)
            .schedule(Schedule::default().warmup(10).cosine(steps, 0.1))
            .clip_norm(1.0)
    });
    let mut got = Vec::new();
    run.run_with(|progress| {
        got.push(progress.step.loss);
        ControlFlow::Continue(())
    })
    .unwrap();
    let want: Vec<f32> = serde_json::from_value(read_json(fixture("../finetune-1/continued.json"))).unwrap();
    assert!(distance(&got, &want) < 1e-5, "{got:?} {want:?}");
}

#[test]
fn another_runs_folder_is_left_as_it_is() {
    let workspace = Workspace::new("llama");
    workspace.losses("--data data/chats.jsonl --steps 1 --lora 2");
    let checkpoint = fs::read(workspace.path("out/checkpoint.safetensors")).unwrap();
    let refusal = |flags: &str| workspace.refusal(&format!("finetune model --steps 2 {flags}"));
    assert_has(refusal("--out out --data data/documents.jsonl --lora 2"), "name another --out");
    assert_has(refusal("--out out --data data/chats.jsonl --lora 2 --lora-alpha 1"), "name another --out");
    assert_has(refusal("--out out --data data/chats.jsonl --lora 2 --seed 1"), "name another --out");
    assert_has(refusal("--out out --data data/chats.jsonl"), "name another --out");
    assert_has(refusal("--out model/ --data data/chats.jsonl"), "the pretrained model's folder");
    copy(&workspace.path("model"), &workspace.path("other"));
    assert_has(refusal("--out other --data data/chats.jsonl"), "would be overwritten");
    assert_has(refusal("--out out --data data/chats.jsonl --trace data/chats.jsonl"), "--trace would overwrite");

    let path = workspace.path("model/model.safetensors");
    let mut weights = safetensors::load(&path, CPU).unwrap();
    weights.entry("model.layers.1.mlp.up_proj.weight".into()).and_modify(|x| *x = &*x * 2);
    safetensors::save(path, &weights).unwrap();
    assert_has(refusal("--out out --data data/chats.jsonl --lora 2"), "it started from weights with checksum");
    assert_eq!(fs::read(workspace.path("out/checkpoint.safetensors")).unwrap(), checkpoint);
}

#[test]
fn validation_measures_the_saved_classifier_after_each_epoch() {
    for flags in ["", " --lora 2 --new-head"] {
        let workspace = Workspace::new("bert");
        let data = "--data data/classes.csv --validation data/classes.csv --batch-size 5 --epochs 2 --lr 1e-2";
        let lines = workspace.lines(&format!("finetune model --out out {data} --devices cpu:0,cpu:1{flags}"));
        let validated = lines.iter().filter(|line| line.get("validation_loss").is_some());
        assert_eq!(
            Vec::from_iter(validated.map(|line| json!([line["step"], line["epoch"]]))),
            [json!([3, 1]), json!([6, 2])]
        );
        assert_eq!(fs::read_dir(workspace.path("out/runs")).unwrap().count(), 1);

        let pretrained = Pretrained::find(workspace.path("out")).unwrap();
        let names = pretrained.config().labels().unwrap();
        let file = fs::read_to_string(workspace.path("data/classes.csv")).unwrap();
        let (texts, labels): (Vec<_>, Vec<_>) = file.lines().skip(1).map(|line| line.rsplit_once(',').unwrap()).unzip();
        let texts =
            Vec::from_iter(texts.iter().map(|text| {
                text.strip_prefix('"').map_or(*text, |text| &text[..text.len() - 1]).replace("\"\"", "\"")
            }));
        let labels =
            Vec::from_iter(labels.iter().map(|label| names.iter().position(|name| name == label).unwrap() as i64));
        let labels = Tensor::from_vec(labels, [texts.len()], CPU);
        let tokens = pretrained.tokenizer().unwrap().batch(&texts, CPU).unwrap();
        let logits = pretrained.load::<TextClassifier>(CPU).unwrap().logits(&tokens).unwrap();
        let want = [logits.cross_entropy(&labels), logits.argmax(1).eq(&labels).cast(DType::F32).mean_all()];
        let got = ["validation_loss", "validation_accuracy"].map(|key| lines[5][key].as_f64().unwrap() as f32);
        assert!(distance(&got, &want.map(|x| x.item().unwrap())) < 1e-5, "{flags}: {got:?}");
    }
}

#[test]
fn an_adapter_over_quantized_weights_learns_and_is_saved_alone_or_merged() {
    let workspace = Workspace::of(&["gguf"]);
    let run = "finetune model/llama-q8.gguf --out out --data data/text.txt --validation data/text.txt --context 160 --lora 4 --lr 2e-2 --epochs 12";
    let lines = workspace.lines(run);
    let perplexities = Vec::from_iter(lines.iter().filter_map(|line| line["validation_perplexity"].as_f64()));
    assert!(perplexities[11] < perplexities[0] / 3.0, "{perplexities:?}");
    let loss = || {
        let ids = Pretrained::find(workspace.path("out"))
            .unwrap()
            .tokenizer()
            .unwrap()
            .encode_file(workspace.path("data/text.txt"))
            .unwrap()
            .ids;
        let rows = Vec::from_iter(ids.chunks_exact(160).map(|row| row.to_vec().into()));
        let model = LanguageModel::from_pretrained(workspace.path("out"), CPU).unwrap();
        f64::from(model.loss(&Tokens::new(&rows, CPU).unwrap()).unwrap().item::<f32>().unwrap())
    };
    assert!(!workspace.path("out/model.safetensors").exists() && (loss() - perplexities[11].ln()).abs() < 1e-3);
    assert!(workspace.lines(&format!("{run} --merge")).is_empty());
    assert!(!workspace.path("out/adapter_config.json").exists() && (loss() - perplexities[11].ln()).abs() < 2e-2);
}

#[test]
fn running_out_of_memory_names_the_flags_that_would_help() {
    let workspace = Workspace::new("llama");
    let run = |flags: &str| {
        let arguments =
            format!("finetune model --out out --data data/text.txt --context 160 --steps 1 --devices cpu{flags}");
        workspace.command(&arguments).env("CONSORT_MEMORY_BUDGET", "2000000").output().unwrap()
    };
    let error = stderr(&run(""));
    ["out of memory", "--accumulate 2", "--recompute", "--lora"].iter().for_each(|part| assert_has(&error, part));
    assert!(run(" --accumulate 8 --recompute").status.success());
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let refusals = [
        ("llama", "text.txt --context 161", "past the model's 160 positions"),
        ("llama", "text.txt --quant q8_0", "--quant needs --lora"),
        ("llama", "text.txt --batch-size 0", "--batch-size must be at least 1"),
        ("llama", "text.txt --lr nan", "--lr must be"),
        ("llama", "text.txt --lora 2 --lora-targets query", "the blocks have self_attn.q_proj"),
        ("llama", "absent.txt", "absent.txt: "),
        ("llama", "images", "a model of text needs files"),
        ("bert", "text.txt --task lm", "--task lm needs"),
        ("bert", "classes.csv --augment", "--augment is for images"),
        ("resnet", "images --lora 2", "resnet has none"),
        ("resnet", "classes.csv", "needs a folder"),
    ];
    for (model, flags, cause) in refusals {
        assert_has(Workspace::new(model).refusal(&format!("finetune model --out out --data data/{flags}")), cause);
    }
}

#[test]
fn a_finished_run_is_not_passed_off_as_one_with_other_settings() {
    let workspace = Workspace::new("bert");
    let run = |flags: &str| format!("finetune model --out out --data data/classes.csv {flags}");
    assert!(workspace.lines(&run("--steps 0")).is_empty());
    assert_eq!(workspace.lines(&run("--steps 2")).len(), 2);
    assert_has(workspace.refusal(&run("--steps 2 --lr 0.1")), "it has ended, with --dtype f32 --lr 0.00005");
    let told = stderr(&workspace.command(&run("--steps 2 --validation data/classes.csv")).output().unwrap());
    ["nothing is left to train", "validation loss"].iter().for_each(|note| assert_has(&told, note));
    assert_has(stderr(&workspace.command(&run("--steps 3 --lr 0.1")).output().unwrap()), "the settings have changed");
}

#[test]
fn a_run_that_has_diverged_saves_no_model() {
    let workspace = Workspace::new("bert");
    let output =
        workspace.command("finetune model --out out --data data/classes.csv --lr 1e30 --steps 4").output().unwrap();
    assert_has(stderr(&output), "try a smaller --lr");
    assert!(!output.status.success() && !workspace.path("out/model.safetensors").exists());
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_that_load_their_own_rows_follow_one_device() {
    for (model, data) in
        [("gpt2", "chats.jsonl --validation data/chats.jsonl --accumulate 2"), ("vit", "images --augment")]
    {
        let workspace = Workspace::new(model);
        let flags = format!("--data data/{data} --steps 4 --batch-size 5 --lr 1e-3");
        let want = workspace.losses(&flags);
        for partition in ["none", "all"] {
            let rank = workspace.command(&format!(
                "finetune model {flags} --devices cpu --json --partition {partition} --out {partition}"
            ));
            let mut launcher = std::process::Command::new("mpirun");
            launcher.args(["--allow-run-as-root", "--oversubscribe", "--timeout", "120", "-n", "3"]);
            let output = launcher
                .arg(rank.get_program())
                .args(rank.get_args())
                .current_dir(workspace.path(""))
                .output()
                .unwrap();
            assert!(workspace.path(partition).join("model.safetensors").exists(), "{}", stderr(&output));
            let lines: Vec<_> =
                String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect();
            assert!(distance(&losses(&lines), &want) < 1e-4, "{model} {partition}");
        }
    }
}
