//! From an image file to a model's input, as a `preprocessor_config.json` says.

use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult};
use serde_json::{Value, json};

use super::resample::{Cut, Filter, resample};
use crate::models::Config;
use crate::models::config::{refuse_unless, require_booleans, setting};
use crate::models::errors::{in_file, invalid, require};
use crate::{Device, Result, Tensor};

/// The limit for a side of a model's input.
const MAX_SIDE: usize = 4096;
/// The limit for the pixels of a file.
const MAX_PIXELS: u64 = 1 << 27;
/// From this size on, ConvNeXt's processor squeezes an image into a square, and crops nothing.
const SQUEEZED: usize = 384;
/// How many random numbers an augmented image takes.
pub(in crate::models) const AUGMENTATION_DRAWS: usize = 5;

/// An image's bytes, row by row, with 1 or 3 for each pixel.
pub(in crate::models) struct Pixels {
    pub(super) bytes: Vec<u8>,
    /// The height and the width.
    pub size: [usize; 2],
    pub(super) channels: usize,
}

#[derive(Clone, Copy, Debug)]
enum Resize {
    Exactly([usize; 2]),
    /// The shorter side gets this length, and the other keeps the proportions.
    Shorter(usize),
}

/// Resizes, crops and normalizes images for a model. [`Pretrained::image_processor`](crate::models::Pretrained::image_processor)
/// gives one.
#[derive(Clone, Debug)]
pub struct ImageProcessor {
    resize: Option<Resize>,
    /// The height and the width of the middle part that is kept.
    crop: Option<[usize; 2]>,
    filter: Filter,
    /// For each channel: what is taken from a byte, and what it is then divided by.
    normalization: Vec<[f32; 2]>,
}

fn side(size: &Value) -> Result<usize> {
    let side = size.as_u64().map(|side| side as usize).filter(|side| (1..=MAX_SIDE).contains(side));
    side.ok_or_else(|| invalid(format!("a size must be a number from 1 to {MAX_SIDE}, not {size}")))
}

fn height_and_width(size: &Value) -> Result<[usize; 2]> {
    match size {
        Value::Object(_) => Ok([side(&size["height"])?, side(&size["width"])?]),
        Value::Array(_) => Ok([side(&size[0])?, side(&size[1])?]),
        _ => Ok([side(size)?; 2]),
    }
}

/// A setting that is one number for all the channels, or one for each.
fn per_channel(json: &Value, key: &str, channels: usize) -> Result<Vec<f64>> {
    let values = match json[key].is_array() {
        true => setting(json, key)?,
        false => vec![setting::<Option<f64>>(json, key)?.unwrap_or(0.5); channels],
    };
    require!(values.len() == channels, "{key} must have {channels} values");
    Ok(values)
}

