//! Reads the parameters of a request. Each is taken out as it is used, so that whatever is left can be refused by name.

use std::fmt::Debug;
use std::ops::RangeBounds;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::refusal::{Answer, Refusal};

pub(super) struct Fields {
    values: Map<String, Value>,
    /// What the names start with in messages, such as `messages[2].`.
    path: String,
}

impl Fields {
    /// The body is UTF-8, or UTF-16 with a byte order mark.
    pub(super) fn parse(body: &[u8]) -> Answer<Self> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(body);
        if is_malformed {
            return Err(Refusal::bad("the body is not UTF-8"));
        }
        let values = serde_json::from_str(&text)
            .map_err(|cause| Refusal::bad(format!("the body is not a JSON object: {cause}")))?;
        Ok(Self { values, path: String::new() })
    }

    /// An object within a request, at this path.
    pub(super) fn within(path: &str, value: Value) -> Answer<Self> {
        match value {
            Value::Object(values) => Ok(Self { values, path: format!("{path}.") }),
            _ => Err(Refusal::of(path, "must be an object")),
        }
    }

    pub(super) fn path_of(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }

    /// A parameter that is null counts as absent.
    pub(super) fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Answer<Option<T>> {
        let value = self.values.remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| Refusal::of(&self.path_of(name), cause))
    }

    pub(super) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Answer<T> {
        self.optional(name)?
            .ok_or_else(|| Refusal::of(&self.path_of(name), "is missing").code("missing_required_parameter"))
    }

    pub(super) fn flag(&mut self, name: &str) -> Answer<bool> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    pub(super) fn number<T: DeserializeOwned + PartialOrd + Debug>(
        &mut self,
        name: &str,
        range: impl RangeBounds<T> + Debug,
    ) -> Answer<Option<T>> {
        match self.optional(name)? {
            Some(value) if !range.contains(&value) => {
                Err(Refusal::of(&self.path_of(name), format!("{value:?} is not in the range {range:?}")))
            }
            value => Ok(value),
        }
    }

    /// Takes a parameter that is not implemented, if it has a value that asks for nothing.
    pub(super) fn off(&mut self, name: &str, harmless: &[Value]) {
        if self.values.get(name).is_some_and(|value| harmless.contains(value)) {
            self.values.remove(name);
        }
    }

    /// Takes parameters that change no answer, such as who the user is.
    pub(super) fn ignore(&mut self, names: &[&str]) {
        self.values.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Refuses any parameter that has not been taken.
    pub(super) fn finish(self) -> Answer<()> {
        let left = self.values.iter().find(|(_, value)| !value.is_null());
        left.map_or(Ok(()), |(name, _)| Err(Refusal::unsupported(&self.path_of(name))))
    }
}

/// The `input` of embeddings, or the `prompt` of completions.
#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "must be a string, a list of token ids, or a list of either")]
pub(super) enum Inputs {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

pub(super) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Inputs {
    /// From 1 to `most` inputs, of the parameter with this name.
    pub(super) fn into_list(self, name: &str, most: usize, accept_token_ids: bool) -> Answer<Vec<Input>> {
        let list = match self {
            Self::Text(text) => vec![Input::Text(text)],
            Self::Texts(texts) => texts.into_iter().map(Input::Text).collect(),
            Self::Tokens(_) | Self::TokenLists(_) if !accept_token_ids => return Err(Refusal::token_ids(name)),
            Self::Tokens(ids) => vec![Input::Tokens(ids)],
            Self::TokenLists(lists) => lists.into_iter().map(Input::Tokens).collect(),
        };
        match list.len() {
            count if (1..=most).contains(&count) => Ok(list),
            count => Err(Refusal::of(name, format!("must have 1 to {most} texts, not {count}"))),
        }
    }
}
