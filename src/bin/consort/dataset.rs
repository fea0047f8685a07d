//! Labelled images: the digits in the binary, or a folder of IDX files. They stay bytes until a replica needs them.

use std::path::{Path, PathBuf};

use consort::library::idx;
use consort::{Device, Tensor};

use crate::Outcome;

/// See `data/README.md` for their source and licence.
const DIGITS: [&[u8]; 2] =
    [include_bytes!("../../../data/digits-images.idx.gz"), include_bytes!("../../../data/digits-labels.idx.gz")];
/// One digit in this many is held out.
const HELD_OUT: usize = 5;
/// A model has an output for at least this many classes, even if a small sample lacks the last.
const LEAST_CLASSES: usize = 10;
/// The ways in which each split's file names may start.
const TRAIN: &[&str] = &["train"];
const TEST: &[&str] = &["t10k", "test"];

#[derive(Clone)]
pub(crate) struct Split {
    /// `[count, height, width]`.
    pub images: Tensor,
    pub labels: Tensor,
}

impl Split {
    pub(crate) fn len(&self) -> usize {
        self.labels.numel()
    }

    /// The images and the labels with these numbers.
    pub(crate) fn rows(&self, numbers: &[usize]) -> (Tensor, Tensor) {
        let numbers =
            Tensor::from_vec(numbers.iter().map(|&row| row as i64).collect(), [numbers.len()], self.images.device());
        (self.images.index_select(0, &numbers), self.labels.index_select(0, &numbers))
    }

    fn read(folder: &Path, prefixes: &[&str], device: Device) -> Outcome<Self> {
        let [image_file, label_file] = split_files(folder, prefixes)?;
        let (images, labels) = (idx::load(&image_file, device)?, idx::load(&label_file, device)?);
        let (image_file, label_file) = (image_file.display(), label_file.display());
        Err(match (images.shape(), labels.shape()) {
            (&[count, _, _], &[labelled]) if count != labelled => {
                format!("{image_file} has {count} images, but {label_file} has {labelled} labels")
            }
            ([_, _, _], [_]) if images.numel() == 0 => format!("{image_file} has no images"),
            ([_, _, _], [_]) => return Ok(Self { images, labels }),
            ([_, _, _], shape) => format!("{label_file} should be a list of labels, but its shape is {shape:?}"),
            (shape, _) => format!("{image_file} should be images, [count, height, width], but its shape is {shape:?}"),
        }
        .into())
    }
}

pub(crate) struct Dataset {
    pub train: Split,
    pub test: Split,
    pub image: [usize; 2],
    pub classes: usize,
    /// The value of a full pixel.
    pub white: u8,
}

impl Dataset {
    pub(crate) fn digits(device: Device) -> Outcome<Self> {
        let all = Split { images: idx::read(DIGITS[0], device)?, labels: idx::read(DIGITS[1], device)? };
        let [train, test] = [false, true].map(|held_out| {
            let rows: Vec<usize> = (0..all.len()).filter(|row| (row % HELD_OUT == 0) == held_out).collect();
            let (images, labels) = all.rows(&rows);
            Split { images, labels }
        });
        Self::new(train, test, 16)
    }

    pub(crate) fn read(folder: &Path, device: Device) -> Outcome<Self> {
        let (train, test) = (Split::read(folder, TRAIN, device)?, Split::read(folder, TEST, device)?);
        Self::new(train, test, u8::MAX).map_err(|cause| format!("{}: {cause}", folder.display()).into())
    }

    fn new(train: Split, test: Split, white: u8) -> Outcome<Self> {
        let ([_, height, width], [_, test_height, test_width]) = (train.images.dims()?, test.images.dims()?);
        if (height, width) != (test_height, test_width) {
            return Err(format!(
                "the training images are {height}x{width}, but the test images are {test_height}x{test_width}"
            )
            .into());
        }
        let (highest, test_highest) = (train.labels.amax_all().item::<u8>()?, test.labels.amax_all().item::<u8>()?);
        let classes = LEAST_CLASSES.max(usize::from(highest) + 1);
        if usize::from(test_highest) >= classes {
            return Err(format!("a test label is {test_highest}, but the highest training label is {highest}").into());
        }
        Ok(Self { train, test, image: [height, width], classes, white })
    }
}

/// The file such as `train-images-idx3-ubyte` or `train-images.idx3-ubyte`, with or without `.gz`, and with or
/// without a data set's name in front, as EMNIST has.
fn find(folder: &Path, prefixes: &[&str], kind: &str, rank: usize) -> Outcome<PathBuf> {
    let unreadable = |cause| format!("cannot read the data folder {}: {cause}", folder.display());
    let endings: Vec<String> = prefixes.iter().map(|prefix| format!("{prefix}-{kind}-idx{rank}-ubyte")).collect();
    let mut found = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let plain = name.trim_end_matches(".gz").replace(".idx", "-idx");
        // Names that start with a dot are the notes that macOS leaves beside files.
        if let Some(set) = endings
            .iter()
            .find_map(|ending| plain.strip_suffix(ending))
            .filter(|_| !name.starts_with('.') && !path.is_dir())
        {
            found.push((set.to_owned(), name.ends_with(".gz"), path));
        }
    }
    found.sort();
    match &found[..] {
        [] => {
            Err(format!("{} has no {} (or .idx{rank}-ubyte, with or without .gz)", folder.display(), endings[0]).into())
        }
        [(set, _, first), .., (other, _, last)] if !set.is_empty() && set != other => Err(format!(
            "{} and {} are of different data sets; keep one in the folder",
            first.display(),
            last.display()
        )
        .into()),
        [(_, _, first), ..] => Ok(first.clone()),
    }
}

fn split_files(folder: &Path, prefixes: &[&str]) -> Outcome<[PathBuf; 2]> {
    Ok([find(folder, prefixes, "images", 3)?, find(folder, prefixes, "labels", 1)?])
}

/// The files that would be read from a folder.
pub(crate) fn files(folder: &Path) -> Vec<PathBuf> {
    [TRAIN, TEST].into_iter().flat_map(|prefixes| split_files(folder, prefixes)).flatten().collect()
}
