//! The files that describe a tokenizer, brought into one form: `tokenizer.json` and `tokenizer_config.json`.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use crate::Result;
use crate::library::ModelFiles;
use crate::models::config::{MAX_SIZE, require_booleans, setting};
use crate::models::errors::{at, in_file};
use crate::models::family::Family;
use crate::models::files::{optional_json, read_json, read_text};

#[derive(Clone, Debug)]
pub(in crate::models) struct Vocabulary {
    /// As in `tokenizer.json`.
    pub pipeline: Value,
    /// As in `tokenizer_config.json`, with the special tokens and the chat template that other files have.
    pub settings: Value,
}

impl Vocabulary {
    /// `family` says how to read the files of an older model that has no `tokenizer.json`.
    pub(in crate::models) fn read(files: &ModelFiles, family: Option<Family>) -> Result<Self> {
        let mut settings = optional_json(files, "tokenizer_config.json")?;
        if !settings.is_object() {
            settings = json!({});
        }
        // Files that list their added tokens are newer than `special_tokens_map.json`.
        if settings["added_tokens_decoder"].is_null() {
            for (role, token) in optional_json(files, "special_tokens_map.json")?.as_object().into_iter().flatten() {
                settings[role] = with_type(token.clone());
            }
        }
        if family.is_none_or(Family::is_decoder)
            && let Some(path) = files.optional_file("chat_template.jinja")?
        {
            settings["chat_template"] = read_text(&path)?.into();
        }
        let pipeline = match files.optional_file("tokenizer.json")? {
            Some(path) => read_json(&path).and_then(|json| {
                if json["model"].is_object() { Ok(json) } else { Err(in_file(&path, "it describes no tokenizer")) }
            })?,
            None => from_older_files(files, family, &settings)?,
        };
        let mut vocabulary = Self { pipeline, settings };
        vocabulary
            .apply_settings()
            .map_err(|cause| at(files.path().join("tokenizer_config.json").display(), &cause))?;
        if family == Some(Family::Gpt2) && vocabulary.settings["eos_token"].is_null() {
            vocabulary.settings["eos_token"] = "<|endoftext|>".into();
        }
        Ok(vocabulary)
    }

    /// Where the two files differ on these, transformers follows `tokenizer_config.json`.
    fn apply_settings(&mut self) -> Result<()> {
        let switches = [
            "do_lower_case",
            "strip_accents",
            "tokenize_chinese_chars",
            "add_prefix_space",
            "legacy",
            "split_special_tokens",
        ];
        require_booleans(&self.settings, &switches)?;
        setting::<Option<f64>>(&self.settings, "model_max_length")?;
        let overrides = [
            ("normalizer", "BertNormalizer", "lowercase", "do_lower_case"),
            ("normalizer", "BertNormalizer", "strip_accents", "strip_accents"),
            ("normalizer", "BertNormalizer", "handle_chinese_chars", "tokenize_chinese_chars"),
            ("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space"),
        ];
        for (step, kind, key, own_key) in overrides {
            if self.pipeline[step]["type"] == kind && self.settings[own_key].is_boolean() {
                self.pipeline[step][key] = self.settings[own_key].clone();
            }
        }
        self.follow_llama_settings();
        let mut added: Vec<Value> = setting::<Option<_>>(&self.pipeline, "added_tokens")?.unwrap_or_default();
        let listed: Option<BTreeMap<String, Value>> = setting(&self.settings, "added_tokens_decoder")?;
        let known: HashSet<_> = added.iter().filter_map(|token| token["id"].as_u64()).collect();
        for (id, token) in listed.into_iter().flatten().filter_map(|(id, token)| Some((id.parse().ok()?, token))) {
            if !known.contains(&id) {
                let mut whole = added_token(id as usize, "", false);
                token.as_object().into_iter().flatten().for_each(|(key, value)| whole[key] = value.clone());
                added.push(whole);
            }
        }
        added.sort_by_key(|token| token["id"].as_u64());
        self.add_named_specials(&mut added);
        self.pipeline["added_tokens"] = added.into();
        Ok(())
    }

    /// Whether SentencePiece puts a space after a special token is a setting, which older `tokenizer.json` files ignore.
    fn follow_llama_settings(&mut self) {
        let is_llama =
            self.settings["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("LlamaTokenizer"));
        if is_llama && self.pipeline["model"]["byte_fallback"] == true {
            let scheme = match (self.settings["add_prefix_space"] == false, self.settings["legacy"] == true) {
                (true, _) => "never",
                (_, true) => "always",
                _ => "first",
            };
            self.pipeline["normalizer"] = Value::Null;
            self.pipeline["pre_tokenizer"] =
                json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        }
    }

    /// Adds the special tokens that the settings name, and that neither file lists with its id.
    fn add_named_specials(&self, added: &mut Vec<Value>) {
        let roles = self.settings.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| self.settings[key].as_array());
        let named = roles.map(|(_, token)| token).chain(lists.into_iter().flatten().flatten());
        let mut known: HashSet<String> = added.iter().filter_map(text_of_token).map(String::from).collect();
        let words = &self.pipeline["model"]["vocab"];
        let size = words.as_object().map(serde_json::Map::len).or(words.as_array().map(Vec::len)).unwrap_or(0);
        let mut next = added
            .last()
            .and_then(|last| last["id"].as_u64())
            .map_or(size, |id| size.max((id as usize).saturating_add(1)));
        for text in named.filter_map(text_of_token).filter(|text| !text.is_empty() && known.insert((*text).into())) {
            let in_list = || words.as_array()?.iter().position(|entry| entry[0] == text);
            let id = words[text].as_u64().map(|id| id as usize).or_else(in_list).unwrap_or(next);
            next = next.max(id.saturating_add(1));
            added.push(added_token(id, text, true));
        }
    }

