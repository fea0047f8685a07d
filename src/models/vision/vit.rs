//! The vision transformer.

use crate::models::Config;
use crate::models::config::{MAX_SIZE, checked_size};
use crate::models::errors::require;
use crate::models::layers::{
    Activation, BlockNames, BlockSettings, Context, Layout, Named, Norm, NormKind, Stack, flat_module,
};
use crate::nn::{Conv2d, Dropout, Param};
use crate::{ConvOptions, DType, Device, Result, Tensor};

const BLOCK: BlockNames = BlockNames {
    stack: "layers",
    attention_norm: "layernorm_before",
    query: "attention.q_proj",
    key_and_value: Some(["attention.k_proj", "attention.v_proj"]),
    head_norms: None,
    output: "attention.o_proj",
    mlp_norm: "layernorm_after",
    gate: None,
    up: "mlp.fc1",
    down: "mlp.fc2",
};

pub(super) struct Settings {
    channels: usize,
    image: [usize; 2],
    patch: [usize; 2],
    /// The patches, and the token that stands for the class.
    tokens: usize,
    blocks: Vec<BlockSettings>,
}

/// A setting that is one number for both, or a height and a width.
fn height_and_width(config: &Config, key: &str) -> Result<[usize; 2]> {
    let [height, width] = if config.json[key].is_array() { config.get(key)? } else { [config.get(key)?; 2] };
    Ok([checked_size(key, height)?, checked_size(key, width)?])
}

impl Settings {
    pub(super) fn read(config: &Config) -> Result<Self> {
        let sizes =
            [config.size("hidden_size")?, config.size("intermediate_size")?, config.size("num_attention_heads")?];
        let norm = NormKind::Layer(config.fraction("layer_norm_eps")?);
        let dropout = config.dropout("hidden_dropout_prob")?;
        let block = BlockSettings {
            norms_first: true,
            has_qkv_bias: config.flag("qkv_bias")?,
            attention_dropout: config.dropout("attention_probs_dropout_prob")?,
            output_dropout: dropout,
            mlp_dropout: dropout,
            ..BlockSettings::plain(&BLOCK, sizes, norm, Activation::read(config, "hidden_act")?)?
        };
        config.refuse_unless("head_dim", &[block.head_width.into()])?;
        let image = height_and_width(config, "image_size")?;
        let patch = height_and_width(config, "patch_size")?;
        let patches = (image[0] / patch[0]) * (image[1] / patch[1]);
        require!((1..MAX_SIZE).contains(&patches), "image_size and patch_size give {patches} patches");
        let blocks = vec![block; config.layers("num_hidden_layers")?];
        Ok(Self { channels: config.size("num_channels")?, image, patch, tokens: patches + 1, blocks })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Vit {
    class_token: Named<Param>,
    positions: Named<Param>,
    patches: Named<Conv2d>,
    dropout: Dropout,
    pub stack: Stack,
    norm: Named<Norm>,
    image: [usize; 2],
}

flat_module!(Vit { class_token, positions, patches, dropout, stack, norm });

impl Vit {
    pub(super) fn new(config: &Config, device: Device) -> Result<Self> {
        let Settings { channels, image, patch, tokens, blocks } = Settings::read(config)?;
        let width = blocks[0].width;
        let vectors = |name, count| Named::new(name, Param::new(Tensor::zeros([1, count, width], DType::F32, device)));
        let patches = Conv2d::new(channels, width, patch, ConvOptions::default().stride(patch), device);
        Ok(Self {
            class_token: vectors("embeddings.cls_token", 1),
            positions: vectors("embeddings.position_embeddings", tokens),
            patches: Named::new("embeddings.patch_embeddings.projection", patches),
            dropout: Dropout::new(blocks[0].mlp_dropout),
            stack: Stack::new(&blocks, device),
            norm: Named::new("layernorm", Norm::new(blocks[0].norm, width, device)),
            image,
        })
    }

    pub(super) fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let [rows, _, height, width] = images.dims()?;
        require!(
            [height, width] == self.image,
            "the model takes images of {:?}, not of {:?}",
            self.image,
            [height, width]
        );
        let [_, tokens, features] = self.positions.dims()?;
        let patches = self.patches.forward(images).flatten(2, 3).transpose(1, 2);
        let x = Tensor::cat(&[self.class_token.expand([rows, 1, features]), patches], 1) + &*self.positions;
        let context = Context::bidirectional(Layout::dense(rows, tokens), None, images.device());
        Ok(self.norm.forward(&self.stack.forward_firsts(self.dropout.forward(&x), &context)))
    }
}
