//! A model that gives each text a row of numbers, and the batching of requests to it.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::ServerOptions;
use super::refusal::{Answer, Refusal};
use crate::models::{Encoding, Tokenizer, Tokens};
use crate::{Batcher, Batching, DType, Job, Priority, Result, Scheduler, Tensor};

/// The most texts in a request, and the most that one may have before it is cut to the model's window.
pub(super) const MAX_TEXTS: usize = 2048;
pub(super) const MAX_TOKENS: usize = 8192;
const MAX_TEXT_BYTES: usize = 128 << 10;

/// The batcher gathers *pieces* of requests: one text, or several with no more tokens than this between them.
const PIECE_TOKENS: usize = 256;
/// How many pieces of one request are in the scheduler at once, so that a large one leaves room for others.
pub(super) const PIECES_AT_ONCE: usize = 8;

type Piece = Vec<Encoding>;
type Run = dyn Fn(&Tokens) -> Result<Tensor> + Send + Sync;

/// The model on one device.
pub(super) struct Forward {
    pub width: usize,
    /// Gives `[texts, width]`.
    pub run: Box<Run>,
}

#[derive(Clone)]
pub(super) struct Encoder {
    pub pool: Scheduler<Forward>,
    batcher: Batcher<Forward, Piece, Vec<f32>>,
    /// It cuts texts to the model's window.
    pub tokenizer: Tokenizer,
    pub width: usize,
}

impl Encoder {
    pub(super) async fn on(pool: Scheduler<Forward>, tokenizer: Tokenizer, options: &ServerOptions) -> Result<Self> {
        let width = pool.run(&Job::new().name("inspecting a replica"), async |model| Ok(model.width)).await?;
        let batcher =
            pool.batcher(Batching::new(options.batch_size, options.batch_delay), |model, pieces: &[Piece]| {
                let _span = tracing::info_span!("embed", pieces = pieces.len()).entered();
                let values =
                    (model.run)(&Tokens::new(&pieces.concat(), model.device())?)?.cast(DType::F32).to_vec::<f32>()?;
                let mut rest = &values[..];
                Ok(pieces
                    .iter()
                    .filter_map(|piece| rest.split_off(..piece.len() * model.width))
                    .map(Vec::from)
                    .collect())
            })?;
        Ok(Self { pool, batcher, tokenizer, width })
    }

    /// A row for each text, end to end. The request is a job that is named by its id, and each piece a job inside that.
    pub(super) async fn rows(&self, id: &str, texts: &[Encoding], priority: Priority) -> Answer<Vec<f32>> {
        let job = Job::new().priority(priority);
        let answers = stream::iter(pieces(texts)).map(|piece| self.batcher.submit(&job, piece));
        let rows = job.clone().name(id).run(answers.buffered(PIECES_AT_ONCE).try_concat()).await?;
        if !rows.iter().all(|value| value.is_finite()) {
            let status = axum::http::StatusCode::INTERNAL_SERVER_ERROR;
            return Err(Refusal::new(
                status,
                "the model's results are not finite; its weights are damaged, or overflow its dtype",
            ));
        }
        Ok(rows)
    }
}

fn pieces(texts: &[Encoding]) -> Vec<Piece> {
    let mut pieces = Vec::<Piece>::new();
    let mut tokens = 0;
    for text in texts {
        match pieces.last_mut().filter(|_| tokens + text.ids.len() <= PIECE_TOKENS) {
            Some(piece) => piece.push(text.clone()),
            None => {
                pieces.push(vec![text.clone()]);
                tokens = 0;
            }
        }
        tokens += text.ids.len();
    }
    pieces
}

/// Refuses a text that would be slow to tokenize.
pub(super) fn check_size(text: &str) -> Result<(), String> {
    match text.len() {
        0..=MAX_TEXT_BYTES => Ok(()),
        bytes => Err(format!("has {bytes} bytes, past the limit of {MAX_TEXT_BYTES}")),
    }
}
