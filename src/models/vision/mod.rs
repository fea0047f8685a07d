//! Models of images, and their preprocessing.

mod classifier;
mod processor;
mod resample;
mod resnet;
mod vit;

pub use classifier::ImageClassifier;
pub use processor::ImageProcessor;
pub(super) use processor::{AUGMENTATION_DRAWS, Pixels};

use super::Config;
use super::family::Family;
use crate::Result;

/// Finds out whether the settings of a model of images are supported.
pub(super) fn check(config: &Config) -> Result<()> {
    if config.family == Family::ResNet {
        resnet::Settings::read(config).map(drop)
    } else {
        vit::Settings::read(config).map(drop)
    }
}
