//! The tokenizer that a GGUF file's metadata describes.

use std::collections::HashSet;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Result;
use crate::library::FileLibrary;
use crate::models::errors::invalid;
use crate::models::text::{Vocabulary, added_token, byte_level};

/// Types of token.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

const REMEDY: &str = "take the original model's, with --tokenizer or `Tokenizer::find`";

fn optional<T: DeserializeOwned>(file: &FileLibrary, name: &str) -> Result<Option<T>> {
    file.metadata(&format!("tokenizer.ggml.{name}"))
}

fn required<T: DeserializeOwned>(file: &FileLibrary, name: &str) -> Result<T> {
    optional(file, name)?.ok_or_else(|| invalid(format!("its tokenizer has no {name}; {REMEDY}")))
}

pub(in crate::models) fn vocabulary(file: &FileLibrary) -> Result<Vocabulary> {
    let tokens: Vec<String> = required(file, "tokens")?;
    let kind: String = required(file, "model")?;
    let splitter: String = optional(file, "pre")?.unwrap_or("gpt-2".into());
    let splitter = if matches!(splitter.as_str(), "llama3" | "llama-v3") { "llama-bpe" } else { &splitter };
    let mut pipeline = match kind.as_str() {
        "llama" => sentence_piece(file, &tokens)?,
        "gpt2" => byte_pairs(file, splitter)?,
        _ => return Err(invalid(format!("its tokenizer is of the kind {kind:?}; {REMEDY}"))),
    };
    pipeline["version"] = "1.0".into();
    pipeline["model"]["vocab"] = tokens.iter().zip(0u32..).collect();
    let types: Vec<i32> = optional(file, "token_type")?.unwrap_or_default();
    let whole =
        tokens.iter().zip(types).enumerate().filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    pipeline["added_tokens"] = whole.map(|(id, (token, kind))| added_token(id, token, kind != USER_DEFINED)).collect();

    let token = |role: &str| {
        let id = optional::<usize>(file, &format!("{role}_token_id"))?;
        Ok::<_, crate::Error>(id.and_then(|id| Some((id, tokens.get(id)?))))
    };
    let mut pieces = vec![json!({"Sequence": {"id": "A", "type_id": 0}})];
    let mut specials = json!({});
    for (role, place, is_usual) in [("eos", 1, false), ("bos", 0, kind == "llama" || splitter == "llama-bpe")] {
        if optional(file, &format!("add_{role}_token"))?.unwrap_or(is_usual) {
            let (id, text) = token(role)?.ok_or_else(|| invalid(format!("its tokenizer has no {role}_token_id")))?;
            pieces.insert(place, json!({"SpecialToken": {"id": text, "type_id": 0}}));
            specials[text] = json!({"id": text, "ids": [id], "tokens": [text]});
        }
    }
    let pair = [&pieces[..], &[json!({"Sequence": {"id": "B", "type_id": 0}})]].concat();
    pipeline["post_processor"] =
        json!({"type": "TemplateProcessing", "single": pieces, "pair": pair, "special_tokens": specials});

    let template = file.metadata::<String>("tokenizer.chat_template")?;
    let mut settings = json!({"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template});
    for (role, key) in [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
    {
        settings[key] = token(role)?.map(|(_, text)| text.as_str()).into();
    }
    Ok(Vocabulary { pipeline, settings })
}

fn sentence_piece(file: &FileLibrary, tokens: &[String]) -> Result<Value> {
    let swap = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let has_prefix = optional(file, "add_space_prefix")? != Some(false);
    let prefix = has_prefix.then(|| json!({"type": "Prepend", "prepend": "▁"}));
    let strip = has_prefix.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    let decoders = [swap("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})].into_iter().chain(strip);
    let unknown = tokens.get(optional(file, "unknown_token_id")?.unwrap_or(0usize));
    let merges = merges_by_score(tokens, &required::<Vec<f32>>(file, "scores")?);
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": Vec::from_iter(prefix.into_iter().chain([swap(" ", "▁")]))},
        "decoder": {"type": "Sequence", "decoders": Vec::from_iter(decoders)},
        "model": {"type": "BPE", "byte_fallback": true, "unk_token": unknown, "merges": merges},
    }))
}

/// SentencePiece joins whichever two neighbours make the token with the best score.
fn merges_by_score<'a>(tokens: &'a [String], scores: &[f32]) -> Vec<(&'a str, &'a str)> {
    let known: HashSet<&str> = tokens.iter().map(String::as_str).collect();
    let mut ranked: Vec<_> = tokens.iter().zip(scores).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(a.1));
    let pairs =
        ranked.into_iter().flat_map(|(token, _)| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    pairs.filter(|(a, b)| known.contains(a) && known.contains(b)).collect()
}

/// The file only names the way in which text is split before pairs are merged.
fn byte_pairs(file: &FileLibrary, splitter: &str) -> Result<Value> {
    let by_pattern = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!([{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}, byte_level(false)])
    };
    let steps = match splitter {
        "gpt-2" => json!([byte_level(true)]),
        "smollm" => json!([{"type": "Digits", "individual_digits": true}, byte_level(true)]),
        "llama-bpe" => by_pattern(r"\p{N}{1,3}"),
        "qwen2" | "deepseek-r1-qwen" => by_pattern(r"\p{N}"),
        _ => return Err(invalid(format!("its tokenizer splits text as {splitter:?}; {REMEDY}"))),
    };
    let merges: Vec<String> = required(file, "merges")?;
    let merges: Vec<(&str, &str)> = merges.iter().filter_map(|pair| pair.split_once(' ')).collect();
    Ok(json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": byte_level(false),
        "model": {"type": "BPE", "ignore_merges": splitter == "llama-bpe", "merges": merges},
    }))
}
