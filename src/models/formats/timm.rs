//! The settings and the names of timm's plain ResNets, as those of transformers.

use serde_json::{Value, json};

use crate::Result;
use crate::models::Config;
use crate::models::config::{refuse_unless, setting};
use crate::models::errors::invalid;

pub(in crate::models) fn is_timm(json: &Value) -> bool {
    json["architecture"].is_string() && json["pretrained_cfg"].is_object()
}

pub(in crate::models) fn config(json: &Value) -> Result<Config> {
    let (layer_type, depths) = match setting::<String>(json, "architecture")?.as_str() {
        "resnet18" => ("basic", [2, 2, 2, 2]),
        "resnet34" => ("basic", [3, 4, 6, 3]),
        "resnet50" => ("bottleneck", [3, 4, 6, 3]),
        "resnet101" => ("bottleneck", [3, 4, 23, 3]),
        "resnet152" => ("bottleneck", [3, 8, 36, 3]),
        other => {
            return Err(invalid(format!("timm's {other:?} is not supported; there are resnet18, 34, 50, 101 and 152")));
        }
    };
    refuse_unless(json, "model_args", &[json!({})])?;
    refuse_unless(json, "global_pool", &[json!("avg")])?;
    let width = if layer_type == "basic" { 64 } else { 256 };
    let classes: usize = setting(json, "num_classes")?;
    let config = Config::new(json!({
        "model_type": "resnet",
        "architectures": [if classes > 0 { "ResNetForImageClassification" } else { "ResNetModel" }],
        "layer_type": layer_type,
        "depths": depths,
        "hidden_sizes": [width, 2 * width, 4 * width, 8 * width],
        "num_labels": classes,
    }))?;
    setting::<Option<Vec<String>>>(json, "label_names")?
        .map_or(Ok(config.clone()), |labels| config.with_labels(&labels))
}

/// The contents of a `preprocessor_config.json`.
pub(in crate::models) fn preprocessing(json: &Value) -> Result<Value> {
    let own = &json["pretrained_cfg"];
    refuse_unless(own, "crop_mode", &[json!("center")])?;
    refuse_unless(own, "interpolation", &[json!("bilinear"), json!("bicubic")])?;
    Ok(json!({
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": own["input_size"][1]},
        "crop_pct": own["crop_pct"],
        "resample": if own["interpolation"] == "bilinear" { 2 } else { 3 },
        "image_mean": own["mean"],
        "image_std": own["std"],
    }))
}

/// A name that is not a ResNet's stays as it is, and is then reported as unexpected.
pub(super) fn own_name(stored: &str) -> String {
    let numbered = |part: &str, start| part.strip_prefix(start)?.parse::<usize>().ok()?.checked_sub(1);
    let renamed = || match *stored.split('.').collect::<Vec<_>>() {
        ["fc", last] => Some(format!("classifier.1.{last}")),
        ["conv1", last] => Some(format!("embedder.embedder.convolution.{last}")),
        ["bn1", last] => Some(format!("embedder.embedder.normalization.{last}")),
        [stage, block, ref layer @ .., last] => {
            let layer = match *layer {
                ["downsample", "0"] => "shortcut.convolution".into(),
                ["downsample", "1"] => "shortcut.normalization".into(),
                [conv] if conv.starts_with("conv") => format!("layer.{}.convolution", numbered(conv, "conv")?),
                [norm] => format!("layer.{}.normalization", numbered(norm, "bn")?),
                _ => return None,
            };
            Some(format!("encoder.stages.{}.layers.{block}.{layer}.{last}", numbered(stage, "layer")?))
        }
        _ => None,
    };
    renamed().unwrap_or_else(|| stored.into())
}
