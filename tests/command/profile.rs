//! `consort train --trace`, `consort profile`, and `RUST_LOG`.

use std::fs;
use std::path::Path;

use serde_json::Value;

use crate::{command, consort, train};

fn summary(folder: &Path, trace: &str) -> Value {
    let output = consort(folder, &format!("profile {trace} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_traced_run_trains_alike_and_is_summarized() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(
        train(&folder, "--model cnn --steps 6 --trace run.json.gz").0,
        train(&folder, "--model cnn --steps 6").0
    );
    let summary = summary(folder.path(), "run.json.gz");
    let calls = |table: &str, name: &str| {
        summary[table].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap()["calls"].clone()
    };
    assert_eq!([calls("operations", "optimizer step"), calls("spans", "step > all_reduce > broadcast")], [12, 24]);
    let text = String::from_utf8(consort(folder.path(), "profile run.json.gz --html page.html").stdout).unwrap();
    for part in ["cpu:1", "Starved", "conv2d backward", "GFLOP/s", "all_reduce", "small.rs:", "At the peak of cpu:0"] {
        assert!(text.contains(part), "{text}");
    }
    assert!(fs::read_to_string(folder.path().join("page.html")).unwrap().contains("conv2d"));
    crate::assert_refused(&folder, "--trace nowhere/run.json", &["nowhere/run.json"]);
}

/// The file in `tests/fixtures` is never rewritten: every later release must open it.
#[test]
fn a_trace_of_format_1_reads_the_same_however_it_was_saved_again() {
    let (folder, text) = (tempfile::tempdir().unwrap(), fs::read_to_string("tests/fixtures/trace-1.json").unwrap());
    let want = summary(Path::new("tests/fixtures"), "trace-1.json");
    let events = text.parse::<Value>().unwrap()["traceEvents"].as_array().unwrap().clone();
    let products = events.iter().filter(|event| event["cat"] == "operation" && event["name"] == "matmul");
    let matmul = want["operations"].as_array().unwrap().iter().find(|row| row["name"] == "matmul").unwrap();
    assert!(
        (products.map(|event| event["dur"].as_f64().unwrap() / 1e6).sum::<f64>()
            - matmul["self_seconds"].as_f64().unwrap())
        .abs()
            < 1e-9
    );
    assert_eq!(want["devices"][1]["device"], "cpu:1");

    let mut sorted: Value = text.parse().unwrap();
    sorted.sort_all_objects();
    let wide = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in
        [format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), wide, format!("{sorted:#}").into_bytes()]
    {
        fs::write(folder.path().join("saved"), bytes).unwrap();
        assert_eq!(summary(folder.path(), "saved"), want);
    }
}

#[test]
fn what_is_not_a_whole_trace_is_refused_by_name() {
    let (folder, text) = (tempfile::tempdir().unwrap(), fs::read_to_string("tests/fixtures/trace-1.json").unwrap());
    train(&folder, "--steps 2 --trace whole.gz");
    let zipped = fs::read(folder.path().join("whole.gz")).unwrap();
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (&text.as_bytes()[..text.len() / 2], "cut off"),
        (&zipped[..zipped.len() / 2], "cut off"),
        (&zipped[..zipped.len() - 3], "cut off"),
        (
            br#"{"traceEvents": [{"ph": "X", "cat": "cpu_op", "pid": "main", "args": {"bytes": -1}}]}"#,
            "not a trace that Consort wrote",
        ),
        (br#"[{"ph": "B"}]"#, "not a trace that Consort wrote"),
        (b"\x0a\x12\xffa protobuf", "not a trace that Consort wrote"),
        (text.replace("\"version\":1", "\"version\":3").as_bytes(), "version 3"),
        (text.replacen("\"records\":", "\"records\":1000000", 1).as_bytes(), "past the limit of ten million"),
        (text.replacen("\"dur\":", "\"dur\":-", 1).as_bytes(), "impossible times"),
        (text.replacen("\"cat\":\"operation\"", "\"cat\":\"gone\"", 1).as_bytes(), "damaged"),
    ] {
        fs::write(folder.path().join("bad"), bytes).unwrap();
        let output = consort(folder.path(), "profile bad");
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(1) && message.starts_with("error: bad: ") && message.contains(cause),
            "{message}"
        );
    }
    assert!(!consort(folder.path(), "profile whole.gz --html ./whole.gz").status.success());
    fs::write(folder.path().join("other"), &text).unwrap();
    assert!(!consort(folder.path(), "profile --merge whole.gz other").status.success());
    assert_eq!(fs::read(folder.path().join("whole.gz")).unwrap(), zipped);
}

#[test]
fn rust_log_shows_starts_and_at_trace_level_operations() {
    for (level, shows_operations) in [("info", false), ("consort=trace", true)] {
        let output = command().args(["train", "--steps", "1"]).env("RUST_LOG", level).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(log.contains("actor started") && log.contains("operation=\"linear\"") == shows_operations, "{log}");
    }
}

/// The file in `tests/fixtures` is never rewritten: every later release must open it.
#[test]
fn a_trace_of_format_2_keeps_its_jobs_batches_tensors_and_peaks() {
    let folder = Path::new("tests/fixtures");
    let summary = summary(folder, "trace-2.json.gz");
    let job = summary["jobs"][0]["name"].as_str().unwrap();
    assert!(summary["reason"].as_str().unwrap().contains(job) && summary["peaks"][0]["gflops"].as_f64() > Some(0.0));
    assert!(summary["devices"][0]["at_peak"].as_array().unwrap().iter().any(|held| held["parameter"] == "norm.weight"));
    let story = self::summary(folder, &format!("trace-2.json.gz --job {job}"));
    assert_eq!(story["batch_sizes"], serde_json::json!([1, 1]));
}

#[test]
fn questions_are_answered_for_new_traces_and_for_those_of_format_1() {
    let folder = tempfile::tempdir().unwrap();
    train(&folder, "--steps 4 --trace new.json");
    fs::copy("tests/fixtures/trace-1.json", folder.path().join("old.json")).unwrap();
    for trace in ["new.json", "old.json"] {
        let ask = |question: &str| summary(folder.path(), &format!("{trace} {question}"));
        assert!(ask("--by device")["rows"].as_array().unwrap().iter().any(|row| row["name"] == "device=cpu:1"));
        let same = ask(&format!("--against {trace} --html page.html"));
        assert!(same["operations"].as_array().unwrap().iter().all(|change| change["within_noise"] == true), "{same}");
        assert!(fs::read_to_string(folder.path().join("page.html")).unwrap().contains("\"baseline_count\""));
    }
    let text = |arguments: &[&str]| {
        let output = command().args(["profile", "new.json"]).args(arguments).current_dir(&folder).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    for (arguments, succeeds, words) in [
        (&["--job", "step 3"][..], true, "Critical path"),
        (&["--by", "number"], true, "number=4"),
        (&["--against", "old.json"], true, "Baseline"),
        (&["--memory-at", "1e9"], true, "cpu:1 holds"),
        (&["--job", "nobody"], false, "its slowest are \"step "),
        (&["--by", "nothing"], false, "number"),
        (&["--against", "absent.json"], false, "absent.json"),
        (&["--memory-at", "NaN"], false, "--memory-at"),
    ] {
        let (has_succeeded, text) = text(arguments);
        assert!(has_succeeded == succeeds && text.contains(words), "{arguments:?}: {text}");
    }
    let (_, whole) = text(&[]);
    assert!(whole.to_lowercase().find("findings").unwrap() < whole.find("Starved").unwrap(), "{whole}");
}
