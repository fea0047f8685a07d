//! Finding and opening an ONNX file, and listing what is in it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use super::data::{ElementType, Reader, shape_of};
use super::errors::{in_file, invalid, require};
use super::{OnnxModel, ValueInfo, proto};
use crate::library::{ModelFiles, TensorInfo};
use crate::{DType, Device, Result, Tensor};

/// The limit of protocol buffers. Larger models keep their weights in other files.
pub(super) const MAX_FILE_BYTES: u64 = (1 << 31) - 1;
/// Where exporters leave a model in its folder.
const USUAL: [&str; 2] = ["model.onnx", "onnx/model.onnx"];

/// An ONNX file that has been read, but not loaded onto a device. It can be listed even if Consort cannot run it.
///
/// ```no_run
/// let file = consort::onnx::OnnxFile::find("Xenova/all-MiniLM-L6-v2")?;
/// for tensor in file.tensors() {
///     println!("{} {:?}", tensor.name, tensor.shape);
/// }
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone)]
pub struct OnnxFile {
    pub(super) reader: Reader,
    pub(super) model: proto::Model,
    /// One for each of [`initializers`].
    pub(super) tensors: Vec<TensorInfo>,
}

impl OnnxFile {
    /// `source` is a file, or a folder with one ONNX file or with `model.onnx` or `onnx/model.onnx`. If there is none,
    /// it is a model on the hub, `owner/name`, or one of its files, `owner/name/onnx/model_q4.onnx`; see
    /// [`ModelFiles::find`].
    ///
    /// # Errors
    ///
    /// If the file is missing, cut off, of another format, or past a limit of size or nesting.
    pub fn find(source: impl AsRef<Path>) -> Result<Self> {
        let files = ModelFiles::find(source)?;
        let path = choose(&files)?;
        let open = || {
            let model: proto::Model = proto::decode(read(&path)?.into())?;
            require!(model.graph.is_some(), File, "it has no graph, so it is cut off or is not an ONNX file");
            require!(!model.opset_import.is_empty(), File, "it names no opset, so it is cut off or damaged");
            Ok((listing(&model)?, model))
        };
        let (tensors, model) = open().map_err(|cause| in_file(&path, cause))?;
        Ok(Self { reader: Reader { files, path }, model, tensors })
    }

    /// Whether a model is an ONNX one: an ONNX file was named, or it has one and no safetensors, GGUF or PyTorch weights.
    pub fn is_onnx(files: &ModelFiles) -> bool {
        files.named_file().map_or_else(|| files.lacks_weights() && choose(files).is_ok(), has_ending)
    }

    /// The ONNX file.
    pub fn path(&self) -> &Path {
        &self.reader.path
    }

    /// The files that its initializers' external data is in. They need not exist.
    pub fn data_paths(&self) -> BTreeSet<PathBuf> {
        let locations =
            initializers(&self.model).into_iter().filter_map(|x| proto::entry(&x.external_data, "location"));
        locations.map(|location| self.path().with_file_name("").join(location)).collect()
    }

    /// The files of the model that it belongs to, such as its tokenizer.
    pub fn files(&self) -> &ModelFiles {
        &self.reader.files
    }

    /// The file's own metadata, with `producer`, `opsets`, and the graph's `input.0`, `output.0` and so on.
    pub fn metadata(&self) -> BTreeMap<String, String> {
        let model = &self.model;
        let opset = |opset: &proto::Opset| format!("{} {}", opset.domain, opset.version).trim().to_owned();
        let described = |info: &proto::ValueInfo| match ValueInfo::read(info) {
            Ok(Ok(info)) => info.to_string(),
            _ => info.name.clone(),
        };
        let numbered = |kind: &str, infos: Vec<&proto::ValueInfo>| -> Vec<(String, String)> {
            let width = infos.len().to_string().len();
            infos.into_iter().enumerate().map(|(n, info)| (format!("{kind}.{n:0width$}"), described(info))).collect()
        };
        let own = [
            ("producer", format!("{} {}", model.producer_name, model.producer_version).trim().into()),
            ("opsets", model.opset_import.iter().map(opset).collect::<Vec<_>>().join(", ")),
        ];
        let signature = [
            numbered("input", inputs(self.graph()).collect()),
            numbered("output", self.graph().output.iter().collect()),
        ];
        let entries = model.metadata_props.iter().map(|entry| (entry.key.clone(), entry.value.clone()));
        own.into_iter().map(|(key, value)| (key.into(), value)).chain(signature.concat()).chain(entries).collect()
    }

    /// Its initializers, in the file's order. If subgraphs repeat a name, the later ones have `#2` and so on after it.
    pub fn tensors(&self) -> impl Iterator<Item = TensorInfo> {
        self.tensors.iter().cloned()
    }

    /// Reads one of its [`tensors`](Self::tensors).
    pub fn tensor(&self, name: &str, device: Device) -> Result<Tensor> {
        let number = self.tensors.iter().position(|info| info.name == name);
        let number = number.ok_or_else(|| in_file(self.path(), format!("it has no tensor {name:?}")))?;
        let data = self.reader.read(initializers(&self.model)[number]);
        data.map_err(|cause| in_file(self.path(), cause))?.to_tensor(device)
    }

