//! `/v1/classify`: the label that a classifier gives each text, or each pair of texts.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::catalog::{Classifier, Served, choose};
use super::encoder::{MAX_TEXTS, check_size};
use super::fields::Fields;
use super::refusal::{Answer, Refusal};
use super::routes::{Call, Service};
use crate::models::Encoding;

/// The limit for a request's texts times the model's labels.
const MAX_SCORES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of strings")]
enum Texts {
    One(String),
    Several(Vec<String>),
}

impl Texts {
    fn into_list(self, name: &str, most: usize) -> Answer<Vec<String>> {
        let texts = match self {
            Self::One(text) => vec![text],
            Self::Several(texts) => texts,
        };
        if !(1..=most).contains(&texts.len()) {
            return Err(Refusal::of(name, format!("must have 1 to {most} texts, not {}", texts.len())));
        }
        for (index, text) in texts.iter().enumerate() {
            let checked = if text.is_empty() { Err("is empty".into()) } else { check_size(text) };
            checked.map_err(|cause| Refusal::bad(format!("{name} {index} {cause}")).about(name))?;
        }
        Ok(texts)
    }
}

struct Request {
    model: usize,
    texts: Vec<Encoding>,
}

pub(super) async fn answer(service: Arc<Service>, mut call: Call) -> Answer<Response> {
    let request = call.parse(&service, 1, Request::parse).await?;
    let served = &service.catalog.classifiers[request.model];
    let call = call.readmit(&service, served.priority, 1)?;
    let id = format!("classify-{}", uuid::Uuid::new_v4().simple());
    let logits = served.model.encoder.rows(&id, &request.texts, call.priority()).await?;
    service.metrics.count_tokens(&served.name, request.tokens(), 0);
    let owner = service.clone();
    let count = logits.len();
    let write = move || Ok(request.response(&id, &owner.catalog.classifiers[request.model], &logits));
    service.admission.compute(call.priority(), count, write).await
}

impl Request {
    fn parse(service: &Service, mut fields: Fields) -> Answer<Self> {
        let name = fields.optional::<String>("model")?;
        let model = choose(&service.catalog.classifiers, name.as_deref(), "classification")?;
        let encoder = &service.catalog.classifiers[model].model.encoder;
        let most = (MAX_SCORES / encoder.width).clamp(1, MAX_TEXTS);
        let texts = fields.required::<Texts>("input")?.into_list("input", most)?;
        let seconds =
            fields.optional::<Texts>("text_pair")?.map(|texts| texts.into_list("text_pair", most)).transpose()?;
        if seconds.as_ref().is_some_and(|seconds| seconds.len() != texts.len()) {
            return Err(Refusal::of(
                "text_pair",
                format!("must have as many texts as input, which has {}", texts.len()),
            ));
        }
        fields.ignore(&["user"]);
        fields.finish()?;

        let encode = |(index, text): (usize, &String)| {
            let encoding = match &seconds {
                Some(seconds) => encoder.tokenizer.encode_pair(text, &seconds[index]),
                None => encoder.tokenizer.encode(text),
            };
            let refusal = |cause| Refusal::bad(format!("input {index} {cause}")).about("input");
            let encoding = encoding.map_err(|cause| refusal(format!("cannot be tokenized: {cause}")))?;
            if encoding.ids.is_empty() { Err(refusal("has no tokens".into())) } else { Ok(encoding) }
        };
        Ok(Self { model, texts: texts.iter().enumerate().map(encode).collect::<Answer<_>>()? })
    }

    fn tokens(&self) -> usize {
        self.texts.iter().map(|text| text.ids.len()).sum()
    }

    /// `logits` has a row for each text, end to end.
    fn response(&self, id: &str, served: &Served<Classifier>, logits: &[f32]) -> Response {
        let Classifier { labels, is_multi_label, is_regression, .. } = &served.model;
        let item = |(index, logits): (usize, &[f32])| {
            let mut item = json!({"index": index, "logits": logits, "truncated": self.texts[index].cut > 0});
            if !is_regression {
                let best =
                    (1..logits.len()).fold(0, |best, label| if logits[label] > logits[best] { label } else { best });
                item["label"] = json!(labels[best]);
                item["probs"] = json!(if *is_multi_label { sigmoid(logits) } else { softmax(logits, logits[best]) });
            }
            item
        };
        let data: Vec<Value> = logits.chunks(labels.len()).enumerate().map(item).collect();
        let usage = json!({"prompt_tokens": self.tokens(), "total_tokens": self.tokens()});
        let list =
            json!({"id": id, "object": "list", "model": served.name, "labels": labels, "data": data, "usage": usage});
        Json(list).into_response()
    }
}

fn sigmoid(logits: &[f32]) -> Vec<f32> {
    logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect()
}

fn softmax(logits: &[f32], largest: f32) -> Vec<f32> {
    let weights = logits.iter().map(|logit| (logit - largest).exp());
    let total: f32 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}
