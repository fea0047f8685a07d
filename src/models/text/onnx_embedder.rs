//! An ONNX graph of a text encoder, with its tokenizer and sentence-transformers' pooling.

use std::path::Path;

use serde_json::Value;

use super::embedder::{load_dense, pooled, projected};
use super::{SentenceSettings, Tokenizer, Tokens, Vocabulary};
use crate::library::ModelFiles;
use crate::models::errors::{in_file, require};
use crate::models::files::optional_json;
use crate::models::layers::Named;
use crate::nn::{Linear, Module};
use crate::onnx::{OnnxFile, OnnxModel};
use crate::{DType, Device, Result, Tensor};

const INPUTS: [&str; 4] = ["input_ids", "attention_mask", "token_type_ids", "position_ids"];
/// The output of a graph that does its own pooling.
const POOLED: &str = "sentence_embedding";
const HIDDEN: [&str; 2] = ["last_hidden_state", "token_embeddings"];
/// The most tokens in a text, if the model's files do not say.
const USUAL_CONTEXT: usize = 512;

/// As a [`TextEmbedder`](super::TextEmbedder), for a model of any architecture that has been exported to ONNX.
///
/// The graph takes `input_ids` and `attention_mask`, and may take `token_type_ids` and `position_ids`. It gives
/// `sentence_embedding`; or else `last_hidden_state` or `token_embeddings`, which is pooled as sentence-transformers'
/// files say, and by the mean if there are none.
///
/// ```no_run
/// use consort::{Device, models::OnnxEmbedder};
///
/// let model = OnnxEmbedder::from_pretrained("Xenova/all-MiniLM-L6-v2", Device::default())?;
/// let vectors = model.embed(&model.tokenizer().batch(&["a cat", "a dog"], Device::default())?)?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct OnnxEmbedder {
    graph: OnnxModel,
    output: &'static str,
    dense: Vec<Named<Linear>>,
    sentence: SentenceSettings,
    tokenizer: Tokenizer,
}

crate::module!(OnnxEmbedder { graph, dense });

impl OnnxEmbedder {
    /// Loads the model for inference. Its tokenizer and its settings are beside the ONNX file, or in the folder above.
    ///
    /// # Errors
    ///
    /// If the graph has other inputs or outputs, or the model has no `tokenizer.json`.
    pub fn from_pretrained(source: impl AsRef<Path>, device: Device) -> Result<Self> {
        let file = &OnnxFile::find(source)?;
        let graph = file.load(device)?.detached();
        let inputs: Vec<&str> = graph.inputs().iter().map(|info| info.name.as_str()).collect();
        let outputs: Vec<&str> = graph.outputs().iter().map(|info| info.name.as_str()).collect();
        let takes_text =
            INPUTS[..2].iter().all(|name| inputs.contains(name)) && inputs.iter().all(|x| INPUTS.contains(x));
        let output = [POOLED].into_iter().chain(HIDDEN).find(|name| outputs.contains(name));
        let Some(output) = output.filter(|_| takes_text) else {
            let wanted = format!("input_ids and attention_mask, and gives {POOLED} or {}", HIDDEN[0]);
            let cause = format!("an embedding model takes {wanted}; this one takes {inputs:?} and gives {outputs:?}");
            return Err(in_file(file.path(), cause));
        };

        let files = companions(file)?;
        let config = optional_json(&files, "config.json")?;
        let mut sentence = SentenceSettings::read(&files, &config)?;
        if output == POOLED {
            sentence.dense.clear();
        }
        let tokenizer = Tokenizer::new(Vocabulary::read(&files, None)?, files.path())?;
        let tokenizer = tokenizer.for_sentences(&sentence, None, context(&config))?;
        Ok(Self { graph, output, dense: load_dense(&files, &sentence, device)?, sentence, tokenizer })
    }

    /// It cuts texts to the length that the model takes.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The same model with a `Normalize` step, as in [`TextEmbedder::normalized`](super::TextEmbedder::normalized).
    #[must_use]
    pub fn normalized(mut self) -> Self {
        self.sentence.normalizes = true;
        self
    }

    /// The vectors, as `f32` `[rows, dimensions]`.
    pub fn embed(&self, tokens: &Tokens) -> Result<Tensor> {
        let ids = &tokens.ids;
        let [rows, length] = ids.dims()?;
        require!(rows == tokens.lengths().len(), "the shape of `Tokens` has been changed");
        let positions = || Tensor::arange(0, length, 1, ids.device());
        let input = |name: &str| match name {
            "input_ids" => ids.clone(),
            "attention_mask" => {
                let is_token = tokens.lengths().iter().flat_map(|&own| (0..length).map(move |place| place < own));
                Tensor::from_vec(is_token.collect(), [rows, length], ids.device())
            }
            "token_type_ids" => tokens.types.clone().unwrap_or_else(|| ids.zeros_like()),
            _ => positions().expand([rows, length]),
        };
        let inputs: Vec<_> =
            self.graph.inputs().iter().map(|info| (&info.name, input(&info.name).cast(info.dtype))).collect();
        let output = &self.graph.run(inputs.iter().map(|(name, input)| (name, input)))?[self.output];
        let pooled =
            if self.output == POOLED { output.cast(DType::F32) } else { pooled(output, tokens, &self.sentence)? };
        let vectors = projected(pooled, &self.dense, &self.sentence);
        let [_, width] = vectors.dims()?;
        Ok(vectors.narrow(1, 0, width.min(self.sentence.dimensions.unwrap_or(width))))
    }
}

/// Exporters put the graph in a folder `onnx`, below the model's other files.
fn companions(file: &OnnxFile) -> Result<ModelFiles> {
    let own = file.files();
    if own.optional_file("tokenizer.json")?.is_some() {
        return Ok(own.clone());
    }
    let above = own.path().join("..");
    match above.join("tokenizer.json").exists() {
        true => ModelFiles::find(above),
        false => {
            Err(in_file(file.path(), "an embedding model needs a tokenizer.json beside it, or in the folder above"))
        }
    }
}

fn context(config: &Value) -> usize {
    // These families keep their first two positions for padding.
    let is_offset = ["roberta", "xlm-roberta", "camembert", "mpnet"].iter().any(|kind| config["model_type"] == *kind);
    let positions = config["max_position_embeddings"].as_u64().or(config["n_positions"].as_u64());
    positions.map_or(USUAL_CONTEXT, |count| (count as usize).saturating_sub(if is_offset { 2 } else { 0 }))
}
