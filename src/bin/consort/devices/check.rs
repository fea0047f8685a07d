//! `consort devices --check`: known answers and a short timing of one device, as text to paste into a report.

use std::fmt;
use std::time::Instant;

use consort::{DType, Device, GpuSettings, Result, Tensor};

use super::answers::{CASES, random_fault};

/// A timed operation grows until it takes this long.
const LONG_ENOUGH: f64 = 0.02;
const LARGEST_SIDE: usize = 8192;

#[derive(serde::Serialize)]
pub(super) struct Check {
    answers: Vec<Answer>,
    timings: Vec<Timing>,
}

#[derive(serde::Serialize)]
struct Answer {
    case: &'static str,
    dtype: DType,
    fault: Option<String>,
}

#[derive(serde::Serialize)]
struct Timing {
    work: String,
    seconds: f64,
    /// In `unit`.
    rate: f64,
    unit: &'static str,
}

impl Check {
    /// `dtypes` are those that the device has.
    pub(super) fn of(device: Device, dtypes: &[DType]) -> Self {
        let has_tf32 = GpuSettings::from_environment().is_ok_and(|settings| settings != settings.tf32(false));
        let floats = [DType::F32, DType::BF16, DType::F16].into_iter().filter(|dtype| dtypes.contains(dtype));
        let answer = |case, dtype, fault: Result<_>| Answer {
            case,
            dtype,
            fault: fault.unwrap_or_else(|error| Some(error.to_string())),
        };
        let mut answers = vec![answer("random numbers", DType::F32, random_fault(device))];
        let mut timings = Vec::new();
        for dtype in floats {
            let tolerance = match dtype {
                DType::F32 if !has_tf32 => 1e-4,
                DType::BF16 => 6e-2,
                _ => 1e-2,
            };
            answers.extend(CASES.iter().map(|case| answer(case.name, dtype, case.fault(device, dtype, tolerance))));
            let product = time(device, dtype, "product", |x| x.matmul(x));
            timings.extend(product.map(|(side, timing)| timing.at(2.0 * side.powi(3), "GFLOP/s")));
        }
        let addition = time(device, DType::F32, "addition", |x| x + 1.0);
        timings.extend(addition.map(|(side, timing)| timing.at(8.0 * side.powi(2), "GB/s")));
        Self { answers, timings }
    }

    pub(super) fn is_right(&self) -> bool {
        self.answers.iter().all(|answer| answer.fault.is_none())
    }
}

impl Timing {
    /// With the rate of this much work, in billions a second.
    fn at(self, work: f64, unit: &'static str) -> Self {
        Self { rate: work / self.seconds / 1e9, unit, ..self }
    }
}

/// Times an operation on a square matrix, which it doubles until that takes long enough or does not fit. Returns the
/// side, and the best of three runs.
fn time(device: Device, dtype: DType, name: &str, operation: fn(&Tensor) -> Tensor) -> Option<(f64, Timing)> {
    let best_of_three = |side: usize| -> Result<f64> {
        let x = Tensor::randn([side, side], device).cast(dtype);
        operation(&x).wait()?;
        (0..3).try_fold(f64::INFINITY, |best, _| {
            let start = Instant::now();
            operation(&x).wait().map(|()| best.min(start.elapsed().as_secs_f64()))
        })
    };
    let (mut side, mut seconds) = (128, best_of_three(128).ok()?);
    while side < LARGEST_SIDE
        && seconds < LONG_ENOUGH
        && let Ok(larger) = best_of_three(2 * side)
    {
        (side, seconds) = (2 * side, larger);
    }
    Some((side as f64, Timing { work: format!("{name} of {side} × {side} in {dtype}"), seconds, rate: 0.0, unit: "" }))
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Work | Result |\n| --- | --- |")?;
        for Answer { case, dtype, fault } in &self.answers {
            let result = fault
                .as_ref()
                .map_or("right".into(), |fault| format!("**wrong**: {}", fault.replace(['|', '\n'], " ")));
            writeln!(f, "| {case} in {dtype} | {result} |")?;
        }
        for Timing { work, seconds, rate, unit } in &self.timings {
            writeln!(f, "| {work} | {:.3} ms, {rate:.1} {unit} |", 1e3 * seconds)?;
        }
        Ok(())
    }
}
