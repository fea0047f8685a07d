//! `consort tensors`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use consort::library::{FileLibrary, ModelFiles, TensorInfo};
use consort::onnx::OnnxFile;
use consort::{DType, Device, Tensor};
use serde_json::{Map, Value, json};

use crate::Outcome;

/// A value of the metadata is shown up to this many characters.
const SHOWN: usize = 100;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A safetensors, GGUF, ONNX, PyTorch or NumPy file, an index of shards, a folder, or a name on the Hugging Face hub.
    source: PathBuf,
    /// Show this tensor's values, in place of the list.
    name: Option<String>,
    /// Print JSON, with all of the metadata or all of the tensor's values.
    #[arg(long)]
    json: bool,
}

/// What has tensors to list.
enum Source {
    Weights(FileLibrary),
    Graph(Box<OnnxFile>),
}

impl Source {
    fn find(source: &Path) -> consort::Result<Self> {
        let files = ModelFiles::find(source)?;
        match files.weights(Device::default()) {
            Err(_) if OnnxFile::is_onnx(&files) => Ok(Self::Graph(Box::new(OnnxFile::find(source)?))),
            weights => weights.map(Self::Weights),
        }
    }

    fn path(&self) -> &Path {
        match self {
            Self::Weights(library) => library.path(),
            Self::Graph(file) => file.path(),
        }
    }

    fn tensors(&self) -> Vec<TensorInfo> {
        match self {
            Self::Weights(library) => library.tensors().collect(),
            Self::Graph(file) => file.tensors().collect(),
        }
    }

    fn tensor(&self, name: &str) -> consort::Result<Tensor> {
        match self {
            Self::Weights(library) => library.tensor(name),
            Self::Graph(file) => file.tensor(name, Device::default()),
        }
    }

    fn metadata(&self) -> consort::Result<Map<String, Value>> {
        match self {
            Self::Weights(library) => {
                let entry = |key: &str| Ok((key.into(), library.metadata(key)?.unwrap_or_default()));
                library.metadata_keys().into_iter().map(entry).collect()
            }
            Self::Graph(file) => Ok(file.metadata().into_iter().map(|(key, value)| (key, value.into())).collect()),
        }
    }
}

pub(crate) fn run(options: &Options) -> Outcome {
    let library = Source::find(&options.source)?;
    let text = match &options.name {
        Some(name) => show(&library, name, options.json)?,
        None => list(&library, options.json)?,
    };
    Ok(writeln!(stdout(), "{text}")?)
}

pub(crate) fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

/// Whether a character could steer the terminal or hide text: a control, a format character such as those that reverse
/// the direction of writing, or an unusual space.
fn is_unprintable(c: char) -> bool {
    // Rust escapes those, and quotes. It escapes a combining mark only at the start of a string, hence the space.
    !matches!(c, ' '..='~') && String::from_iter([' ', c]).escape_debug().count() > 2
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) { escaped += &spell(c) } else { escaped.push(c) }
    }
    escaped
}

/// A file's text must not steer the terminal.
pub(crate) fn printable(text: &str) -> String {
    escape(text, |c| c.escape_debug().to_string())
}

/// As [`printable`], with JSON's own escapes, so that the value stays the same.
fn printable_json(value: &Value) -> String {
    escape(&value.to_string(), |c| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect())
}

fn columns(info: &TensorInfo) -> [String; 4] {
    let own = || info.scheme.map_or(info.dtype.to_string(), String::from);
    let encoding = info.foreign.as_deref().map_or_else(own, printable);
    [printable(&info.name), encoding, format!("{:?}", info.shape), size(info.bytes)]
}

fn list(library: &Source, json: bool) -> Outcome<String> {
    let (tensors, metadata) = (library.tensors(), library.metadata()?);
    if json {
        return Ok(printable_json(&json!({"metadata": metadata, "tensors": tensors})));
    }
    let brief = |value: &Value| match (value.as_array(), value.to_string()) {
        (_, text) if text.chars().count() <= SHOWN => text,
        (Some(items), _) => format!("[{} items]", items.len()),
        (None, text) => text.chars().take(SHOWN).chain(['…']).collect(),
    };
    let mut lines: Vec<_> =
        metadata.iter().map(|(key, value)| printable(&format!("{key} = {}", brief(value)))).collect();
    let rows: Vec<_> = tensors.iter().map(columns).collect();
    let [a, b, c] = [0, 1, 2].map(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0).min(SHOWN));
    lines.extend(rows.iter().map(|[name, kind, shape, size]| format!("{name:a$}  {kind:b$}  {shape:c$}  {size:>10}")));
    let values: u128 = tensors.iter().map(|info| info.shape.iter().product::<usize>() as u128).sum();
    lines.push(format!("{} tensors, {values} values, {}", rows.len(), size(tensors.iter().map(|x| x.bytes).sum())));
    Ok(lines.join("\n"))
}

fn show(library: &Source, name: &str, json: bool) -> Outcome<String> {
    let tensors = library.tensors();
    let Some(info) = tensors.iter().find(|info| info.name == name) else {
        let alike: Vec<_> = tensors.iter().map(|info| &info.name).filter(|own| own.contains(name)).take(4).collect();
        let hint =
            if alike.is_empty() { "leave the name out to list them".into() } else { format!("it has {alike:?}") };
        let path = printable(&library.path().to_string_lossy());
        return Err(format!("{path}: it has no tensor {name:?}; {hint}").into());
    };
    let tensor = library.tensor(name)?;
    let floats = tensor.dequantize().cast(DType::F32);
    if json {
        let mut all = serde_json::to_value(info)?;
        all["values"] = if info.dtype.is_float() {
            floats.to_vec::<f32>()?.into()
        } else {
            tensor.cast(DType::I64).to_vec::<i64>()?.into()
        };
        return Ok(printable_json(&all));
    }
    let mut text = columns(info).join("  ");
    if tensor.numel() > 0 {
        let [least, mean, greatest] =
            [floats.amin_all(), floats.mean_all(), floats.amax_all()].map(|x| x.item::<f32>());
        text += &format!("\nmin {}, mean {}, max {}", least?, mean?, greatest?);
    }
    Ok(format!("{text}\n{tensor}"))
}
