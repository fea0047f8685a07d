//! Putting the tiny models together, and running the command on them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use consort::Device;
use consort::models::Pretrained;
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const CPU: Device = Device::Cpu(0);

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/models").join(name).canonicalize().unwrap()
}

pub(crate) fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() { copy(&entry.path(), &target) } else { _ = fs::copy(entry.path(), target).unwrap() }
    }
}

pub(crate) fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// The keys of `change` replace those of the file, and null removes one.
pub(crate) fn change_json(path: &Path, change: &Value) {
    let mut json = change.clone();
    if let Some(keys) = change.as_object().filter(|_| path.exists()) {
        json = read_json(path);
        json.as_object_mut().unwrap().retain(|key, _| !keys.contains_key(key));
        keys.iter().filter(|(_, value)| !value.is_null()).for_each(|(key, value)| json[key] = value.clone());
    }
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, json.to_string()).unwrap();
}

/// A folder with a model in `model`, and the data files in `data`.
pub(crate) struct Workspace(TempDir);

impl Workspace {
    pub(crate) fn of(folders: &[&str]) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        folders.iter().for_each(|name| copy(&fixture(name), &workspace.path("model")));
        copy(&fixture("data"), &workspace.path("data"));
        workspace
    }

    /// A tiny model with its tokenizer.
    pub(crate) fn new(model: &str) -> Self {
        match model {
            "resnet" | "vit" => Self::of(&[model]),
            "bert" | "bert-ranker" | "distilbert" => Self::of(&[model, "tokenizers/pieces"]),
            "roberta" | "mpnet" => Self::of(&[model, "tokenizers/unigram"]),
            _ => Self::of(&[model, "tokenizers/bytes"]),
        }
    }

    pub(crate) fn changed(self, file: &str, change: Value) -> Self {
        change_json(&self.path("model").join(file), &change);
        self
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub(crate) fn pretrained(&self) -> Pretrained {
        Pretrained::find(self.path("model")).unwrap()
    }

    /// The variable lets these tests run on another machine than built them.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let program = std::env::var_os("CARGO_BIN_EXE_consort").unwrap_or(env!("CARGO_BIN_EXE_consort").into());
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).current_dir(self.0.path()).env("HF_HUB_OFFLINE", "1");
        command
    }

    /// The lines of JSON that a command prints.
    pub(crate) fn lines(&self, arguments: &str) -> Vec<Value> {
        let output = self.command(arguments).arg("--json").output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", stderr(&output));
        String::from_utf8(output.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    /// The losses of a run that starts from nothing, in `out`. It is on the CPU, unless the flags name devices.
    pub(crate) fn losses(&self, flags: &str) -> Vec<f64> {
        let _ = fs::remove_dir_all(self.path("out"));
        let devices = if flags.contains("--devices") { "" } else { " --devices cpu" };
        losses(&self.lines(&format!("finetune model --out out {flags}{devices}")))
    }

    /// The error of a command that must fail before it prints any result.
    pub(crate) fn refusal(&self, arguments: &str) -> String {
        let output = self.command(arguments).arg("--json").output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &[][..]), "{arguments}: {}", stderr(&output));
        stderr(&output)
    }
}

pub(crate) fn losses(lines: &[Value]) -> Vec<f64> {
    lines.iter().map(|line| line["loss"].as_f64().unwrap()).collect()
}

pub(crate) fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub(crate) fn distance<T: Copy + Into<f64>>(got: &[T], want: &[T]) -> f64 {
    assert!(got.len() == want.len() && !got.is_empty(), "{} values, not {}", got.len(), want.len());
    let gaps = got.iter().zip(want).map(|(&got, &want)| (got.into() - want.into()).abs());
    gaps.max_by(f64::total_cmp).unwrap()
}

#[track_caller]
pub(crate) fn assert_has(text: impl ToString, part: &str) {
    assert!(text.to_string().contains(part), "{:?} lacks {part:?}", text.to_string());
}
