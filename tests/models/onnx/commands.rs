//! `consort run`, and ONNX files in `consort tensors` and `consort serve`.

use serde_json::json;

use super::writer::{self, FLOAT, INT64, graph, model, node};
use super::*;
use crate::fixtures::{Workspace, assert_has, copy};
use crate::http::Served;

fn workspace(name: &str) -> Workspace {
    let workspace = Workspace::of(&[]);
    copy(&case(name), &workspace.path("model"));
    workspace
}

#[test]
fn run_writes_the_outputs_under_their_names_and_times_the_model() {
    let workspace = workspace("bert-dynamo");
    let run = "run model/model.onnx --device cpu --inputs model/inputs.safetensors --outputs";
    let timed = &workspace.lines(&format!("{run} out.safetensors --repeat 3"))[0];
    assert!(timed.as_object().unwrap().len() == 1 && timed["seconds"].as_f64().unwrap() > 0.0);
    let got = safetensors::load(workspace.path("out.safetensors"), CPU).unwrap();
    stored("bert-dynamo", "outputs", CPU).iter().for_each(|(name, want)| assert!(error(&got[name], want) < 2e-5));
    for read in ["inputs.safetensors", "model.onnx", "model.onnx.data"] {
        let by_folder = run.replace("model/model.onnx", "model");
        assert_has(workspace.refusal(&format!("{by_folder} model/{read}")), "--outputs would overwrite");
    }
    let misfit = "run model --device cpu --inputs model/outputs.safetensors --outputs out.safetensors";
    assert_has(workspace.refusal(misfit), "the input input_ids: i64 [batch, sequence] is missing");
}

#[test]
fn tensors_lists_a_file_that_cannot_be_run() {
    let workspace = Workspace::of(&[]);
    let graph =
        graph(&[("x", FLOAT)], &[node("y = Det w")], &[writer::floats("w", &[1, 2], &[1.5, 2.5])], &[("y", FLOAT)]);
    workspace.write("odd.onnx", model(graph, 18));
    let listing = &workspace.lines("tensors odd.onnx")[0];
    assert_eq!(listing["tensors"], json!([{"name": "w", "shape": [1, 2], "dtype": "f32", "scheme": null, "bytes": 8}]));
    assert_eq!(listing["metadata"]["input.0"], "x: f32");
    assert_eq!(workspace.lines("tensors odd.onnx w")[0]["values"], json!([1.5, 2.5]));
}

#[test]
fn serve_pools_an_onnx_encoder_as_its_files_say() {
    let workspace = Workspace::of(&["tokenizers/pieces"]);
    let table: Vec<f32> = (0..280 * 4).map(|place| (place as f32).sin()).collect();
    let inputs = [("input_ids", INT64), ("attention_mask", INT64)];
    let nodes = [node("last_hidden_state = Gather table input_ids")];
    let encoder =
        graph(&inputs, &nodes, &[writer::floats("table", &[280, 4], &table)], &[("last_hidden_state", FLOAT)]);
    std::fs::create_dir(workspace.path("model/onnx")).unwrap();
    workspace.write("model/onnx/model.onnx", model(encoder, 18));

    let texts = ["a", "the cat sat on the mat"];
    let tokenizer = consort::models::Tokenizer::find(workspace.path("model")).unwrap();
    let check = |workspace: &Workspace, source: &str, pool: fn(Tensor) -> Tensor| {
        let server = Served::start(workspace.command(&format!("serve {source} --devices cpu")));
        let answer = server.post("/v1/embeddings", &json!({"input": texts})).json();
        for (number, text) in texts.iter().enumerate() {
            let ids: Vec<i64> = tokenizer.encode(text).unwrap().ids.into_iter().map(i64::from).collect();
            let rows = Tensor::from_slice(&table, [280, 4], CPU).embedding(&Tensor::from_slice(&ids, [ids.len()], CPU));
            let got: Vec<f32> = serde_json::from_value(answer["data"][number]["embedding"].clone()).unwrap();
            assert!(distance(&got, &floats(&pool(rows).normalize(2.0, 0))) < 1e-6);
        }
    };
    check(&workspace, "model", |rows| rows.mean(0));
    let workspace = workspace.changed("1_Pooling/config.json", json!({"pooling_mode": "max"}));
    check(&workspace, "model/onnx/model.onnx", |rows| rows.amax(0));

    copy(&case("cnn-torchscript"), &workspace.path("cnn"));
    let refused = workspace.command("serve cnn/model.onnx --devices cpu --port 0").output().unwrap();
    assert_has(crate::fixtures::stderr(&refused), "this one takes [\"pixel_values\"] and gives [\"logits\"]");
}
