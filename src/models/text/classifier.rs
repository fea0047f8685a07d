//! An encoder or a decoder with the head that classifies or scores a whole text.

use super::transformer::on_base_model;
use super::{Tokens, Transformer};
use crate::models::family::Family;
use crate::models::layers::{Named, flat_module, indices};
use crate::models::model::{Architecture, Head, classifier_loss};
use crate::models::{Config, Model};
use crate::nn::{Dropout, Linear};
use crate::{DType, Device, Result, Tensor};

/// A model that gives a text, or a pair of texts, a score for each of its [labels](Config::labels). With one label it is
/// a ranker, such as a cross-encoder of sentence-transformers.
///
/// ```no_run
/// use consort::Device;
/// use consort::models::{Pretrained, TextClassifier, Tokens};
///
/// let pretrained = Pretrained::find("cross-encoder/ms-marco-MiniLM-L6-v2")?;
/// let model: TextClassifier = pretrained.load(Device::default())?;
/// let pair = pretrained.tokenizer()?.encode_pair("Where is Paris?", "Paris is in France.")?;
/// println!("{}", model.scores(&Tokens::new(&[pair], Device::default())?)?);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TextClassifier {
    base: Transformer,
    /// The layer before the last, unless that is the base model's pooler, or there is none.
    hidden: Option<Named<Linear>>,
    dropout: Dropout,
    output: Named<Linear>,
}

flat_module!(TextClassifier { base, hidden, dropout, output });

impl TextClassifier {
    /// The scores, as `[rows, labels]`.
    ///
    /// # Errors
    ///
    /// If a text is longer than the model's [context](Config::context).
    pub fn logits(&self, tokens: &Tokens) -> Result<Tensor> {
        let Some(hidden) = self.hidden.as_ref().or(self.base.pooler.as_ref()) else {
            return Ok(self.output.forward(&self.lasts(tokens)?));
        };
        let firsts = self.base.firsts(tokens)?;
        let pooled = match self.base.config.family {
            Family::Bert => hidden.forward(&firsts).tanh(),
            Family::DistilBert => hidden.forward(&firsts).relu(),
            _ => hidden.forward(&self.dropout.forward(&firsts)).tanh(),
        };
        Ok(self.output.forward(&self.dropout.forward(&pooled)))
    }

    /// The mean loss, as in transformers: the cross-entropy against integer labels, the squared error for a model with one
    /// output, or the binary cross-entropy against floats `[rows, labels]`. A `problem_type` in the settings decides.
    pub fn loss(&self, tokens: &Tokens, labels: &Tensor) -> Result<Tensor> {
        classifier_loss(&self.base.config, &self.logits(tokens)?, labels)
    }

    /// The score of each pair, as `[rows]`, through the activation that sentence-transformers gives this cross-encoder.
    ///
    /// # Errors
    ///
    /// If the model has several outputs.
    pub fn scores(&self, pairs: &Tokens) -> Result<Tensor> {
        let activation = super::sentence_settings::ranking_activation(&self.base.config)?;
        Ok(activation.apply(&self.logits(pairs)?.cast(DType::F32)).squeeze(1))
    }

    /// A decoder's vector for the last token of each row that is not the padding token.
    fn lasts(&self, tokens: &Tokens) -> Result<Tensor> {
        let (hidden, layout) = self.base.packed(tokens)?;
        let device = hidden.device();
        let padding = self.base.config.get::<Option<i64>>("pad_token_id")?.unwrap_or(-1);
        let is_token = layout.mask(device).logical_and(tokens.ids.ne(padding));
        let lasts = is_token.where_cond(Tensor::arange(0, layout.length, 1, device), 0).amax(1);
        let starts = indices((0..layout.rows).map(|row| layout.span(row).start), device);
        Ok(hidden.flatten(0, 1).index_select(0, &(starts + lasts)))
    }
}

impl Model for TextClassifier {}

impl Architecture for TextClassifier {
    fn build(config: &Config, device: Device) -> Result<Self> {
        let mut base = Transformer::build(config, device)?;
        base.pooler.take_if(|_| config.family != Family::Bert);
        let has_own_dropout = config.family != Family::MpNet && !config.json["classifier_dropout"].is_null();
        let dropout_key = if has_own_dropout { "classifier_dropout" } else { "hidden_dropout_prob" };
        let (hidden, dropout, output) = match config.family {
            family if family.is_decoder() => (None, 0.0, "score"),
            Family::Bert => (None, config.dropout(dropout_key)?, "classifier"),
            Family::DistilBert => (Some("pre_classifier"), config.dropout("seq_classif_dropout")?, "classifier"),
            _ => (Some("classifier.dense"), config.dropout(dropout_key)?, "classifier.out_proj"),
        };
        let width = base.width();
        let last = Linear::new(width, config.labels()?.len(), device);
        Ok(Self {
            base,
            hidden: hidden.map(|name| Named::new(name, Linear::new(width, width, device))),
            dropout: Dropout::new(dropout),
            output: Named::new(output, if config.family.is_decoder() { last.without_bias() } else { last }),
        })
    }

    on_base_model!(Head::Classifier);
}
