//! Between text and tokens.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;
use tokenizers::{DecodeOptions, EncodeOptions, Inputs, TruncationDirection, TruncationParams};

use super::user_text::SpecialTokens;
use super::vocabulary::special_token;
use super::{Encoding, SentenceSettings, Tokens, Vocabulary};
use crate::library::ModelFiles;
use crate::models::config::MAX_SIZE;
use crate::models::errors::{in_file, invalid, require};
use crate::models::files::read_text_up_to;
use crate::{Device, Result};

const MAX_TEXT_BYTES: u64 = 2 << 30;

/// A model's tokenizer, with its chat template. [`Pretrained::tokenizer`](crate::models::Pretrained::tokenizer) gives one.
/// A clone is cheap, and can be used on another thread.
///
/// As in transformers, a special token that is spelled out in a text becomes that token. For text from
/// others, see [`for_user_text`](Self::for_user_text).
#[derive(Clone)]
pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    /// As in `tokenizer_config.json`.
    pub(super) settings: Arc<Value>,
    vocabulary_size: usize,
    max_length: Option<usize>,
    /// What sentence-transformers puts before each text.
    prompt: String,
    /// How many tokens at the start of a text are the prompt's, if they do not count.
    uncounted: usize,
    lowercases: bool,
    pub(super) specials: Arc<SpecialTokens>,
    pub(super) is_for_user_text: bool,
}

impl Tokenizer {
    /// The tokenizer of a folder or of a model on the hub that has a `tokenizer.json`, whatever its architecture.
    pub fn find(source: impl AsRef<Path>) -> Result<Self> {
        let files = ModelFiles::find(source)?;
        Self::new(Vocabulary::read(&files, None)?, files.path())
    }

    /// `origin` is for the error.
    pub(in crate::models) fn new(vocabulary: Vocabulary, origin: &Path) -> Result<Self> {
        if !vocabulary.has_possible_ids() {
            return Err(in_file(origin, format!("its tokenizer has an id that is no number below {MAX_SIZE}")));
        }
        let vocabulary_size = vocabulary.size();
        let Vocabulary { pipeline, settings } = vocabulary;
        let specials = Arc::new(SpecialTokens::of(&pipeline));
        let pipeline = tokenizers::from_str(&pipeline.to_string());
        let pipeline = pipeline.map_err(|cause| in_file(origin, format!("its tokenizer cannot be read: {cause}")))?;
        let settings = Arc::new(settings);
        Ok(Self {
            pipeline,
            settings,
            vocabulary_size,
            max_length: None,
            prompt: String::new(),
            uncounted: 0,
            lowercases: false,
            specials,
            is_for_user_text: false,
        })
    }

    /// Cuts texts to the tokenizer's own limit, or to the model's `context` if that is less.
    pub(in crate::models) fn within(self, context: usize) -> Result<Self> {
        let own = self.settings["model_max_length"]
            .as_f64()
            .filter(|&own| own >= 0.0)
            .map_or(context, |own| (own as usize).min(context));
        self.truncating(own)
    }

    /// Prepares texts as sentence-transformers does, with the prompt of this name or the default one.
    pub(in crate::models) fn for_sentences(
        self,
        settings: &SentenceSettings,
        prompt: Option<&str>,
        context: usize,
    ) -> Result<Self> {
        let mut tokenizer = match settings.max_length {
            Some(own) => self.truncating(own.min(context))?,
            None => self.within(context)?,
        };
        tokenizer.lowercases = settings.lowercases;
        tokenizer.prompt = settings.prompt(prompt)?.into();
        if !settings.pools_prompt && !tokenizer.prompt.is_empty() {
            let ids = tokenizer.encode("")?.ids;
            let ends_in_special = tokenizer.decode(&ids[ids.len().saturating_sub(1)..])?.is_empty();
            tokenizer.uncounted = ids.len().saturating_sub(ends_in_special.into());
        }
        Ok(tokenizer)
    }

    /// The same tokenizer, which cuts a text or a pair to this many tokens, with the special ones.
    ///
    /// # Errors
    ///
    /// If the special tokens alone would fill that.
    pub fn truncating(self, max_length: usize) -> Result<Self> {
        let specials = self.run("".into(), &self.options())?.ids.len();
        require!(
            max_length > specials,
            "{max_length} tokens leave no room for a text beside {specials} special tokens"
        );
        Ok(Self { max_length: Some(max_length), ..self })
    }

