//! Conversations, and their tokens by a model's chat template.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::template::Template;
use super::vocabulary::special_token;
use super::{Encoding, Tokenizer};
use crate::Result;
use crate::models::errors::{invalid, require};

const MAX_MESSAGES: usize = 4096;
/// In a chat to train on, any other role may be a misspelled answer, which would not be learned.
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];

/// A conversation. It deserializes from `{"messages": [{"role": "user", "content": "Hi"}]}`, and the template then gets
/// that object's other keys too, such as `tools`.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[must_use]
pub struct Chat {
    messages: Vec<Value>,
    #[serde(flatten)]
    variables: BTreeMap<String, Value>,
}

impl Chat {
    /// A conversation with no messages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds instructions for the model.
    pub fn system(self, content: &str) -> Self {
        self.message("system", content)
    }

    /// Adds a turn of the user's.
    pub fn user(self, content: &str) -> Self {
        self.message("user", content)
    }

    /// Adds an answer of the model's.
    pub fn assistant(self, content: &str) -> Self {
        self.message("assistant", content)
    }

    fn message(mut self, role: &str, content: &str) -> Self {
        self.messages.push(message(role, content));
        self
    }

    /// The same chat, with each text changed.
    pub(super) fn map_texts(&self, change: &mut dyn FnMut(&str) -> String) -> Self {
        let messages = self.messages.iter().map(|message| map_texts(message, change)).collect();
        let variables = self.variables.iter().map(|(name, value)| (name.clone(), map_texts(value, change))).collect();
        Self { messages, variables }
    }

    /// A template would render a message that lacks these as nothing, or as its Python form.
    fn check(&self) -> Result<()> {
        let count = self.messages.len();
        require!(
            (1..=MAX_MESSAGES).contains(&count),
            "a chat must have from 1 to {MAX_MESSAGES} messages, not {count}"
        );
        for (message, number) in self.messages.iter().zip(1..) {
            require!(text_of(message, "role").is_some(), "message {number} has no \"role\"");
            let calls_tools = message.get_attr("tool_calls").is_ok_and(|calls| calls.is_true());
            let has_content = text_of(message, "content").is_some() || calls_tools;
            require!(has_content, "the \"content\" of message {number} must be a string");
        }
        Ok(())
    }
}

fn message(role: &str, content: &str) -> Value {
    Value::from_pairs([("role", role), ("content", content)])
}

/// Changes each string, but for the plain names that a template branches on: keys, roles and types.
fn map_texts(value: &Value, change: &mut dyn FnMut(&str) -> String) -> Value {
    let is_name =
        |value: &Value| value.as_str().is_some_and(|text| text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
    let members = value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::String => change(value.as_str().unwrap_or_default()).into(),
        ValueKind::Seq => members.map(|member| map_texts(&member, change)).collect::<Vec<_>>().into(),
        ValueKind::Map => Value::from_pairs(members.map(|key| {
            let member = value.get_item(&key).unwrap_or_default();
            let is_kept = matches!(key.as_str(), Some("role" | "type")) && is_name(&member);
            let member = if is_kept { member } else { map_texts(&member, change) };
            (if is_name(&key) { key } else { map_texts(&key, change) }, member)
        })),
        _ => value.clone(),
    }
}

fn text_of(message: &Value, key: &str) -> Option<String> {
    message.get_attr(key).ok()?.as_str().map(String::from)
}

fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Tokenizer {
    /// The text that asks the model for its next answer in a conversation.
    ///
    /// # Errors
    ///
    /// If the model has no chat template, or that refuses the conversation.
    pub fn render_prompt(&self, chat: &Chat) -> Result<String> {
        Renderer::new(self, chat)?.render(&chat.messages, true)
    }

    /// The tokens of that text.
    pub fn encode_prompt(&self, chat: &Chat) -> Result<Encoding> {
        let ids = if self.is_for_user_text { self.user_prompt_ids(chat) } else { self.ids(&self.render_prompt(chat)?) };
        ids.map(Encoding::from)
    }

    /// The tokens of a conversation to train on. Only the answers [count](Encoding::counted), with what ends their turns.
    ///
    /// # Errors
    ///
    /// As for [`render_prompt`](Self::render_prompt); or if the tokenizer is [for users' text](Self::for_user_text).
    pub fn encode_chat(&self, chat: &Chat) -> Result<Encoding> {
        require!(!self.is_for_user_text, "a chat to train on needs a tokenizer that is not `for_user_text`");
        let renderer = Renderer::new(self, chat)?;
        let text = renderer.render(&chat.messages, false)?;
        let ids = self.ids(&text)?;
        let limit = self.max_length().unwrap_or(usize::MAX);
        let mut counted = vec![false; ids.len()];
        for (number, message) in chat.messages.iter().enumerate() {
            let role = text_of(message, "role").unwrap_or_default();
            require!(
                ROLES.contains(&role.as_str()),
                "message {} has the role {role:?}, which is none of {ROLES:?}",
                number + 1
            );
            if role == "assistant" {
                let answer = renderer.answer(number, &text, &ids)?;
                counted[answer.clone()].fill(true);
                if answer.end >= limit {
                    break;
                }
            }
        }
        Ok(Encoding { ids, counted, ..Encoding::default() }.cut_to(limit))
    }

    /// The tokens of a prompt and its completion to train on, and then `end`. The prompt does not [count](Encoding::counted).
    pub(in crate::models) fn encode_completion(
        &self,
        prompt: &str,
        completion: &str,
        end: Option<u32>,
    ) -> Result<Encoding> {
        let mut ids = self.encode(&[prompt, completion].concat())?.ids;
        let given = common_prefix(&self.encode(prompt)?.ids, &ids);
        ids.extend(end.filter(|end| ids.last() != Some(end)));
        let counted = (0..ids.len()).map(|place| place >= given).collect();
        Ok(Encoding { ids, counted, ..Encoding::default() })
    }
}

impl Encoding {
    /// The first so many tokens.
    pub(in crate::models) fn cut_to(mut self, length: usize) -> Self {
        self.cut += self.ids.len().saturating_sub(length);
        self.ids.truncate(length);
        self.types.truncate(length);
        self.counted.truncate(length);
        self
    }
}

/// Renders parts of one conversation.
struct Renderer<'a> {
    tokenizer: &'a Tokenizer,
    chat: &'a Chat,
    template: Template,
}

impl<'a> Renderer<'a> {
    fn new(tokenizer: &'a Tokenizer, chat: &'a Chat) -> Result<Self> {
        chat.check()?;
        let templates = &tokenizer.settings["chat_template"];
        let named = |name: &str| templates.as_array()?.iter().find(|own| own["name"] == name)?["template"].as_str();
        let has_tools = chat.variables.get("tools").is_some_and(Value::is_true);
        let source = templates.as_str().or(named("tool_use").filter(|_| has_tools)).or(named("default"));
        let source =
            source.ok_or_else(|| invalid("the model has no chat template; use one that was tuned for chat"))?;
        Ok(Self { tokenizer, chat, template: Template::new(source)? })
    }

    fn render(&self, messages: &[Value], asks_for_answer: bool) -> Result<String> {
        let settings = &self.tokenizer.settings;
        let roles =
            settings.as_object().into_iter().flatten().map(|(key, _)| key).filter(|key| key.ends_with("_token"));
        let mut variables: BTreeMap<&str, Value> = [("tools", ().into()), ("documents", ().into())].into();
        variables.extend(roles.filter_map(|role| Some((role.as_str(), special_token(settings, role)?.into()))));
        variables.extend(self.chat.variables.iter().map(|(name, value)| (name.as_str(), value.clone())));
        variables.insert("messages", messages.to_vec().into());
        variables.insert("add_generation_prompt", asks_for_answer.into());
        self.template.render(Value::from_pairs(variables))
    }

    /// Where the answer that is message `number` lies among the `ids` of the whole `text`.
    fn answer(&self, number: usize, text: &str, ids: &[u32]) -> Result<Range<usize>> {
        let messages = &self.chat.messages;
        let tokens_in = |start: &str| self.tokenizer.ids(start).map(|own| common_prefix(&own, ids));
        let as_prefix = |messages, asks| self.render(messages, asks).ok().filter(|start| text.starts_with(start));
        let start = match as_prefix(&messages[..number], true) {
            Some(asking) => tokens_in(&asking)?,
            // Some templates render a turn differently when it is the last. An answer begins where changing it shows.
            None => {
                let mut changed = messages.clone();
                changed[number] = message("assistant", "\u{1}");
                let same = common_prefix(self.render(&changed, false)?.as_bytes(), text.as_bytes());
                tokens_in(&text[..text.floor_char_boundary(same)])?
            }
        };
        let end = match as_prefix(&messages[..=number], false) {
            Some(answered) => Some(tokens_in(&answered)?),
            None => {
                ids[start..].iter().position(|&id| Some(id) == self.tokenizer.end_token()).map(|last| start + last + 1)
            }
        };
        let unknown = || invalid(format!("the chat template does not show where message {} ends", number + 1));
        Ok(start..end.ok_or_else(unknown)?.max(start))
    }
}
