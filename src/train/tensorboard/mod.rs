//! A log of scalars and histograms that TensorBoard reads.
//!
//! Its file is a series of TFRecords: a length, its checksum, an encoded [`Event`], and that one's checksum.

mod event;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use prost::Message;

use self::event::{Event, Histogram, SessionLog, Summary, Value};
use crate::error::ensure;
use crate::{DType, Error, Result, Tensor};

const BUCKETS: usize = 64;
const MAX_TAG_BYTES: usize = 1024;

/// Writes scalars and histograms for `tensorboard --logdir`. It needs the cargo feature `tensorboard`, which is on by default.
///
/// Each value is written as it is added, so a run can be watched, and a process that is killed loses none.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// let mut log = consort::train::SummaryWriter::new(folder.path())?;
/// log.add_scalar("train/loss", 2.3, 1)?;
/// log.add_histogram("weights", &consort::Tensor::randn([100], consort::Device::default()), 1)?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Debug)]
pub struct SummaryWriter {
    file: File,
    path: PathBuf,
    /// The bytes of its whole records.
    len: u64,
}

impl SummaryWriter {
    /// Starts a new file in a folder, which is made if it is missing. TensorBoard shows a folder's files as one run.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        // TensorBoard reads the files in the order of their names.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let name =
            format!("events.out.tfevents.{:010}.{:09}.{}", now.as_secs(), now.subsec_nanos(), std::process::id());
        let path = folder.join(name);
        let file = fs::create_dir_all(folder).and_then(|()| File::options().append(true).create_new(true).open(&path));
        let file = file.map_err(|cause| Error::file(folder, format!("cannot write a log there: {cause}")))?;
        let mut writer = Self { file, path, len: 0 };
        writer.write(0, Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        Ok(writer)
    }

    /// Has TensorBoard hide what earlier files have for this step and later ones. Call it on resuming, with the first step
    /// to come, since a run that was killed has logged steps after its last checkpoint.
    pub fn purge_from(&mut self, step: u64) -> Result<()> {
        let start = || Event { session_log: Some(SessionLog { status: SessionLog::START }), ..Event::default() };
        // TensorBoard's server takes the first of these in a folder for the start of the run, and hides nothing for it.
        self.write(step, start()).and_then(|()| self.write(step, start()))
    }

    /// Adds a point to the curve with this tag, of 1 to 1,024 bytes. A `/` in a tag puts curves in a group.
    pub fn add_scalar(&mut self, tag: &str, value: impl Into<f64>, step: u64) -> Result<()> {
        self.add(Value { tag: tag.into(), simple_value: Some(value.into() as f32), histo: None }, step)
    }

    /// Adds a histogram of a tensor's values, in 64 buckets of one width. It waits for them.
    ///
    /// # Errors
    ///
    /// If there are none, or one is NaN or infinite.
    #[track_caller]
    pub fn add_histogram(&mut self, tag: &str, values: &Tensor, step: u64) -> Result<()> {
        let values = values.detach().cast(DType::F32).read::<f32>()?;
        ensure!(!values.is_empty(), Shape, "the histogram {tag:?} has no values");
        ensure!(
            values.iter().all(|x| x.is_finite()),
            NonFinite,
            "the histogram {tag:?} has a value that is not finite"
        );
        self.add(Value { tag: tag.into(), simple_value: None, histo: Some(histogram(&values)) }, step)
    }

    fn add(&mut self, value: Value, step: u64) -> Result<()> {
        let bytes = value.tag.len();
        ensure!(
            (1..=MAX_TAG_BYTES).contains(&bytes),
            Invalid,
            "a tag must have 1 to {MAX_TAG_BYTES} bytes, not {bytes}"
        );
        self.write(step, Event { summary: Some(Summary { value: vec![value] }), ..Event::default() })
    }

    fn write(&mut self, step: u64, event: Event) -> Result<()> {
        ensure!(i64::try_from(step).is_ok(), Invalid, "step {step} is past TensorBoard's limit of 2^63 - 1");
        let wall_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let data = Event { wall_time, step: step as i64, ..event }.encode_to_vec();
        let len = (data.len() as u64).to_le_bytes();
        let record = [&len[..], &masked_checksum(&len), &data, &masked_checksum(&data)].concat();
        if let Err(cause) = self.file.write_all(&record) {
            // Half a record would hide all that follow it.
            let _ = self.file.set_len(self.len);
            return Err(Error::file(&self.path, format!("cannot write it: {cause}")));
        }
        self.len += record.len() as u64;
        Ok(())
    }
}

fn masked_checksum(bytes: &[u8]) -> [u8; 4] {
    static CRC32C: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    CRC32C.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn histogram(values: &[f32]) -> Histogram {
    let wide = || values.iter().map(|&x| f64::from(x));
    let min = wide().fold(f64::INFINITY, f64::min);
    let max = wide().fold(f64::NEG_INFINITY, f64::max);
    let count = if min == max { 1 } else { BUCKETS };
    let width = (max - min) / count as f64;
    let mut bucket = vec![0.0; count];
    wide().for_each(|x| bucket[(((x - min) / width) as usize).min(count - 1)] += 1.0);
    Histogram {
        min,
        max,
        num: values.len() as f64,
        sum: wide().sum(),
        sum_squares: wide().map(|x| x * x).sum(),
        bucket_limit: (1..count).map(|edge| min + width * edge as f64).chain([max]).collect(),
        bucket,
    }
}
