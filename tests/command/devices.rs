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
