//! A ResNet or a ViT with the head that classifies an image.

use super::resnet::ResNet;
use super::vit::Vit;
use crate::models::errors::require;
use crate::models::family::Family;
use crate::models::layers::{Named, Stack, flat_module};
use crate::models::model::{Architecture, Head, classifier_loss};
use crate::models::{Config, Model};
use crate::nn::Linear;
use crate::{Device, Result, Tensor};

/// A model that gives an image a score for each of its [labels](Config::labels).
///
/// ```no_run
/// use consort::Device;
/// use consort::models::{ImageClassifier, Pretrained};
///
/// let pretrained = Pretrained::find("microsoft/resnet-18")?;
/// let model: ImageClassifier = pretrained.load(Device::default())?;
/// let image = pretrained.image_processor()?.open("cat.jpg", Device::default())?;
/// let best: i64 = model.logits(&image.unsqueeze(0))?.argmax(1).item()?;
/// println!("{}", pretrained.config().labels()?[best as usize]);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ImageClassifier {
    backbone: Backbone,
    output: Named<Linear>,
    config: Config,
}

flat_module!(ImageClassifier { backbone, output });

#[derive(Clone, Debug)]
enum Backbone {
    ResNet(Box<ResNet>),
    Vit(Box<Vit>),
}

flat_module!(Backbone: ResNet | Vit);

impl ImageClassifier {
    /// From floats `[rows, channels, height, width]` to what the head gets, `[rows, features]`.
    ///
    /// # Errors
    ///
    /// If a ViT gets images of another size than its own.
    pub fn features(&self, images: &Tensor) -> Result<Tensor> {
        require!(images.dtype().is_float(), "images must be floats, not {}; see `ImageProcessor`", images.dtype());
        let images = images.cast(self.output.bias.as_ref().map_or(images.dtype(), |bias| bias.dtype()));
        match &self.backbone {
            Backbone::ResNet(model) => Ok(model.forward(&images)),
            Backbone::Vit(model) => model.forward(&images),
        }
    }

    /// The scores, as `[rows, labels]`.
    pub fn logits(&self, images: &Tensor) -> Result<Tensor> {
        Ok(self.output.forward(&self.features(images)?))
    }

    /// The mean loss, as for a [`TextClassifier`](crate::models::TextClassifier::loss).
    pub fn loss(&self, images: &Tensor, labels: &Tensor) -> Result<Tensor> {
        classifier_loss(&self.config, &self.logits(images)?, labels)
    }
}

impl Model for ImageClassifier {}

impl Architecture for ImageClassifier {
    fn build(config: &Config, device: Device) -> Result<Self> {
        require!(config.family.is_vision(), "{} is a model of text, not of images", config.model_type());
        let (backbone, features, name) = if config.family == Family::ResNet {
            let (model, features) = ResNet::new(config, device)?;
            (Backbone::ResNet(model.into()), features, "classifier.1")
        } else {
            (Backbone::Vit(Vit::new(config, device)?.into()), config.size("hidden_size")?, "classifier")
        };
        let output = Named::new(name, Linear::new(features, config.labels()?.len(), device));
        Ok(Self { backbone, output, config: config.clone() })
    }

    fn head(&self) -> Head {
        Head::Classifier
    }

    fn settings(&self) -> &Config {
        &self.config
    }

    fn settings_mut(&mut self) -> &mut Config {
        &mut self.config
    }

    fn stack(&mut self) -> Option<&mut Stack> {
        if let Backbone::Vit(model) = &mut self.backbone { Some(&mut model.stack) } else { None }
    }

    fn recomputes(&mut self) -> &mut bool {
        match &mut self.backbone {
            Backbone::ResNet(model) => &mut model.recomputes,
            Backbone::Vit(model) => &mut model.stack.recomputes,
        }
    }
}
