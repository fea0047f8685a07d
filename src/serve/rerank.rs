//! `/v1/rerank`, in the shape of Cohere's API.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::catalog::choose;
use super::encoder::{MAX_TEXTS, check_size};
use super::fields::Fields;
use super::refusal::{Answer, Refusal};
use super::routes::{Call, Service};
use crate::models::Encoding;

/// The query is tokenized again with each document. It may have so many bytes, and so many when multiplied by their number.
const MAX_QUERY_BYTES: usize = 16 << 10;
const MAX_REPEATED_BYTES: usize = 2 << 20;

struct Request {
    model: usize,
    /// The query with each document.
    pairs: Vec<Encoding>,
    /// Their texts, if they are to be returned.
    documents: Option<Vec<String>>,
    top_n: usize,
}

pub(super) async fn answer(service: Arc<Service>, mut call: Call) -> Answer<Response> {
    let request = call.parse(&service, MAX_TEXTS, Request::parse).await?;
    let served = &service.catalog.rankers[request.model];
    let call = call.readmit(&service, served.priority, 1)?;
    let id = uuid::Uuid::new_v4().to_string();
    let logits = served.model.rows(&id, &request.pairs, call.priority()).await?;
    let tokens: usize = request.pairs.iter().map(|pair| pair.ids.len()).sum();
    service.metrics.count_tokens(&served.name, tokens, 0);

    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let result = |index: usize| {
        let logit = f64::from(logits[index]);
        let score = 1.0 / (1.0 + (-logit).exp());
        let mut result = json!({"index": index, "relevance_score": score, "logit": logit, "truncated": request.pairs[index].cut > 0});
        if let Some(documents) = &request.documents {
            result["document"] = json!({"text": documents[index]});
        }
        result
    };
    let results: Vec<Value> = order.into_iter().take(request.top_n).map(result).collect();
    let meta = json!({"tokens": {"input_tokens": tokens, "output_tokens": 0}});
    Ok(Json(json!({"id": id, "model": served.name, "results": results, "meta": meta})).into_response())
}

impl Request {
    fn parse(service: &Service, mut fields: Fields) -> Answer<Self> {
        let model = choose(&service.catalog.rankers, fields.optional::<String>("model")?.as_deref(), "reranking")?;
        let query: String = fields.required("query")?;
        if !(1..=MAX_QUERY_BYTES).contains(&query.len()) {
            return Err(Refusal::of("query", format!("must have 1 to {MAX_QUERY_BYTES} bytes, not {}", query.len())));
        }
        let documents: Vec<Value> = fields.required("documents")?;
        if !(1..=MAX_TEXTS).contains(&documents.len()) {
            return Err(Refusal::of("documents", format!("must have 1 to {MAX_TEXTS} texts, not {}", documents.len())));
        }
        if query.len() * documents.len() > MAX_REPEATED_BYTES {
            return Err(Refusal::of(
                "query",
                format!("its bytes times the number of documents pass the limit of {MAX_REPEATED_BYTES}"),
            ));
        }
        let tokenizer = &service.catalog.rankers[model].model.tokenizer;
        // A pair is cut to the model's window anyway.
        fields.number("max_tokens_per_doc", tokenizer.max_length().unwrap_or(usize::MAX)..)?;
        let top_n = fields.number("top_n", 1..)?.unwrap_or(usize::MAX);
        let returns_documents = fields.flag("return_documents")?;
        fields.off("rank_fields", &[json!(["text"])]);
        fields.off("max_chunks_per_doc", &[json!(1)]);
        fields.finish()?;

        let mut texts = Vec::new();
        let mut pairs = Vec::new();
        for (index, document) in documents.into_iter().enumerate() {
            let path = format!("documents[{index}]");
            // As in Cohere's API, an object's other fields are not ranked.
            let text = match document {
                Value::String(text) => text,
                other => Fields::within(&path, other)?.required("text")?,
            };
            check_size(&text).map_err(|cause| Refusal::of(&path, cause))?;
            pairs.push(tokenizer.encode_pair(&query, &text).map_err(|cause| Refusal::of(&path, cause))?);
            texts.push(text);
        }
        Ok(Self { model, pairs, documents: returns_documents.then_some(texts), top_n })
    }
}
