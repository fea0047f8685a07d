//! The requests of `/v1/chat/completions` and `/v1/completions`, with the parameters and defaults of OpenAI's API.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::catalog::{Served, Writer, choose};
use super::fields::{Fields, Input, Inputs};
use super::refusal::{Answer, Refusal};
use super::routes::Service;
use crate::Priority;
use crate::models::{Chat, Detokenizer, GenerationOptions};

/// The most choices in a request, over all its prompts.
pub(super) const MAX_CHOICES: usize = 128;
const MAX_STOP_STRINGS: usize = 16;
const MAX_BIASES: usize = 1024;
/// What a completion adds, unless the request says.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    Completions,
}

pub(super) struct Prompt {
    pub ids: Vec<u32>,
    /// What its choices start with.
    pub echo: String,
    pub options: GenerationOptions,
}

/// A request that has been checked and cut into tokens.
pub(super) struct Request {
    pub model: usize,
    pub prompts: Vec<Prompt>,
    /// For each prompt.
    pub choices: usize,
    pub is_streamed: bool,
    pub streams_usage: bool,
    /// What its `service_tier` asks for.
    pub priority: Option<Priority>,
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

impl Request {
    pub(super) fn parse(api: Api, service: &Service, mut fields: Fields) -> Answer<Self> {
        let model = choose(&service.catalog.writers, fields.optional::<String>("model")?.as_deref(), "generation")?;
        let served = &service.catalog.writers[model];
        let options = sampling(&mut fields, served)?;
        let choices = fields.number("n", 1..=MAX_CHOICES)?.unwrap_or(1);
        let is_streamed = fields.flag("stream")?;
        let streams_usage = streams_usage(&mut fields, is_streamed)?;
        let priority = match fields.optional::<String>("service_tier")?.as_deref() {
            None | Some("auto") => None,
            Some("flex") => Some(Priority::Low),
            Some("default" | "scale") => Some(Priority::Normal),
            Some("priority" | "fast") => Some(Priority::High),
            Some(_) => return Err(Refusal::of("service_tier", "must be auto, flex, default or priority")),
        };
        fields.ignore(&["user", "safety_identifier", "prompt_cache_key", "metadata"]);
        fields.off("logprobs", &[json!(false)]);
        let prompts = match api {
            Api::Chat => vec![chat_prompt(fields, served, options)?],
            Api::Completions => text_prompts(fields, served, options, choices, service.options.accept_token_ids)?,
        };
        Ok(Self { model, prompts, choices, is_streamed, streams_usage, priority })
    }
}

/// The model's own options, with those of the request in their place.
fn sampling(fields: &mut Fields, served: &Served<Writer>) -> Answer<GenerationOptions> {
    let mut options = served.model.defaults.clone();
    options.temperature = fields.number("temperature", 0.0..=2.0)?.unwrap_or(options.temperature);
    options.top_p = fields.number("top_p", 0.0..=1.0)?.unwrap_or(options.top_p);
    options.min_p = fields.number("min_p", 0.0..=1.0)?.unwrap_or(options.min_p);
    options.top_k = fields.number("top_k", -1i64..)?.map_or(options.top_k, |count| count.max(0) as usize);
    options.frequency_penalty = fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    options.presence_penalty = fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0);
    options.repetition_penalty =
        fields.number("repetition_penalty", 0.01..=100.0)?.unwrap_or(options.repetition_penalty);
    options.min_tokens = fields.optional("min_tokens")?.unwrap_or(options.min_tokens);
    options.seed =
        fields.optional::<i128>("seed")?.map_or_else(|| uuid::Uuid::new_v4().as_u64_pair().1, |seed| seed as u64);
    if fields.flag("ignore_eos")? {
        options.end_tokens.clear();
    }
    let stops = match fields.optional("stop")? {
        Some(Stop::One(stop)) => vec![stop],
        Some(Stop::Several(stops)) => stops,
        None => Vec::new(),
    };
    if stops.len() > MAX_STOP_STRINGS {
        return Err(Refusal::of("stop", format!("may have at most {MAX_STOP_STRINGS} strings")));
    }
    Detokenizer::new(served.model.generator.tokenizer(), &stops).map_err(|cause| Refusal::of("stop", cause))?;
    options.stop.extend(stops);
    let biases: BTreeMap<u32, f32> = fields.optional("logit_bias")?.unwrap_or_default();
    let is_possible = |(&id, bias): (&u32, &f32)| (id as usize) < served.vocabulary && bias.abs() <= 100.0;
    if biases.len() > MAX_BIASES || !biases.iter().all(is_possible) {
        let limits = format!(
            "may give at most {MAX_BIASES} of the model's {} tokens a bias from -100 to 100",
            served.vocabulary
        );
        return Err(Refusal::of("logit_bias", limits));
    }
    options.token_biases = biases.into_iter().collect();
    Ok(options)
}

fn streams_usage(fields: &mut Fields, is_streamed: bool) -> Answer<bool> {
    let Some(value) = fields.optional("stream_options")? else { return Ok(false) };
    if !is_streamed {
        return Err(Refusal::of("stream_options", "is allowed only when stream is true"));
    }
    let mut options = Fields::within("stream_options", value)?;
    let streams_usage = options.flag("include_usage")?;
    options.off("include_obfuscation", &[json!(false)]);
    options.finish().map(|()| streams_usage)
}

