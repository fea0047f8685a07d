//! Users' kernels, in the device's own language.

use std::time::{Duration, Instant};

use super::elementwise::packed;
use super::generate::fill;
use super::gpu::Gpu;
use super::view::{Buffer, View};
use crate::Result;
use crate::ops::custom::{GpuSource, Launch};

/// The kernel gets each input as a whole buffer in row-major order, and then each output, which starts as zeros.
pub(super) fn run(gpu: &Gpu, source: &GpuSource, launch: &Launch, inputs: &[View], outputs: &[View]) -> Result<()> {
    let whole = |input: &View| if input.is_whole() { Ok(input.clone()) } else { packed(gpu, input) };
    let inputs = inputs.iter().map(whole).collect::<Result<Vec<View>>>()?;
    outputs.iter().try_for_each(|output| fill(gpu, 0, output))?;
    if launch.groups.contains(&0) {
        return Ok(());
    }
    let buffers: Vec<Buffer> = inputs.iter().chain(outputs).map(|view| view.buffer.clone()).collect();
    buffers[inputs.len()..].iter().for_each(|output| output.extremes.set(None));

    let start = Instant::now();
    let was_new = gpu.driver.compile_custom(source, [inputs.len(), outputs.len()])?;
    let compiling = if was_new { start.elapsed() } else { Duration::ZERO };
    // The device's own timestamps cover only our kernels, so this one is timed between two waits.
    let needs_lap = gpu.stopwatch.borrow().is_some() && gpu.abilities.timestamps;
    let wait = || if needs_lap { gpu.driver.finish()?.wait() } else { Ok(()) };
    wait()?;
    let start = Instant::now();
    // SAFETY: whoever gave CUDA source has promised that it stays within its buffers, and the driver checks WGSL.
    unsafe { gpu.driver.launch_custom(source, launch, &buffers) }?;
    wait()?;
    if let Some(stopwatch) = gpu.stopwatch.borrow_mut().as_mut() {
        let running = start.elapsed();
        stopwatch.compiling += compiling;
        stopwatch.laps.push(Box::new(move || running));
    }
    Ok(())
}