    /// The model, with its weights on a device; see [`OnnxModel::from_pretrained`].
    pub fn load(&self, device: Device) -> Result<OnnxModel> {
        tracing::debug_span!("load_model").in_scope(|| OnnxModel::from_file(self, device))
    }

    pub(super) fn graph(&self) -> &proto::Graph {
        self.model.graph.as_ref().expect("a file with no graph is refused")
    }
}

impl fmt::Debug for OnnxFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OnnxFile({:?}, {} tensors)", self.path(), self.tensors.len())
    }
}

fn has_ending(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx"))
}

fn choose(files: &ModelFiles) -> Result<PathBuf> {
    if let Some(named) = files.named_file() {
        return Ok(named.into());
    }
    if let Some(cached) = USUAL.iter().map(|name| files.path().join(name)).find(|path| path.exists()) {
        return Ok(cached);
    }
    for name in USUAL {
        if let Some(path) = files.optional_file(name)? {
            return Ok(path);
        }
    }
    let is_hidden = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with('.'));
    let paths = std::fs::read_dir(files.path()).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<PathBuf> = paths.filter(|path| has_ending(path) && !is_hidden(path)).collect();
    found.sort();
    match &found[..] {
        [only] => Ok(only.clone()),
        [] => Err(in_file(
            files.path(),
            format!("the model has no {}; name its ONNX file, or export it to ONNX first", USUAL.join(" or ")),
        )),
        several => {
            let names: Vec<_> = several.iter().filter_map(|path| path.file_name()).collect();
            Err(in_file(files.path(), format!("it has several ONNX files; name one of {names:?}")))
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let metadata = std::fs::metadata(path).map_err(invalid)?;
    require!(metadata.is_file(), File, "it is not a regular file");
    require!(metadata.len() <= MAX_FILE_BYTES, File, "it is larger than ONNX's limit of 2 GiB");
    let bytes = std::fs::read(path).map_err(invalid)?;
    require!(!bytes.starts_with(b"version https://git-lfs"), File, "it is a Git LFS pointer; run `git lfs pull`");
    Ok(bytes)
}

fn listing(model: &proto::Model) -> Result<Vec<TensorInfo>> {
    let mut counts = BTreeMap::<String, usize>::new();
    let describe = |tensor: &proto::Tensor| {
        let mut name = tensor.name.clone();
        while let Some(count) = counts.get_mut(&name) {
            *count += 1;
            name = format!("{name}#{count}");
        }
        counts.insert(name.clone(), 1);
        let shape = shape_of(tensor).map_err(|cause| invalid(format!("tensor {name:?}: {cause}")))?;
        let element = ElementType::numbered(tensor.data_type);
        Ok(TensorInfo {
            name,
            dtype: element.read_as.unwrap_or(DType::F32),
            scheme: None,
            bytes: element.bytes(shape.iter().product()),
            shape,
            foreign: element.dtype().is_none().then(|| element.name.into()),
            readable: element.read_as.is_some(),
        })
    };
    initializers(model).into_iter().map(describe).collect()
}

/// The inputs that a caller gives. Some exporters list the initializers as inputs too.
pub(super) fn inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    let initialized: HashSet<&str> = graph.initializer.iter().map(|tensor| tensor.name.as_str()).collect();
    graph.input.iter().filter(move |input| !initialized.contains(input.name.as_str()))
}

/// Those of the main graph and of every subgraph. Their places in this list are their numbers.
pub(super) fn initializers(model: &proto::Model) -> Vec<&proto::Tensor> {
    fn subgraphs(nodes: &[proto::Node]) -> impl Iterator<Item = &proto::Graph> {
        nodes.iter().flat_map(|node| &node.attribute).filter_map(|attribute| attribute.g.as_deref())
    }
    let mut pending: Vec<_> = model.functions.iter().flat_map(|function| subgraphs(&function.node)).collect();
    pending.extend(&model.graph);
    let mut found = Vec::new();
    while let Some(graph) = pending.pop() {
        found.extend(&graph.initializer);
        pending.extend(subgraphs(&graph.node));
    }
    found
}

/// The same as [`initializers`], in the same order, and then the tensors in nodes' attributes.
pub(super) fn tensors_mut(model: &mut proto::Model) -> Vec<&mut proto::Tensor> {
    type Found<'a> = (Vec<&'a mut proto::Graph>, Vec<&'a mut proto::Tensor>);
    fn search<'a>(nodes: &'a mut [proto::Node], (graphs, tensors): &mut Found<'a>) {
        for attribute in nodes.iter_mut().flat_map(|node| &mut node.attribute) {
            graphs.extend(attribute.g.as_deref_mut());
            tensors.extend(attribute.t.as_deref_mut());
        }
    }
    let mut in_nodes = Found::default();
    model.functions.iter_mut().for_each(|function| search(&mut function.node, &mut in_nodes));
    in_nodes.0.extend(&mut model.graph);
    let mut found = Vec::new();
    while let Some(graph) = in_nodes.0.pop() {
        found.extend(&mut graph.initializer);
        search(&mut graph.node, &mut in_nodes);
    }
    found.extend(in_nodes.1);
    found
}