fn chat_prompt(mut fields: Fields, served: &Served<Writer>, options: GenerationOptions) -> Answer<Prompt> {
    let older = fields.number("max_tokens", 1..)?;
    let asked = fields.number("max_completion_tokens", 1..)?.or(older);
    let messages: Vec<Value> = fields.required("messages")?;
    fields.off("store", &[json!(false)]);
    fields.off("top_logprobs", &[json!(0)]);
    fields.off("response_format", &[json!({"type": "text"})]);
    fields.off("modalities", &[json!(["text"])]);
    fields.off("tools", &[json!([])]);
    fields.off("tool_choice", &[json!("none"), json!("auto")]);
    fields.off("parallel_tool_calls", &[json!(false), json!(true)]);
    fields.finish()?;
    let messages = messages
        .into_iter()
        .enumerate()
        .map(|(index, value)| message(Fields::within(&format!("messages[{index}]"), value)?));
    let chat = json!({"messages": messages.collect::<Answer<Vec<_>>>()?});
    let chat: Chat = serde_json::from_value(chat).map_err(|cause| Refusal::of("messages", cause))?;
    let tokenizer = served.model.generator.tokenizer();
    let ids = tokenizer.encode_prompt(&chat).map_err(|cause| Refusal::of("messages", cause))?.ids;
    let options = with_length(options, asked, ids.len(), served, "messages")?;
    Ok(Prompt { ids, echo: String::new(), options })
}

/// A message as a chat template takes it.
fn message(mut fields: Fields) -> Answer<Value> {
    let role = match fields.required::<String>("role")?.as_str() {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        other => {
            return Err(Refusal::of(
                &fields.path_of("role"),
                format!("{other:?} is not supported; use system, developer, user or assistant"),
            ));
        }
    };
    let path = fields.path_of("content");
    let content = fields.optional::<Value>("content")?;
    let name = fields.optional::<String>("name")?;
    // A client sends an earlier answer back with the empty fields that it came with.
    fields.off("tool_calls", &[json!([])]);
    fields.off("annotations", &[json!([])]);
    fields.finish()?;
    let text_of = |(index, part)| {
        let mut part = Fields::within(&format!("{path}[{index}]"), part)?;
        let kind: String = part.required("type")?;
        if kind != "text" {
            return Err(Refusal::of(&part.path_of("type"), format!("{kind:?} is not supported; only text is")));
        }
        let text: String = part.required("text")?;
        part.finish().map(|()| text)
    };
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.into_iter().enumerate().map(text_of).collect::<Answer<Vec<_>>>()?.join("\n"),
        _ => return Err(Refusal::of(&path, "must be a string or a list of parts")),
    };
    Ok(match name {
        Some(name) => json!({"role": role, "content": content, "name": name}),
        None => json!({"role": role, "content": content}),
    })
}

fn text_prompts(
    mut fields: Fields,
    served: &Served<Writer>,
    mut options: GenerationOptions,
    choices: usize,
    accept_token_ids: bool,
) -> Answer<Vec<Prompt>> {
    let asked = fields.optional("max_tokens")?;
    options.max_tokens = Some(COMPLETION_TOKENS);
    let inputs = fields.required::<Inputs>("prompt")?.into_list("prompt", MAX_CHOICES / choices, accept_token_ids)?;
    let echoes = fields.flag("echo")?;
    fields.off("best_of", &[json!(choices)]);
    fields.off("suffix", &[json!("")]);
    fields.finish()?;
    let tokenizer = served.model.generator.tokenizer();
    let prompt = |input| {
        let tokens = match input {
            Input::Text(text) => tokenizer.encode(&text).map(|encoding| (encoding.ids, text)),
            Input::Tokens(ids) if echoes => tokenizer.decode(&ids).map(|text| (ids, text)),
            Input::Tokens(ids) => Ok((ids, String::new())),
        };
        let (ids, text) = tokens.map_err(|cause| Refusal::of("prompt", cause))?;
        let options = with_length(options.clone(), asked, ids.len(), served, "prompt")?;
        Ok(Prompt { ids, echo: if echoes { text } else { String::new() }, options })
    };
    inputs.into_iter().map(prompt).collect()
}

/// A length that was `asked` for must fit in the context. A default one is shortened to fit.
fn with_length(
    mut options: GenerationOptions,
    asked: Option<usize>,
    prompt: usize,
    served: &Served<Writer>,
    param: &str,
) -> Answer<GenerationOptions> {
    let context = served.model.generator.context();
    if prompt == 0 {
        return Err(Refusal::of(param, "has no tokens"));
    }
    let added = asked.unwrap_or(1);
    if prompt.saturating_add(added) > context {
        let message = format!(
            "this model's maximum context length is {context} tokens, but the request has {prompt} and asks for {added} more"
        );
        return Err(Refusal::bad(message).about(param).code("context_length_exceeded"));
    }
    options.max_tokens = asked.or(options.max_tokens.map(|usual| usual.min(context - prompt)));
    Ok(options)
}