impl ImageProcessor {
    pub(in crate::models) fn new(json: &Value, config: &Config) -> Result<Self> {
        let usual = config.family.processor_class();
        let class = json["image_processor_type"].as_str().or(json["feature_extractor_type"].as_str()).unwrap_or(usual);
        let is_convnext = class.starts_with("ConvNext");
        let is_known = is_convnext
            || ["ViTImageProcessor", "ViTImageProcessorFast", "ViTImageProcessorPil", "ViTFeatureExtractor"]
                .contains(&class);
        require!(is_known, "{class:?} is not supported; there are ConvNextImageProcessor and ViTImageProcessor");
        refuse_unless(json, "resample", &[json!(2), json!(3)])?;
        refuse_unless(json, "do_pad", &[json!(false)])?;
        refuse_unless(&json["size"], "longest_edge", &[])?;
        require_booleans(json, &["do_resize", "do_center_crop", "do_rescale", "do_normalize"])?;
        let is_bicubic = json["resample"].as_u64().map_or(is_convnext, |filter| filter == 3);

        let usual_size = json!(if is_convnext { SQUEEZED } else { 224 });
        let size = if json["size"].is_null() { &usual_size } else { &json["size"] };
        let shorter = if is_convnext && size.is_number() { size } else { &size["shortest_edge"] };
        let mut crop = None;
        let resize = if json["do_resize"] == false {
            None
        } else if !is_convnext {
            Some(if shorter.is_null() {
                Resize::Exactly(height_and_width(size)?)
            } else {
                Resize::Shorter(side(shorter)?)
            })
        } else if side(shorter)? >= SQUEEZED {
            Some(Resize::Exactly([side(shorter)?; 2]))
        } else {
            let kept = setting::<Option<f64>>(json, "crop_pct")?.unwrap_or(0.875);
            require!((0.1..=1.0).contains(&kept), "crop_pct must be from 0.1 to 1, not {kept}");
            crop = Some([side(shorter)?; 2]);
            Some(Resize::Shorter((side(shorter)? as f64 / kept) as usize))
        };
        if json["do_center_crop"] == true {
            crop = Some(height_and_width(&json["crop_size"])?);
        }

        let channels = config.size("num_channels")?;
        require!(matches!(channels, 1 | 3), "images have 1 or 3 channels, but the model takes {channels}");
        let scale = setting::<Option<f64>>(json, "rescale_factor")?.unwrap_or(1.0 / 255.0);
        let scale = if json["do_rescale"] == false { 1.0 } else { scale };
        let (means, deviations) = match json["do_normalize"] == false {
            true => (vec![0.0; channels], vec![1.0; channels]),
            false => (per_channel(json, "image_mean", channels)?, per_channel(json, "image_std", channels)?),
        };
        require!(
            scale > 0.0 && deviations.iter().all(|&value| value > 0.0),
            "image_std and rescale_factor must be above 0"
        );
        let normalization =
            means.iter().zip(deviations).map(|(mean, deviation)| [mean / scale, deviation / scale].map(|x| x as f32));
        let filter = if is_bicubic { Filter::Bicubic } else { Filter::Bilinear };
        Ok(Self { resize, crop, filter, normalization: normalization.collect() })
    }

    /// A JPEG, PNG, WebP or BMP file as `f32` `[channels, height, width]`, upright as its EXIF data says. It may have up to
    /// 134 million pixels. Transparency is dropped.
    pub fn open(&self, path: impl AsRef<Path>, device: Device) -> Result<Tensor> {
        self.to_tensor(&self.decode(path.as_ref())?, device)
    }

    /// The same for an image in memory: its rows from the top, with a byte for each channel of a pixel.
    pub fn prepare(&self, bytes: &[u8], [height, width]: [usize; 2], device: Device) -> Result<Tensor> {
        let channels = self.channels();
        let fits =
            !bytes.is_empty() && height.checked_mul(width).and_then(|x| x.checked_mul(channels)) == Some(bytes.len());
        require!(fits, "{} bytes are not an image of {height} × {width} × {channels}", bytes.len());
        self.to_tensor(&Pixels { bytes: bytes.to_vec(), size: [height, width], channels }, device)
    }

    pub(in crate::models) fn channels(&self) -> usize {
        self.normalization.len()
    }

    fn to_tensor(&self, image: &Pixels, device: Device) -> Result<Tensor> {
        let [height, width] = self.output_size(image.size)?;
        Ok(Tensor::from_vec(self.values(image, None)?, [self.channels(), height, width], device))
    }

