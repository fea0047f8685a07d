//! Keeping a user's text from becoming special tokens, which could end a turn or forge one.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::{Chat, Tokenizer};
use crate::Result;
use crate::models::errors::{invalid, require};

/// Encloses the number of a text that has been taken out of a chat. No template has these characters.
const PLACEHOLDER: [char; 2] = ['\u{F8FE}', '\u{F8FF}'];

/// A vocabulary's special tokens, but for the one that stands for unknown text.
#[derive(Debug)]
pub(super) struct SpecialTokens {
    spellings: BTreeMap<u32, String>,
    /// Whether they are also ordinary pieces, which a text can match even when nobody looks for special tokens.
    are_pieces: bool,
}

impl SpecialTokens {
    pub(super) fn of(pipeline: &Value) -> Self {
        let model = &pipeline["model"];
        let added = pipeline["added_tokens"].as_array().into_iter().flatten();
        let is_unknown = |token: &Value| token["content"] == model["unk_token"] || token["id"] == model["unk_id"];
        let specials = added.filter(|token| token["special"] == true && !is_unknown(token));
        let spellings =
            specials.filter_map(|token| Some((token["id"].as_u64()? as u32, token["content"].as_str()?.into())));
        Self { spellings: spellings.collect(), are_pieces: model["vocab"].is_array() || model["type"] == "WordLevel" }
    }

    fn among<'a>(&'a self, ids: &'a [u32]) -> impl Iterator<Item = (u32, &'a str)> {
        ids.iter().filter_map(|id| Some((*id, self.spellings.get(id)?.as_str())))
    }
}

/// The texts that have been taken out of a chat, and replaced by placeholders.
#[derive(Default)]
struct HiddenTexts {
    texts: Vec<String>,
    numbers: HashMap<String, usize>,
}

impl HiddenTexts {
    /// A placeholder for a whole text. Equal texts get the same one, since a template may compare them.
    fn hide(&mut self, text: &str) -> String {
        if text.is_empty() {
            return String::new();
        }
        let number = *self.numbers.entry(text.into()).or_insert_with(|| {
            self.texts.push(text.into());
            self.texts.len() - 1
        });
        format!("{}{number}{}", PLACEHOLDER[0], PLACEHOLDER[1])
    }

    /// The text, with a placeholder for each special token that it spells.
    fn hide_specials(&mut self, text: &str, specials: &SpecialTokens) -> String {
        let opening = PLACEHOLDER[0].to_string();
        let mut text = text.to_owned();
        for spelling in [&opening].into_iter().chain(specials.spellings.values()) {
            if text.contains(spelling) {
                text = text.replace(spelling, &self.hide(spelling));
            }
        }
        text
    }

    fn restore(&self, text: &str) -> String {
        let mut parts = text.split(PLACEHOLDER[0]);
        let mut restored = String::from(parts.next().unwrap_or_default());
        for part in parts {
            let (number, rest) = part.split_once(PLACEHOLDER[1]).unwrap_or(("", part));
            restored.extend(number.parse().ok().and_then(|number: usize| self.texts.get(number)).map(String::as_str));
            restored += rest;
        }
        restored
    }
}

impl Tokenizer {
    /// The text, with a space put into any special token that would be matched as an ordinary piece.
    pub(super) fn as_user_text<'a>(&self, text: &'a str) -> Result<Cow<'a, str>> {
        if !(self.is_for_user_text && self.specials.are_pieces) {
            return Ok(text.into());
        }
        let mut text = Cow::from(text);
        for spelling in self.specials.spellings.values() {
            if text.contains(spelling) {
                let (first, rest) = spelling.split_at(spelling.ceil_char_boundary(1));
                text = text.replace(spelling, &format!("{first} {rest}")).into();
            }
        }
        let ids = self.bare_ids(&text, false)?;
        if let Some((_, spelling)) = self.specials.among(&ids).next() {
            return Err(invalid(format!("the text would become the special token {spelling}")));
        }
        Ok(text)
    }

    /// The tokens of a prompt, with only the template's own special ones. Those are the ones that it writes when every
    /// text of the chat is a placeholder.
    pub(super) fn user_prompt_ids(&self, chat: &Chat) -> Result<Vec<u32>> {
        let mut hidden = HiddenTexts::default();
        let outline = self.bare_ids(&self.render_prompt(&chat.map_texts(&mut |text| hidden.hide(text)))?, true)?;
        let has_only_own = |ids: &[u32]| self.specials.among(ids).eq(self.specials.among(&outline));
        let text = self.render_prompt(chat)?;
        let usual = self.bare_ids(&text, true)?;
        if has_only_own(&usual) {
            return Ok(usual);
        }

        let masked = self.render_prompt(&chat.map_texts(&mut |text| hidden.hide_specials(text, &self.specials)))?;
        let refusal = "the chat's texts change the special tokens that the template writes";
        require!(hidden.restore(&masked) == text && has_only_own(&self.bare_ids(&masked, true)?), "{refusal}");
        let mut ids = Vec::new();
        let mut rest = masked.as_str();
        for (id, spelling) in self.specials.among(&outline) {
            let (before, after) = rest.split_once(spelling).ok_or_else(|| invalid(refusal))?;
            ids.extend(self.ids(&hidden.restore(before))?);
            ids.push(id);
            rest = after;
        }
        ids.extend(self.ids(&hidden.restore(rest))?);
        Ok(ids)
    }
}
