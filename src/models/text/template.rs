//! Rendering a chat template as transformers' Jinja does.

use std::fmt::Write;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::Result;
use crate::models::errors::invalid;

/// A template comes with a model, so its work is bounded. Real ones take about a hundred of these for each message.
const MAX_INSTRUCTIONS: u64 = 50_000_000;
const MAX_INDENT: usize = 64;

pub(super) struct Template(Environment<'static>);

fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

impl Template {
    pub(super) fn new(source: &str) -> Result<Self> {
        let compile = || -> Result<Self, Error> {
            let mut jinja = Environment::new();
            jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
            jinja.set_fuel(Some(MAX_INSTRUCTIONS));
            jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
            jinja.add_filter("tojson", to_json);
            jinja.add_function("raise_exception", |message: String| Err::<Value, _>(refusal(message)));
            jinja.add_function("strftime_now", now);
            jinja.add_template_owned("chat_template", without_generation_tags(source))?;
            Ok(Self(jinja))
        };
        compile().map_err(|cause| invalid(format!("the model's chat template cannot be read: {cause}")))
    }

    pub(super) fn render(&self, variables: Value) -> Result<String> {
        let text = self.0.get_template("chat_template").and_then(|template| template.render(variables));
        text.map_err(|cause| invalid(format!("the model's chat template refuses the chat: {cause}")))
    }
}

/// transformers has the tags `generation` and `endgeneration` around answers. They render what they enclose.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split("%}").next().unwrap_or_default();
        match tag.trim_matches(['-', '+']).trim() {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

fn now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| refusal(format!("{format:?} is no date format")))?;
    Ok(text)
}

/// JSON on one line, with the spaces that Python puts in.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}

/// Unlike Jinja's own filter, transformers' escapes nothing for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(refusal("tojson(ensure_ascii=true) is not supported"));
    }
    let indent = options.get::<Option<usize>>("indent")?.map(|width| vec![b' '; width.min(MAX_INDENT)]);
    options.assert_all_used()?;
    let mut bytes = Vec::new();
    let written = match &indent {
        Some(indent) => {
            value.serialize(&mut Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(|cause| refusal(cause.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
