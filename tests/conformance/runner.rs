//! Runs cases on a device, and reports what came of them.

use std::io::Write;

use consort::{Device, Tensor, get_client};

use crate::Outcome;
use crate::array::Array;
use crate::case::{self, Case};
use crate::operators::Call;
use crate::placement::Placement;

/// One of a case's results.
pub(crate) struct Observed<'a> {
    pub name: String,
    pub got: Tensor,
    pub want: &'a Array,
}

/// The devices in `CONSORT_TEST_DEVICES`, each with its name as it is written there.
pub(crate) fn devices() -> Vec<(String, Device)> {
    crate::listed::listed("cpu")
}

/// Prints a line of its own, past the test harness's capture.
pub(crate) fn announce(line: &str) {
    std::io::stdout().write_all(format!("\n{line}\n").as_bytes()).expect("stdout is open");
}

/// Queues a case's outputs, and if it has gradients, its outputs again from tracked inputs and then the gradients.
pub(crate) fn observe(case: &Case, device: Device, placement: Placement) -> Outcome<Vec<Observed<'_>>> {
    let outputs = |inputs: &[Tensor], prefix: &str| -> Outcome<Vec<Observed>> {
        let outputs = Call { op: &case.op, args: &case.args, inputs, device }.outputs()?;
        if outputs.len() != case.outputs.len() {
            outputs.iter().try_for_each(Tensor::wait)?;
            return Err(format!("got {} outputs, want {}", outputs.len(), case.outputs.len()).into());
        }
        let pairs = outputs.into_iter().zip(&case.outputs).enumerate();
        Ok(pairs.map(|(k, (got, want))| Observed { name: format!("{prefix}out{k}"), got, want }).collect())
    };
    let inputs: Vec<Tensor> = case.inputs.iter().map(|input| placement.upload(input, device)).collect();
    let mut observed = outputs(&inputs, "")?;
    let Some(cotangent) = &case.cotangent else { return Ok(observed) };

    let track = |(input, want): (Tensor, &Option<Array>)| if want.is_some() { input.requires_grad() } else { input };
    let inputs: Vec<Tensor> = inputs.into_iter().zip(&case.gradients).map(track).collect();
    let tracked = outputs(&inputs, "tracked ")?;
    let gradients = tracked[0].got.backward_with(&placement.upload(cotangent, device))?;
    observed.extend(tracked);
    for (k, (input, want)) in inputs.iter().zip(&case.gradients).enumerate() {
        let Some(want) = want else { continue };
        let got = gradients.get(input).ok_or_else(|| format!("grad{k} is missing"))?.clone();
        observed.push(Observed { name: format!("grad{k}"), got, want });
    }
    Ok(observed)
}

fn check(case: &Case, device: Device, placement: Placement) -> Outcome<()> {
    for Observed { name, got, want } in observe(case, device, placement)? {
        Array::read(&got).and_then(|got| got.matches(want, case.tolerance)).map_err(|why| format!("{name}: {why}"))?;
    }
    Ok(())
}

/// Runs every folder on each device, passes each pair's summary to `report`, and panics if anything failed.
pub(crate) fn run(devices: &[(String, Device)], placement: Placement, report: impl Fn(&str)) {
    let mut failures = Vec::new();
    for folder in case::folders() {
        let cases = case::load(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
        for (name, device) in devices {
            let client = get_client(*device).unwrap_or_else(|error| panic!("{name}: {error}"));
            let (mut passed, mut failed, mut skipped) = (0, 0, 0);
            for case in &cases {
                if !case.dtypes().all(|dtype| client.supports_dtype(dtype)) {
                    skipped += 1;
                } else if let Err(why) = check(case, *device, placement) {
                    failed += 1;
                    let inputs: Vec<_> = case.inputs.iter().map(|input| (input.dtype, &input.shape)).collect();
                    failures.push(format!("{name} {} {inputs:?} {}: {why}", case.id, case.args.0));
                } else {
                    passed += 1;
                }
            }
            assert!(passed + failed > 0, "no case of {} ran on {name}; {skipped} were skipped", folder.display());
            report(&format!("{name} {}: {passed} passed, {failed} failed, {skipped} skipped", folder.display()));
        }
    }
    assert!(failures.is_empty(), "{} failures with {placement:?} inputs:\n{}", failures.len(), failures.join("\n"));
}
