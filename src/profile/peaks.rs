//! The most that a device has been seen to do, as the yardstick for a trace's operations.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Trace;
use super::record::Kind;
use crate::error::Site;
use crate::{DType, Device, Job, Result, Tensor, get_client};

/// The work is doubled until it takes this long, so that queueing and waiting hardly count.
const LONG_ENOUGH: Duration = Duration::from_millis(2);
/// On a busy machine, small work can take that long by waiting for a core. So the doubling goes on until two sizes'
/// rates are within this factor, or the work takes `LONGEST`.
const STEADY: f64 = 1.5;
const LONGEST: Duration = Duration::from_millis(50);
const LARGEST_SIDE: usize = 8192;
const MOST_ELEMENTS: usize = 1 << 28;
/// A device that is stuck, or busy with other work, is given up after this long.
const PATIENCE: Duration = Duration::from_secs(20);
/// A dtype gets a peak of its own if an operation in it has this much arithmetic.
const HEAVY_FLOPS: u64 = 1 << 20;

/// A device's best measured rates, with nothing else running.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Peak {
    /// The rank that has the device.
    pub rank: u32,
    /// The device.
    pub device: String,
    /// The dtype of the product that was timed.
    pub dtype: String,
    /// The rate of a large matrix product.
    pub gflops: f64,
    /// The rate of reading, or of reading and writing, a large tensor.
    pub gigabytes_per_second: f64,
}

impl Trace {
    /// Measures the [peaks](Peak) of this process's devices, so that the summary can say how near each operation comes.
    /// That takes about 0.1 s and 128 MB on a CPU, once in a process. A [`Recording`](super::Recording) does it by itself.
    #[must_use]
    pub fn with_peaks(mut self) -> Self {
        let heavy = self.records.iter().filter(|record| record.kind == Kind::Operation && record.flops >= HEAVY_FLOPS);
        let mut used = BTreeSet::new();
        heavy.for_each(|record| _ = used.insert((record.rank, &*record.device, &*record.dtype)));
        let measured = used.into_iter().filter_map(|(rank, device, dtype)| {
            let dtype = dtype.parse().ok().filter(|dtype: &DType| dtype.is_float())?;
            Some(Peak { rank, ..measure(device.parse().ok()?, dtype)? })
        });
        self.peaks = measured.collect();
        self
    }
}

/// `None` if the device cannot run even the smallest work.
pub(super) fn measure(device: Device, dtype: DType) -> Option<Peak> {
    static KNOWN: Mutex<BTreeMap<(Device, u8), [f64; 2]>> = Mutex::new(BTreeMap::new());
    // CPU devices share their threads.
    let key = (if matches!(device, Device::Cpu(_)) { Device::Cpu(0) } else { device }, dtype as u8);
    let known = KNOWN.lock().get(&key).copied();
    let rates = known.or_else(|| Some([arithmetic(device, dtype)?, bandwidth(device)?]))?;
    KNOWN.lock().insert(key, rates);
    let [gflops, gigabytes_per_second] = rates.map(|rate| rate / 1e9);
    Some(Peak { rank: 0, device: device.to_string(), dtype: dtype.to_string(), gflops, gigabytes_per_second })
}

/// The bytes that the device's budget has left.
fn room(device: Device) -> Option<usize> {
    let status = get_client(device).ok()?.status();
    Some(status.budget_bytes.unwrap_or(usize::MAX).saturating_sub(status.live_bytes + status.reserve_bytes))
}

fn arithmetic(device: Device, dtype: DType) -> Option<f64> {
    rate_at_scale(128, LARGEST_SIDE.min((room(device)? / 16).isqrt()), |side| {
        let (x, time) = best_time(Tensor::ones([side, side], dtype, device), |x| [x.matmul(&x), x])?;
        Ok((time, 2.0 * (x.numel() * side) as f64 / time.as_secs_f64()))
    })
}

fn bandwidth(device: Device) -> Option<f64> {
    rate_at_scale(1 << 18, MOST_ELEMENTS.min(room(device)? / 8), |elements| {
        let (x, reading) = best_time(Tensor::ones([elements], DType::F32, device), |x| [x.sum_all(), x])?;
        let (_, editing) = best_time(x, |x| std::array::repeat(-x))?;
        Ok((reading.max(editing), (4 * elements) as f64 / reading.min(editing / 2).as_secs_f64()))
    })
}

/// The rate at the first size that takes long enough and is steady, or else at the largest that can be run.
fn rate_at_scale(mut size: usize, largest: usize, run: impl Fn(usize) -> Result<(Duration, f64)>) -> Option<f64> {
    // A job keeps its failures from the user's `sync`.
    let job = Job::new().name("measuring peaks").timeout(PATIENCE);
    let mut last: Option<f64> = None;
    while size <= largest
        && let Ok((time, rate)) = job.run_blocking(|| run(size))
    {
        let is_steady = last.replace(rate).is_some_and(|before| (1.0 / STEADY..STEADY).contains(&(rate / before)));
        if (time >= LONG_ENOUGH && is_steady) || time >= LONGEST {
            break;
        }
        size *= 2;
    }
    last
}

/// `work` gives its result, and the operand of the next run. The device tells when it is done, so that no thread waits
/// for a GPU.
fn best_time(mut x: Tensor, work: impl Fn(Tensor) -> [Tensor; 2]) -> Result<(Tensor, Duration)> {
    let done = |result: &Tensor| result.timestamp(Site::here("measuring peaks")).wait();
    let mut best = Duration::MAX;
    done(&x)?;
    for _ in 0..3 {
        let start = Instant::now();
        let [result, next] = work(x);
        best = best.min(done(&result)?.saturating_duration_since(start));
        x = next;
    }
    Ok((x, best))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_for_a_core_is_not_taken_for_the_peak() {
        const PEAK: f64 = 1e11;
        for first_delayed_side in [128, 256, 512] {
            let rate = rate_at_scale(128, LARGEST_SIDE, |side| {
                let flops = 2.0 * (side as f64).powi(3);
                let seconds = flops / PEAK + if side >= first_delayed_side { 3e-3 } else { 0.0 };
                Ok((Duration::from_secs_f64(seconds), flops / seconds))
            });
            assert!(rate.unwrap() > PEAK / STEADY, "{rate:?} with delays from {first_delayed_side}");
        }
    }
}
