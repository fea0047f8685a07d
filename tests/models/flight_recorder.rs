//! The flight recorder of `consort serve` and `consort finetune`, and the spans of the models' layers.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use consort::profile::Trace;
use serde_json::json;

use crate::fixtures::*;
use crate::http::Served;

/// Waits until the folder has so many traces, and gives them in order.
fn saved(folder: &Path, count: usize) -> Vec<Trace> {
    let start = Instant::now();
    loop {
        let all = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<PathBuf> =
            all.filter(|path| path.extension().is_some_and(|ending| ending == "gz")).collect();
        files.sort();
        if files.len() >= count {
            return files.iter().map(|file| Trace::load(file).unwrap()).collect();
        }
        assert!(start.elapsed() < Duration::from_secs(60), "{files:?}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn layers(trace: &Trace) -> Vec<String> {
    let mut names: Vec<String> = trace.group_by("index").unwrap().rows.into_iter().map(|row| row.name).collect();
    names.sort();
    names
}

#[test]
fn a_slow_request_is_saved_under_the_id_that_its_client_got() {
    let workspace = Workspace::new("llama");
    let server = Served::start(workspace.command("serve model --devices cpu --flight-recorder flights --slow-ms 0"));
    let answer = server
        .post("/v1/completions", &json!({"model": "any", "prompt": "Hello", "max_tokens": 4, "temperature": 0}))
        .json();
    let id = answer["id"].as_str().unwrap();
    let trace = saved(&workspace.path("flights"), 1).remove(0);
    let summary = trace.summary();
    assert_has(&summary.reason, id);
    assert!(
        summary.devices[0].at_peak.iter().all(|held| !held.line.is_empty()) && !summary.peaks.is_empty(),
        "{summary}"
    );
    assert!(summary.devices[0].at_peak.iter().any(|held| held.parameter == "norm.weight"), "{summary}");
    let story = trace.story(id).unwrap();
    assert!(story.batch_sizes == [1; 4] && story.operation_count > 40, "{story}");
    assert_has(&story.spans, "route=\"/v1/completions\"");
    assert_eq!(layers(&trace), ["(no index)", "index=0", "index=1"]);
}

#[cfg(unix)]
#[test]
fn a_signal_saves_the_latest_requests() {
    let workspace = Workspace::new("bert").changed("config.json", json!({"architectures": ["Model"]}));
    let server = Served::start(workspace.command("serve model --devices cpu --flight-recorder flights"));
    let reply = server.post("/v1/embeddings", &json!({"model": "any", "input": "Hello"}));
    let id = reply.head.lines().find_map(|line| line.strip_prefix("x-request-id: ")).unwrap();
    let signal = std::process::Command::new("kill").args(["-USR1", &server.process.id().to_string()]).status();
    assert!(signal.unwrap().success());
    let trace = saved(&workspace.path("flights"), 1).remove(0);
    assert!(trace.summary().jobs.iter().map(|job| &job.name).eq([id]));
    assert_eq!(trace.story(id).unwrap().batch_sizes, [1]);
    assert_has(server.stop(), "flights");
}

#[test]
fn fine_tuning_saves_a_slow_step_and_trains_alike() {
    for (model, data) in [("gpt2", "chats.jsonl"), ("resnet", "images")] {
        let workspace = Workspace::new(model);
        let flags = format!("--data data/{data} --steps 2");
        assert_eq!(
            workspace.losses(&format!("{flags} --flight-recorder flights --slow-ms 0")),
            workspace.losses(&flags)
        );
        let trace = saved(&workspace.path("flights"), 1).pop().unwrap();
        assert_has(trace.summary().reason, "step ");
        assert!(layers(&trace).contains(&"index=1".into()));
        assert_has(
            workspace
                .refusal(&format!("finetune model --out out {flags} --flight-recorder flights --flight-records 5")),
            "not 5",
        );
    }
}
