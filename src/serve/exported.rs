//! An embedding model in an ONNX file.

use std::path::PathBuf;

use super::encoder::Forward;
use super::{ModelKind, ServedModel, ServerOptions, invalid};
use crate::library::ModelFiles;
use crate::models::{OnnxEmbedder, Tokenizer};
use crate::nn::Module;
use crate::onnx::OnnxFile;
use crate::{DType, Device, Result, Scheme};

/// A model whose files have been fetched. Each replica reads them again, so no spare copy of the weights is kept.
pub(super) struct Exported {
    source: PathBuf,
    dtype: DType,
    scheme: Option<Scheme>,
    pub tokenizer: Tokenizer,
    /// The graph does not say how many tokens it knows, so ids are checked against the tokenizer's.
    pub vocabulary: usize,
}

impl Exported {
    /// Nothing, if the model is not an ONNX one.
    pub(super) fn find(model: &ServedModel, options: &ServerOptions) -> Result<Option<Self>> {
        let source = &model.source;
        if !OnnxFile::is_onnx(&ModelFiles::find(source)?) {
            return Ok(None);
        }
        if model.kind.is_some_and(|kind| kind != ModelKind::Embedding) {
            return Err(invalid(format!("{source} is an ONNX model, and those are served only for embeddings")));
        }
        let tokenizer = OnnxEmbedder::from_pretrained(source, Device::default())?.tokenizer().clone();
        let vocabulary = tokenizer.vocabulary_size();
        let tokenizer = if options.parse_special_tokens { tokenizer } else { tokenizer.for_user_text() };
        Ok(Some(Self { source: source.into(), dtype: options.dtype, scheme: options.quantize, tokenizer, vocabulary }))
    }

    pub(super) fn replica(&self, device: Device) -> Result<Forward> {
        let mut model = OnnxEmbedder::from_pretrained(&self.source, device)?.normalized();
        if let Some(scheme) = self.scheme {
            model.quantize(scheme)?;
        }
        // Weights keep the file's dtype unless another is asked for.
        let model = if self.dtype == DType::F32 { model } else { model.to_dtype(self.dtype) }.detached();
        // A graph need not declare its width, and this also finds one that takes only a fixed batch or length.
        let probe = model.embed(&self.tokenizer.batch(&["a", "a b c"], device)?)?;
        probe.wait()?;
        let [_, width] = probe.dims()?;
        Ok(Forward { width, run: Box::new(move |tokens| model.embed(tokens)) })
    }
}