    /// The same tokenizer, in which a special token that is spelled out stays text. In a [prompt](Self::encode_prompt), only
    /// the chat template's own become special.
    #[must_use]
    pub fn for_user_text(self) -> Self {
        Self { is_for_user_text: true, ..self }
    }

    /// One more than its largest id.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    /// The most tokens that [`encode`](Self::encode) gives, if there is a limit.
    pub fn max_length(&self) -> Option<usize> {
        self.max_length
    }

    /// The tokens of a text, with the special ones that the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Encoding> {
        let text = self.prompt.clone() + text;
        let text = if self.lowercases { text.to_lowercase() } else { text };
        let text = self.as_user_text(&text)?;
        let mut encoding = self.run_within_limit(&|| (*text).into())?;
        if self.uncounted > 0 {
            encoding.counted = (0..encoding.ids.len()).map(|place| place >= self.uncounted).collect();
        }
        Ok(encoding)
    }

    /// The same for a text file of up to 2 GiB, in UTF-8 or in UTF-16 with a byte order mark. Lines end in `\n`.
    pub fn encode_file(&self, path: impl AsRef<Path>) -> Result<Encoding> {
        self.encode(&read_text_up_to(path.as_ref(), MAX_TEXT_BYTES)?)
    }

    /// The tokens of two texts, such as a query and a passage. If they are too many, the longer text is cut first.
    pub fn encode_pair(&self, first: &str, second: &str) -> Result<Encoding> {
        let first = self.as_user_text(first)?;
        let second = self.as_user_text(second)?;
        self.run_within_limit(&|| (&*first, &*second).into())
    }

    /// The tokens of a text alone: no special ones are added, and none is cut off.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        self.bare_ids(&self.as_user_text(text)?, !self.is_for_user_text)
    }

    pub(super) fn bare_ids(&self, text: &str, finds_specials: bool) -> Result<Vec<u32>> {
        Ok(self.run(text.into(), &self.options_with(finds_specials).with_add_special_tokens(false))?.ids)
    }

    /// [Encodes](Self::encode) texts as a batch for a model on this device.
    pub fn batch(&self, texts: &[impl AsRef<str>], device: Device) -> Result<Tokens> {
        Tokens::new(&texts.iter().map(|text| self.encode(text.as_ref())).collect::<Result<Vec<_>>>()?, device)
    }

    /// The text of some tokens, without the special ones. [`Detokenizer`](crate::models::Detokenizer) does it as they come.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.pipeline.decode(ids, &DecodeOptions::default()).map_err(invalid)
    }

    /// The id of a token, as the vocabulary spells it.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.pipeline.token_to_id(token)
    }

    /// The token that ends a text, if the tokenizer names one.
    pub fn end_token(&self) -> Option<u32> {
        self.token_id(special_token(&self.settings, "eos_token")?)
    }

    fn options(&self) -> EncodeOptions {
        self.options_with(!self.is_for_user_text)
    }

    /// A `tokenizer.json` can have been saved with padding and a limit, which transformers does not heed either.
    fn options_with(&self, finds_specials: bool) -> EncodeOptions {
        let splits_specials = !finds_specials || self.settings["split_special_tokens"] == true;
        EncodeOptions::default().without_padding().without_truncation().with_encode_special_tokens(splits_specials)
    }

    fn run(&self, input: Inputs, options: &EncodeOptions) -> Result<Encoding> {
        let encoded = self.pipeline.encode(input, options).wait().map_err(invalid)?;
        let encoded = encoded.first().ok_or_else(|| invalid("the tokenizer gave nothing"))?;
        let types = encoded.type_ids().unwrap_or_default().to_vec();
        Ok(Encoding { ids: encoded.ids().to_vec(), types, ..Encoding::default() })
    }

    fn run_within_limit(&self, input: &dyn Fn() -> Inputs) -> Result<Encoding> {
        let whole = self.run(input(), &self.options())?;
        let Some(limit) = self.max_length.filter(|&limit| whole.ids.len() > limit) else { return Ok(whole) };
        let cuts_start = self.settings["truncation_side"] == "left";
        let side = if cuts_start { TruncationDirection::Left } else { TruncationDirection::Right };
        let kept =
            self.run(input(), &self.options().with_truncation(TruncationParams::new(limit).with_direction(side)))?;
        Ok(Encoding { cut: whole.ids.len() - kept.ids.len(), ..kept })
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("max_length", &self.max_length).finish_non_exhaustive()
    }
}
