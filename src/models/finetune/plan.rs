//! All that comes before training: the task, the data, the head and the model.

use super::data::{Data, Reader, listed};
use super::report::note;
use super::trained::Trained;
use super::{FineTune, Task};
use crate::models::errors::require;
use crate::models::family::Family;
use crate::models::{Pretrained, formats, lora};
use crate::nn::{Module, Param};
use crate::train::Partition;
use crate::{DType, Result};

/// The rows of a language model's data are this long at most, unless the run says otherwise.
const USUAL_CONTEXT: usize = 1024;

pub(super) struct Plan {
    pub model: Trained,
    /// Tells the weights that the run starts from, and its adapter, from any others.
    pub identity: String,
    pub data: Data,
    pub validation: Option<Data>,
}

/// Refuses what the model's settings alone rule out.
pub(super) fn check(run: &FineTune, pretrained: &Pretrained) -> Result<()> {
    let config = pretrained.config();
    let model_type = config.model_type();
    let models_language = run.task == Some(Task::LanguageModeling);
    require!(
        !models_language || config.family.is_decoder(),
        "--task lm needs a model that continues a text, and {model_type} is not one"
    );
    require!(
        run.lora.is_none() || config.family != Family::ResNet,
        "LoRA adapts transformer blocks, and resnet has none"
    );
    let has_text_flags = run.text_column.is_some() || run.plain_text || !run.quoting;
    let has_label_flags = run.label_column.is_some() || run.pair_column.is_some();
    require!(
        !(config.family.is_vision() && (has_text_flags || has_label_flags)),
        "a folder of images has no columns to name"
    );
    require!(
        !(models_language && (has_label_flags || run.new_head)),
        "--task lm has no labels, pairs or new head; to learn answers, pass --prompt-column and --completion-column"
    );
    if run.names_completions() {
        require!(
            config.family.is_decoder(),
            "prompts and completions need a model that continues a text, and {model_type} is not one"
        );
        let classifies = has_label_flags || run.new_head || run.task == Some(Task::Classification);
        require!(
            !classifies && run.text_column.is_none() && !run.plain_text,
            "--prompt-column and --completion-column cannot be combined with the flags for texts, labels or plain text"
        );
    }
    require!(!run.augment || config.family.is_vision(), "--augment is for images, and {model_type} is a model of text");
    require!(
        !run.freeze_batch_norm || config.family == Family::ResNet,
        "--freeze-batch-norm is for resnet; {model_type} has no batch norm"
    );
    if let Some(context) = run.context {
        let limit = config.context().unwrap_or(0);
        require!(!config.family.is_vision(), "--context is for text, and {model_type} is a model of images");
        require!(context <= limit, "--context {context} is past the model's {limit} positions");
    }
    if run.lora.is_none() || run.merge { formats::check_savable(config) } else { Ok(()) }
}

impl Plan {
    pub(super) fn new(run: &FineTune, mut pretrained: Pretrained) -> Result<Self> {
        let context = run.context.unwrap_or(pretrained.config().context().unwrap_or(0).min(USUAL_CONTEXT));
        let reader = Reader::new(run, &pretrained, context)?;
        let mut data = reader.read(&run.data)?;
        let mut validation = (!run.validation.is_empty()).then(|| reader.read(&run.validation)).transpose()?;
        if reader.task == Task::Classification {
            let takes_ids;
            (pretrained, takes_ids) = with_head(run, pretrained, &data)?;
            let labels = pretrained.config().labels()?;
            data.match_labels(&labels, takes_ids)?;
            if let Some(validation) = &mut validation {
                validation.match_labels(&labels, takes_ids)?;
            }
            if let Some(doubt) = data.labels.doubt(&labels, pretrained.config().family.is_vision()) {
                note(run, &doubt);
            }
        }
        let (model, checksum) = load(run, pretrained, reader.task)?;
        let mut identity = format!("weights with checksum {checksum:08x}");
        identity.extend(run.quantize.map(|scheme| format!(" as {scheme}")));
        let adapter = model.model().settings().lora.as_ref();
        identity.extend(adapter.map(|lora| format!(" under LoRA of rank {} and alpha {}", lora.rank, lora.alpha)));
        Ok(Self { model, identity, data, validation })
    }
}