    pub(in crate::models) fn decode(&self, path: &Path) -> Result<Pixels> {
        let decode = || -> ImageResult<Option<DynamicImage>> {
            let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
            let (width, height) = decoder.dimensions();
            if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
                return Ok(None);
            }
            let orientation = decoder.orientation()?;
            let mut image = DynamicImage::from_decoder(decoder)?;
            image.apply_orientation(orientation);
            Ok(Some(image))
        };
        let image = decode().map_err(|cause| in_file(path, format!("it cannot be read as an image: {cause}")))?;
        let image = image.ok_or_else(|| in_file(path, format!("an image must have from 1 to {MAX_PIXELS} pixels")))?;
        let size = [image.height() as usize, image.width() as usize];
        let rgb = image.into_rgb8().into_raw();
        // Pillow's weights for red, green and blue, which add up to 2¹⁶.
        let gray = |pixel: &[u8]| {
            (pixel.iter().zip([19_595, 38_470, 7471]).map(|(&x, w)| u32::from(x) * w).sum::<u32>() + 0x8000) >> 16
        };
        let bytes =
            if self.channels() == 3 { rgb } else { rgb.chunks_exact(3).map(|pixel| gray(pixel) as u8).collect() };
        Ok(Pixels { bytes, size, channels: self.channels() })
    }

    fn resized(&self, size @ [height, width]: [usize; 2]) -> [usize; 2] {
        match self.resize {
            None => size,
            Some(Resize::Exactly(size)) => size,
            Some(Resize::Shorter(side)) => size.map(|own| side * own / height.min(width)),
        }
    }

    /// The height and the width that an image of this size gets.
    pub(in crate::models) fn output_size(&self, size: [usize; 2]) -> Result<[usize; 2]> {
        let resized = self.resized(size);
        let output = self.crop.unwrap_or(resized);
        require!(
            output[0] <= resized[0] && output[1] <= resized[1],
            "an image of {resized:?} cannot be cropped to {output:?}"
        );
        require!(
            output.iter().all(|&side| side <= MAX_SIDE),
            "an input of {output:?} is past the limit of {MAX_SIDE} a side"
        );
        Ok(output)
    }

    /// The input, channel by channel. With `draws`, which lie from 0 to 1, it is a random part of the image, perhaps mirrored.
    pub(in crate::models) fn values(
        &self,
        image: &Pixels,
        draws: Option<[f32; AUGMENTATION_DRAWS]>,
    ) -> Result<Vec<f32>> {
        let output = self.output_size(image.size)?;
        let cuts = match draws {
            Some([area, shape, top, left, _]) => {
                let sizes = random_size(image.size, area, shape);
                [(0, top), (1, left)].map(|(dim, place)| {
                    let room = image.size[dim] - sizes[dim];
                    let start = ((room + 1) as f64 * f64::from(place)) as usize;
                    Cut { source: start..start + sizes[dim], resized: output[dim], kept: 0..output[dim] }
                })
            }
            None => [0, 1].map(|dim| {
                let resized = self.resized(image.size)[dim];
                let start = (resized - output[dim]) / 2;
                Cut { source: 0..image.size[dim], resized, kept: start..start + output[dim] }
            }),
        };
        let Pixels { bytes, channels, .. } = resample(image, &cuts, self.filter);
        let mut values = Vec::with_capacity(bytes.len());
        for (channel, &[mean, deviation]) in self.normalization.iter().enumerate() {
            values.extend(bytes[channel..].iter().step_by(channels).map(|&byte| (f32::from(byte) - mean) / deviation));
        }
        if draws.is_some_and(|[.., mirror]| mirror < 0.5) {
            values.chunks_mut(output[1]).for_each(<[f32]>::reverse);
        }
        Ok(values)
    }
}

/// The size of a part that has from 8% to all of an image's area, and sides in a ratio from 3:4 to 4:3, as far as it fits.
fn random_size(size: [usize; 2], area: f32, shape: f32) -> [usize; 2] {
    let area = (size[0] * size[1]) as f64 * (0.08 + 0.92 * f64::from(area));
    let ratio = (4.0f64 / 3.0).powf(2.0 * f64::from(shape) - 1.0);
    let sides = [(area / ratio).sqrt(), (area * ratio).sqrt()];
    [0, 1].map(|dim| (sides[dim].round() as usize).clamp(1, size[dim]))
}
