//! `consort tensors`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use consort::library::{FileLibrary, ModelFiles, TensorInfo};
use consort::onnx::OnnxFile;
use consort::{DType, Device, Tensor};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::Outcome;
use crate::printing::{print_json, printable};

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

/// What `--json` prints for a file.
#[derive(Serialize)]
struct Listing {
    metadata: Map<String, Value>,
    tensors: Vec<TensorInfo>,
}

/// What `--json` prints for one tensor.
#[derive(Serialize)]
struct Contents<'a> {
    #[serde(flatten)]
    info: &'a TensorInfo,
    values: Values,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Values {
    Floats(Vec<f32>),
    Integers(Vec<i64>),
}

pub(crate) fn run(options: &Options) -> Outcome {
    let library = Source::find(&options.source)?;
    match &options.name {
        Some(name) => show(&library, name, options.json),
        None => list(&library, options.json),
    }
}

pub(crate) fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

fn columns(info: &TensorInfo) -> [String; 4] {
    let own = || info.scheme.map_or(info.dtype.to_string(), String::from);
    let encoding = info.foreign.as_deref().map_or_else(own, printable);
    [printable(&info.name), encoding, format!("{:?}", info.shape), size(info.bytes)]
}

fn list(library: &Source, json: bool) -> Outcome {
    let (tensors, metadata) = (library.tensors(), library.metadata()?);
    if json {
        return Ok(print_json(&Listing { metadata, tensors })?);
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
    Ok(writeln!(stdout(), "{}", lines.join("\n"))?)
}

fn show(library: &Source, name: &str, json: bool) -> Outcome {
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
        let values = if info.dtype.is_float() {
            Values::Floats(floats.to_vec()?)
        } else {
            Values::Integers(tensor.cast(DType::I64).to_vec()?)
        };
        return Ok(print_json(&Contents { info, values })?);
    }
    let mut text = columns(info).join("  ");
    if tensor.numel() > 0 {
        let [least, mean, greatest] =
            [floats.amin_all(), floats.mean_all(), floats.amax_all()].map(|x| x.item::<f32>());
        text += &format!("\nmin {}, mean {}, max {}", least?, mean?, greatest?);
    }
    Ok(writeln!(stdout(), "{text}\n{tensor}")?)
}
