//! `consort new`. scripts/test-all builds and runs what it writes.

use std::fs;

use crate::consort;

#[test]
fn a_project_has_its_backends_feature_and_device() {
    let folder = tempfile::tempdir().unwrap();
    let backends = [
        ("ndarray", "cpu", "[]"),
        ("wgpu", "wgpu", r#"["wgpu"]"#),
        ("CUDA", "cuda", r#"["cuda"]"#),
        ("tch", "tch", r#"["tch"]"#),
    ];
    for (backend, device, features) in backends {
        assert!(consort(folder.path(), &format!("new deep/{device} --backend {backend}")).status.success());
        let read = |name: &str| fs::read_to_string(folder.path().join("deep").join(device).join(name));
        assert!(read("Cargo.toml").unwrap().contains(&format!("features = {features}")));
        assert!(read("src/main.rs").unwrap().contains(&format!("DEFAULT_DEVICE: &str = \"{device}\"")));
        assert_eq!(read("build.rs").is_ok(), backend == "tch");
    }
}

#[cfg(unix)]
#[test]
fn cargo_accepts_a_project_whatever_its_folders_are_called() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("it's \"a\" \\ {path}\u{1}\nsource");
    std::os::unix::fs::symlink(env!("CARGO_MANIFEST_DIR"), &source).unwrap();
    for (name, package) in
        [("My Model (2)", "my-model-2"), ("3d", "train-3d"), ("consort", "train-consort"), ("模型", "train")]
    {
        let project = folder.path().join(name);
        fs::create_dir(&project).unwrap();
        let mut new = crate::command();
        assert!(new.args(["new", ".", "--path"]).arg(&source).current_dir(&project).output().unwrap().status.success());
        let mut cargo = std::process::Command::new(env!("CARGO"));
        let output =
            cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(&project).output().unwrap();
        let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(metadata["packages"][0]["name"], package);
        assert_eq!(metadata["packages"][0]["dependencies"][0]["path"], source.to_str().unwrap());
    }
}

#[test]
fn a_refusal_names_its_cause_and_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(".hidden"), "mine").unwrap();
    for (arguments, cause) in [
        ("new .", "is not empty"),
        ("new .hidden", ".hidden: "),
        ("new fresh --path nowhere", "--path nowhere is not Consort's source"),
        ("new fresh --backend rocm", "possible values"),
    ] {
        let output = consort(folder.path(), arguments);
        assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains(cause), "{arguments}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