/// Keeps the model's head if it fits the data's labels, and otherwise gives it a new one. Also returns whether the outputs
/// still have the model's own names, so that their numbers mean something to the user.
fn with_head(run: &FineTune, pretrained: Pretrained, data: &Data) -> Result<(Pretrained, bool)> {
    let config = pretrained.config().clone();
    if !run.new_head && pretrained.has_classifier()? {
        let own = config.labels()?;
        if let Some(labels) = data.labels.for_kept_head(&own, config.family.is_vision())? {
            let single = "single_label_classification";
            let problem = config.json["problem_type"].as_str().unwrap_or(single);
            let fits = labels.len() == 1 || problem == single;
            require!(fits, "the model's head is for {problem}, and a row has one label here; pass --new-head");
            let is_renamed = labels != own;
            return Ok((
                if is_renamed { pretrained.with_config(config.with_labels(&labels)?) } else { pretrained },
                !is_renamed,
            ));
        }
    }
    if !run.new_head && !config.family.is_vision() {
        data.labels.refuse_doubtful_classes()?;
    }
    let labels = data.labels.for_new_head()?;
    let outputs = data.labels.reason_for_one_output().unwrap_or_else(|| format!("for {}", listed(&labels)));
    note(run, &format!("the model gets a new head {outputs}"));
    Ok((pretrained.new_head(&labels)?, false))
}

fn load(run: &FineTune, mut pretrained: Pretrained, task: Task) -> Result<(Trained, u32)> {
    if !run.dropout {
        pretrained = pretrained.clone().with_config(pretrained.config().clone().without_dropout());
    }
    if run.lora.is_none() {
        pretrained = pretrained.dequantize();
    } else if !run.merge {
        // Frozen weights need no copy in `f32`.
        pretrained = pretrained.dtype(run.dtype);
    }
    if let Some(scheme) = run.quantize {
        pretrained = pretrained.quantize(scheme)?;
    }
    if run.partition != Partition::None {
        pretrained = pretrained.lazy();
    }
    let config = pretrained.config().clone();
    let device = run.devices[0];
    crate::seed(run.seed);
    let (mut model, checksum) = match task {
        Task::LanguageModeling => {
            pretrained.load_language_model(device).map(|(model, sum)| (Trained::Language(model), sum))
        }
        _ if config.family.is_vision() => {
            pretrained.load_weights(&config, device).map(|(model, sum)| (Trained::Images(model), sum))
        }
        _ => pretrained.load_weights(&config, device).map(|(model, sum)| (Trained::Texts(model), sum)),
    }?;

    match (&run.lora, model.model().settings().lora.clone()) {
        (None, _) if run.partition == Partition::None => lora::merge(model.model_mut()),
        (None, _) => lora::merge_lazily(model.model_mut()),
        (Some(asked), None) => lora::add(model.model_mut(), asked)?,
        (Some(asked), Some(own)) => {
            let is_same = asked.rank == own.rank
                && asked.targets.is_empty()
                && [own.alpha, 2.0 * own.rank as f64].contains(&asked.alpha);
            require!(
                is_same,
                "the model is an adapter, which goes on with its own settings; pass just --lora {}",
                own.rank
            );
        }
    }
    for (_, param) in model.parameters_mut() {
        if !param.is_frozen() && param.dtype() != DType::F32 {
            *param = Param::new(param.cast(DType::F32));
        }
    }
    if run.partition == Partition::All && model.parameters().iter().any(|(_, param)| param.scheme().is_some()) {
        note(run, "quantized weights are not partitioned: every device has all of them");
    }
    *model.model_mut().recomputes() = run.recompute;
    if !run.freeze_batch_norm {
        model.train();
    }
    Ok((model, checksum))
}