    /// The ids that are written out. Those of a unigram model's words are their places in a list.
    fn ids(&self) -> impl Iterator<Item = Option<u64>> {
        let words = self.pipeline["model"]["vocab"].as_object().into_iter().flatten().map(|(_, id)| id);
        let added = self.pipeline["added_tokens"].as_array().into_iter().flatten().map(|token| &token["id"]);
        words.chain(added).map(Value::as_u64)
    }

    /// The library makes tables that are as long as the largest id.
    pub(super) fn has_possible_ids(&self) -> bool {
        self.ids().all(|id| id.is_some_and(|id| id < MAX_SIZE as u64))
    }

    pub(super) fn size(&self) -> usize {
        let listed = self.pipeline["model"]["vocab"].as_array().map_or(0, Vec::len);
        self.ids().flatten().map(|id| id as usize + 1).fold(listed, usize::max)
    }
}

/// The text of the token with a role, such as `eos_token`.
pub(super) fn special_token<'a>(settings: &'a Value, role: &str) -> Option<&'a str> {
    text_of_token(&settings[role])
}

/// In `tokenizer_config.json`, unlike in `special_tokens_map.json`, a token that is an object must name its type.
fn with_type(mut token: Value) -> Value {
    match token {
        Value::Array(tokens) => return tokens.into_iter().map(with_type).collect(),
        Value::Object(_) if token["content"].is_string() => token["__type"] = "AddedToken".into(),
        _ => {}
    }
    token
}

fn text_of_token(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

/// A token that is found in a text before the rest is split.
pub(in crate::models) fn added_token(id: usize, text: &str, is_special: bool) -> Value {
    json!({
        "id": id, "content": text, "special": is_special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// The step between text and its bytes. It can also split words as GPT-2 does.
pub(in crate::models) fn byte_level(splits: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits})
}

/// WordPiece from `vocab.txt`, or byte-level BPE from `vocab.json` and `merges.txt`.
fn from_older_files(files: &ModelFiles, family: Option<Family>, settings: &Value) -> Result<Value> {
    let token = |role, usual| special_token(settings, role).unwrap_or(usual);
    let lacking = || {
        let remedy = "load its tokenizer with transformers and save it again, which writes one";
        in_file(files.path(), format!("the model has no tokenizer.json; {remedy}"))
    };
    let required = |name| files.optional_file(name)?.ok_or_else(lacking);
    let (mut pipeline, specials) = match family {
        Some(Family::Bert | Family::DistilBert) => {
            let words = read_text(&required("vocab.txt")?)?;
            let words: Value = words.lines().zip(0..).map(|(word, id): (&str, usize)| (word, id)).collect();
            let unknown = token("unk_token", "[UNK]");
            let pipeline = json!({
                "normalizer": {
                    "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "strip_accents": null,
                    "lowercase": true,
                },
                "pre_tokenizer": {"type": "BertPreTokenizer"},
                "post_processor": {"type": "BertProcessing"},
                "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
                "model": {
                    "type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100, "vocab": words,
                },
            });
            let ends = [token("cls_token", "[CLS]"), token("sep_token", "[SEP]")];
            (pipeline, [&ends[..], &[unknown, token("pad_token", "[PAD]"), token("mask_token", "[MASK]")]].concat())
        }
        Some(family @ (Family::Gpt2 | Family::Roberta)) => {
            let merges = read_text(&required("merges.txt")?)?;
            let merges: Vec<&str> =
                merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
            let model = json!({"type": "BPE", "vocab": read_json(&required("vocab.json")?)?, "merges": merges});
            let mut pipeline = json!({"pre_tokenizer": byte_level(true), "decoder": byte_level(true), "model": model});
            if family == Family::Gpt2 {
                (pipeline, vec![token("eos_token", "<|endoftext|>")])
            } else {
                pipeline["post_processor"] =
                    json!({"type": "RobertaProcessing", "trim_offsets": false, "add_prefix_space": false});
                (pipeline, vec![token("cls_token", "<s>"), token("sep_token", "</s>"), "<unk>", "<pad>", "<mask>"])
            }
        }
        _ => return Err(lacking()),
    };
    let id = |token: &str| {
        let id = pipeline["model"]["vocab"][token].as_u64().map(|id| id as usize);
        id.ok_or_else(|| in_file(files.path(), format!("the vocabulary lacks the special token {token:?}")))
    };
    let ids = specials.iter().map(|token| id(token)).collect::<Result<Vec<_>>>()?;
    let mut added: Vec<Value> = specials.iter().zip(&ids).map(|(token, &id)| added_token(id, token, true)).collect();
    for (token, id) in optional_json(files, "added_tokens.json")?.as_object().into_iter().flatten() {
        added.extend(id.as_u64().map(|id| added_token(id as usize, token, false)));
    }
    if pipeline["post_processor"].is_object() {
        pipeline["post_processor"]["cls"] = json!([specials[0], ids[0]]);
        pipeline["post_processor"]["sep"] = json!([specials[1], ids[1]]);
    }
    pipeline["added_tokens"] = added.into();
    pipeline["version"] = "1.0".into();
    Ok(pipeline)
}
