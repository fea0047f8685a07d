//! An encoder or a decoder with sentence-transformers' pooling.

use std::path::Path;
use std::sync::Arc;

use super::sentence_settings::Pooling;
use super::transformer::on_base_model;
use super::{SentenceSettings, Tokens, Transformer};
use crate::library::{FileLibrary, ModelFiles};
use crate::models::errors::{at, require};
use crate::models::files::write_json;
use crate::models::layers::{Named, flat_module};
use crate::models::model::{Architecture, Head};
use crate::models::{Config, Model, Pretrained};
use crate::nn::{Linear, LoadOptions, Module};
use crate::{DType, Device, Result, Tensor};

/// A model that gives each text one vector, as sentence-transformers does.
///
/// ```no_run
/// use consort::Device;
/// use consort::models::{Pretrained, TextEmbedder};
///
/// let pretrained = Pretrained::find("sentence-transformers/all-MiniLM-L6-v2")?;
/// let model: TextEmbedder = pretrained.load(Device::default())?;
/// let tokens = pretrained.sentence_tokenizer(None)?.batch(&["a cat", "a dog"], Device::default())?;
/// let vectors = model.embed(&tokens)?;
/// println!("{}", vectors.linear(&vectors, None));
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TextEmbedder {
    base: Transformer,
    dense: Named<Vec<Named<Linear>>>,
    sentence: Arc<SentenceSettings>,
}

flat_module!(TextEmbedder { base, dense });

impl TextEmbedder {
    /// The vectors, as `f32` `[rows, dimensions]`.
    ///
    /// # Errors
    ///
    /// If a text is longer than the model's [context](Config::context), or none of its tokens counts.
    pub fn embed(&self, tokens: &Tokens) -> Result<Tensor> {
        let is_first_only = self.sentence.poolings == [Pooling::First] && !self.base.config.family.is_decoder();
        let pooled = match is_first_only && tokens.all_count() {
            true => self.base.firsts(tokens)?.cast(DType::F32),
            false => pooled(&self.base.forward(tokens)?, tokens, &self.sentence)?,
        };
        Ok(projected(pooled, &self.dense, &self.sentence).narrow(1, 0, self.dimensions()))
    }

    /// The width of a vector.
    pub fn dimensions(&self) -> usize {
        let pooled = self.sentence.poolings.len() * self.base.width();
        let whole = self.sentence.dense.last().map_or(pooled, |dense| dense.sizes[1]);
        whole.min(self.sentence.dimensions.unwrap_or(whole))
    }

    /// The same model with a `Normalize` step, which gives vectors a length of 1 before any `truncate_dim` cuts them.
    #[must_use]
    pub fn normalized(mut self) -> Self {
        Arc::make_mut(&mut self.sentence).normalizes = true;
        self
    }

    fn on(base: Transformer, sentence: SentenceSettings, dense: Vec<Named<Linear>>) -> Self {
        Self { base, dense: Named::new("dense", dense), sentence: Arc::new(sentence) }
    }
}

/// Each of the poolings, side by side, as `f32`.
pub(super) fn pooled(hidden: &Tensor, tokens: &Tokens, sentence: &SentenceSettings) -> Result<Tensor> {
    let hidden = hidden.cast(DType::F32);
    let parts = sentence.poolings.iter().map(|&pooling| pool(&hidden, tokens, pooling));
    Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1))
}

/// The steps after the pooling: dense layers, and normalizing.
pub(super) fn projected(mut x: Tensor, dense: &[Named<Linear>], sentence: &SentenceSettings) -> Tensor {
    for (layer, settings) in dense.iter().zip(&sentence.dense) {
        x = settings.activation.apply(&layer.forward(&x.cast(layer.weight.dtype()))).cast(DType::F32);
    }
    if sentence.normalizes { x.normalize(2.0, 1) } else { x }
}

pub(super) fn load_dense(
    files: &ModelFiles,
    sentence: &SentenceSettings,
    device: Device,
) -> Result<Vec<Named<Linear>>> {
    let mut dense = Vec::new();
    for settings in &sentence.dense {
        let layer = Linear::new(settings.sizes[0], settings.sizes[1], device);
        let mut layer = Named::new("linear", if settings.has_bias { layer } else { layer.without_bias() });
        let path = match files.optional_file(&format!("{}/model.safetensors", settings.folder))? {
            Some(path) => path,
            None => files.file(&format!("{}/pytorch_model.bin", settings.folder))?,
        };
        let loaded = layer.load_from(&FileLibrary::open(&path, device)?, LoadOptions::default().exact());
        loaded.map_err(|cause| at(path.display(), &cause))?;
        dense.push(layer);
    }
    Ok(dense)
}

/// From `[rows, length, width]` to `[rows, width]`, over the tokens that count.
fn pool(hidden: &Tensor, tokens: &Tokens, pooling: Pooling) -> Result<Tensor> {
    let [rows, length, _] = hidden.dims()?;
    let mut weights = vec![0.0f32; rows * length];
    for (row, weights) in weights.chunks_mut(length).enumerate() {
        let places: Vec<usize> = tokens.counted(row).collect();
        require!(!places.is_empty(), "no token of text {row} counts");
        let count = places.len() as f32;
        let position_sum = places.iter().map(|place| place + 1).sum::<usize>() as f32;
        for (number, &place) in places.iter().enumerate() {
            weights[place] = match pooling {
                Pooling::First => f32::from(number == 0),
                Pooling::Last => f32::from(number + 1 == places.len()),
                Pooling::Max | Pooling::Mean => count.recip(),
                Pooling::RootMean => count.sqrt().recip(),
                Pooling::WeightedMean => (place + 1) as f32 / position_sum,
            };
        }
    }
    let weights = Tensor::from_vec(weights, [rows, 1, length], hidden.device());
    Ok(match pooling {
        Pooling::Max => hidden.masked_fill(&weights.eq(0).transpose(1, 2), f32::NEG_INFINITY).amax(1),
        _ => weights.matmul(hidden).squeeze(1),
    })
}

impl Model for TextEmbedder {
    /// Writes sentence-transformers' files too.
    fn save_pretrained(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        self.base.save_pretrained(folder)?;
        self.sentence
            .files_to_save(self.base.width())
            .iter()
            .try_for_each(|(name, json)| write_json(&folder.join(name), json))?;
        for (layer, settings) in self.dense.iter().zip(&self.sentence.dense) {
            let weights = layer.state_dict().into_iter().map(|(name, x)| (name, x.dequantize())).collect();
            crate::library::safetensors::save(folder.join(&settings.folder).join("model.safetensors"), &weights)?;
        }
        Ok(())
    }
}

impl Architecture for TextEmbedder {
    fn build(config: &Config, device: Device) -> Result<Self> {
        Ok(Self::on(Transformer::build(config, device)?, SentenceSettings::plain(&config.json), Vec::new()))
    }

    fn load_pretrained(pretrained: &Pretrained, device: Device) -> Result<Self> {
        let files = pretrained.companions();
        let sentence = SentenceSettings::read(files, &pretrained.config().json)?;
        let base = pretrained.load(device)?;
        let dense = load_dense(files, &sentence, device)?;
        Ok(Self::on(base, sentence, dense))
    }

    on_base_model!(Head::None);
}
