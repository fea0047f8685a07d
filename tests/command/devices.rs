//! `consort devices`.

use std::path::Path;

use serde_json::Value;

use crate::{consort, listed};

#[test]
fn each_device_is_tried_and_each_absent_one_explained() {
    let table = String::from_utf8(consort(Path::new("."), "devices").stdout).unwrap();
    let list: Vec<Value> = serde_json::from_slice(&consort(Path::new("."), "devices --json").stdout).unwrap();
    assert_eq!(table.lines().count(), list.len() + 1, "{table}");
    for (line, entry) in table.lines().skip(1).zip(&list) {
        let detail = if entry["ready"] == true { &entry["description"] } else { &entry["problem"] };
        assert!(
            [&entry["device"], &entry["engine"], detail].iter().all(|part| line.contains(part.as_str().unwrap())),
            "{line}"
        );
    }
    for (_, device) in listed::listed("cpu") {
        let entry = list.iter().find(|entry| entry["device"] == device.to_string()).unwrap();
        assert!(entry["ready"] == true && entry["dtypes"][0] == "f32", "{entry}");
    }
    assert!(list[0]["memory_bytes"].as_u64().unwrap() > 1 << 20);
    assert_eq!(table.contains("`cuda`"), !cfg!(feature = "cuda"), "{table}");
}

#[test]
fn a_check_has_known_answers_and_timings_and_needs_its_devices() {
    for (_, device) in listed::listed("cpu") {
        let output = consort(Path::new("."), &format!("devices --json --check {device}"));
        let [entry] = &serde_json::from_slice::<Vec<Value>>(&output.stdout).unwrap()[..] else { panic!("{output:?}") };
        let [answers, timings] = ["answers", "timings"].map(|part| entry["check"][part].as_array().unwrap());
        assert!(output.status.success() && answers.len() >= 9, "{entry}");
        assert!(answers.iter().all(|answer| answer["fault"].is_null()), "{entry}");
        assert!(timings.len() >= 3 && timings.iter().all(|timing| timing["rate"].as_f64() > Some(0.0)), "{entry}");
    }
    let absent = consort(Path::new("."), "devices --check cuda:77");
    assert!(!absent.status.success() && String::from_utf8_lossy(&absent.stderr).contains("cuda:77"), "{absent:?}");
}
