//! Choosing the cases that were asked for, timing them and printing their times.
//!
//! Times are by the wall clock, so they include handing the work to the actor and back. A process's CPU clock would
//! read too low: Linux adds the time of a thread that is still running, as the actor's is, only at the next tick.

use std::time::{Duration, Instant};

use consort::{Result, Tensor};

/// A case is run at least twice, and then again until it has had this many runs or this much time.
const MOST_RUNS: usize = 9;
const ENOUGH: Duration = Duration::from_millis(150);

pub(crate) struct Timer {
    /// Parts of names. With none, every case is run.
    asked: Vec<String>,
    has_run: bool,
}

impl Timer {
    pub(crate) fn new(asked: Vec<String>) -> Self {
        Self { asked, has_run: false }
    }

    pub(crate) fn has_run(&self) -> bool {
        self.has_run
    }

    pub(crate) fn wants(&self, name: &str) -> bool {
        self.asked.is_empty() || self.asked.iter().any(|part| name.contains(part))
    }

    /// Times `operator`. In a backward pass, each input of a float type gets a gradient.
    pub(crate) fn case<const N: usize>(
        &mut self,
        name: &str,
        inputs: [&Tensor; N],
        operator: impl Fn(&[Tensor; N]) -> Tensor,
    ) -> Result<()> {
        if !self.wants(name) {
            return Ok(());
        }
        let has_backward = name.ends_with("_fb");
        let inputs = inputs.map(|x| if has_backward && x.dtype().is_float() { x.requires_grad() } else { x.clone() });
        inputs.iter().try_for_each(Tensor::wait)?;
        let mut times = Vec::new();
        while times.len() < 2 || (times.len() < MOST_RUNS && times.iter().sum::<Duration>() < ENOUGH) {
            let start = Instant::now();
            let out = operator(&inputs);
            let gradients = has_backward.then(|| out.backward_with(&out.detach())).transpose()?;
            consort::sync_all()?;
            times.push(start.elapsed());
            drop((out, gradients));
        }
        let seconds = times.iter().min().map_or(0.0, Duration::as_secs_f64);
        println!(r#"{{"peer": "consort", "workload": "{name}", "seconds": {seconds:e}}}"#);
        self.has_run = true;
        Ok(())
    }
}
