//! A folder of images, with one folder in it for each class.

use std::fs;
use std::path::{Path, PathBuf};

use super::{Data, Examples, HOST, Label, Labels};
use crate::models::errors::{at, in_file};
use crate::models::finetune::report::note;
use crate::models::vision::AUGMENTATION_DRAWS;
use crate::models::{FineTune, ImageProcessor};
use crate::train::Cluster;
use crate::{Generator, Result, Tensor};

const ENDINGS: [&str; 6] = ["jpg", "jpeg", "jfif", "png", "webp", "bmp"];
/// Those of images that cannot be read, and must not be passed over in silence.
const OTHER_ENDINGS: [&str; 9] = ["gif", "tif", "tiff", "heic", "heif", "avif", "jxl", "ppm", "pgm"];
/// What systems leave in a folder, beside the names that start with a dot.
const LITTER: [&str; 4] = ["thumbs.db", "desktop.ini", "__macosx", "@eadir"];
const SPLITS: [&str; 5] = ["train", "test", "val", "valid", "validation"];
/// The limit for folders within a class's, which also ends a loop of links.
const MAX_DEPTH: usize = 16;

pub(super) struct Images {
    files: Vec<(PathBuf, Label)>,
    processor: ImageProcessor,
    /// The height and the width of every input.
    size: [usize; 2],
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What a folder holds, in the order of the names.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(|cause| in_file(folder, cause))?;
    paths.retain(|path| !name_of(path).starts_with('.') && !LITTER.contains(&name_of(path).to_lowercase().as_str()));
    paths.sort();
    Ok(paths)
}

fn is_image(path: &Path) -> Result<bool> {
    let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if OTHER_ENDINGS.contains(&ending.as_str()) {
        return Err(in_file(path, "this kind of image cannot be read; convert it to JPEG, PNG, WebP or BMP"));
    }
    Ok(ENDINGS.contains(&ending.as_str()))
}

/// Adds the images in a folder and below it to `found`, and the other files to `others`.
fn walk(folder: &Path, depth: usize, found: &mut Vec<PathBuf>, others: &mut Vec<PathBuf>) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(in_file(folder, format!("folders are nested past the limit of {MAX_DEPTH}")));
    }
    for path in entries(folder)? {
        if path.is_dir() {
            walk(&path, depth + 1, found, others)?;
        } else if is_image(&path)? {
            found.push(path);
        } else {
            others.push(path);
        }
    }
    Ok(())
}

pub(super) fn read(run: &FineTune, folders: &[PathBuf], processor: &ImageProcessor) -> Result<Data> {
    let mut labels = Labels::default();
    let mut files = Vec::new();
    let mut others = Vec::new();
    let mut checksum = flate2::Crc::new();
    for folder in folders {
        if !folder.is_dir() {
            return Err(in_file(folder, "a model of images needs a folder, with a folder in it for each class"));
        }
        for class in entries(folder)? {
            if !class.is_dir() {
                if is_image(&class)? {
                    return Err(in_file(&class, "the image is in no class's folder"));
                }
                continue;
            }
            if SPLITS.contains(&name_of(&class).to_lowercase().as_str())
                && entries(&class)?.iter().any(|path| path.is_dir())
            {
                return Err(in_file(
                    &class,
                    "it is a split of the data, and not a class; pass the splits as --data and --validation",
                ));
            }
            let mut found = Vec::new();
            walk(&class, 0, &mut found, &mut others)?;
            for path in found {
                let bytes = fs::metadata(&path).map_err(|cause| in_file(&path, cause))?.len();
                checksum.update(format!("{}/{} {bytes}\n", name_of(&class), name_of(&path)).as_bytes());
                files.push((path, labels.add_name(&name_of(&class), &|| class.display().to_string())));
            }
        }
    }
    if files.is_empty() {
        return Err(in_file(&folders[0], "it has no images in folders of their classes"));
    }
    if let Some(first) = others.first() {
        note(run, &format!("{} of the files are not images and will not be used, such as {first:?}", others.len()));
    }
    let size = check(&files, processor, &run.cluster)?;
    let summary = format!("{} images", files.len());
    let fingerprint = format!("{summary} with checksum {:08x}", checksum.sum());
    Ok(Data::new(Examples::Images(Images { files, processor: processor.clone(), size }), labels, fingerprint, summary))
}

/// Decodes every image once, on all cores, so that a damaged one does not end the run later. Each rank takes its share.
/// Returns the inputs' size.
fn check(files: &[(PathBuf, Label)], processor: &ImageProcessor, cluster: &Cluster) -> Result<[usize; 2]> {
    let size_of =
        |path: &Path| processor.output_size(processor.decode(path)?.size).map_err(|cause| at(path.display(), &cause));
    let size = size_of(&files[0].0)?;
    let check_one = |(path, _): &(PathBuf, Label)| match size_of(path)? {
        own if own == size => Ok(()),
        own => Err(in_file(path, format!("the model's preprocessing makes it {own:?}, but other images {size:?}"))),
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let own = files.chunks(files.len().div_ceil(cluster.size())).nth(cluster.rank()).unwrap_or_default();
        let parts = own.chunks(own.len().div_ceil(cores).max(1));
        let threads: Vec<_> =
            parts.map(|part| (&part[0].0, scope.spawn(|| part.iter().try_for_each(check_one)))).collect();
        let outcomes: Vec<_> = threads.into_iter().map(|(first, thread)| (first, thread.join())).collect();
        let crashed = |first: &Path| Err(in_file(first, "the decoder crashed on this image, or on one after it"));
        outcomes.into_iter().try_for_each(|(first, outcome)| outcome.unwrap_or_else(|_| crashed(first)))
    })?;
    Ok(size)
}

/// The random numbers that decide how an image is changed.
pub(super) type Augmentation = [f32; AUGMENTATION_DRAWS];

pub(super) fn augmentations(images: usize, generator: &Generator) -> Result<Vec<Augmentation>> {
    Ok(generator.rand([images, AUGMENTATION_DRAWS], HOST).to_vec::<f32>()?.as_chunks().0.into())
}

impl Images {
    pub(super) fn len(&self) -> usize {
        self.files.len()
    }

    /// The images are augmented if there are `draws`.
    pub(super) fn batch(&self, numbers: &[usize], draws: &[Augmentation]) -> Result<(Tensor, Vec<Label>)> {
        let shape = [numbers.len(), self.processor.channels(), self.size[0], self.size[1]];
        let mut values = Vec::with_capacity(shape.iter().product());
        for (row, &number) in numbers.iter().enumerate() {
            let image = self.processor.decode(&self.files[number].0)?;
            values.extend(self.processor.values(&image, draws.get(row).copied())?);
        }
        Ok((Tensor::from_vec(values, shape, HOST), numbers.iter().map(|&number| self.files[number].1).collect()))
    }
}
