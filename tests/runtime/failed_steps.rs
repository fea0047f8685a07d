//! A step that fails leaves everything as it was, within its budget, and can be taken again.

use std::panic::{AssertUnwindSafe, catch_unwind};

use consort::faults::Fault;
use consort::nn::{Linear, Module, Param};
use consort::train::{AdamW, DataParallel, Optimizer, Shard};
use consort::{DType, Device, Error, ErrorKind, Gradients, Tensor, get_client};

use crate::harness::*;
use crate::training::state;

const ELEMENTS: usize = 1 << 14;
const BYTES: usize = 4 * ELEMENTS;

fn params(devices: &[Device]) -> Vec<Param> {
    devices.iter().map(|&device| Param::new(Tensor::ones([ELEMENTS], DType::F32, device))).collect()
}

fn loss(model: &[Param]) -> Tensor {
    model.iter().map(|param| param.pow(2).sum_all().to(model[0].device())).reduce(|a, b| a + b).unwrap()
}

fn gradients(model: &[Param]) -> Gradients {
    let grads = loss(model).backward().unwrap();
    model.iter().for_each(|param| grads.get(param).unwrap().wait().unwrap());
    grads
}

/// Fails the step with this number while `obstacle`'s result lives, and takes it again with the same gradients.
fn assert_retried<G>(devices: &[Device], failing: usize, obstacle: impl Fn(&Vec<Param>) -> G) {
    let new = || (params(devices), Optimizer::new(AdamW::new(0.1)));
    let (mut calm, mut calm_optimizer) = new();
    for _ in 0..3 {
        let grads = gradients(&calm);
        calm_optimizer.step(&mut calm, &grads).unwrap();
    }
    let want = state(&calm);
    drop((calm, calm_optimizer));

    let (mut model, mut optimizer) = new();
    for number in 0..3 {
        let grads = gradients(&model);
        if number == failing {
            let before = state(&model);
            let obstacle = obstacle(&model);
            optimizer.step(&mut model, &grads).unwrap_err();
            optimizer.step_deferred(&mut model, &grads).and_then(|()| optimizer.finish_step()).unwrap_err();
            devices.iter().for_each(|&device| get_client(device).unwrap().set_memory_budget(None));
            drop(obstacle);
            assert!(state(&model) == before && grads.get(&model[0]).is_some());
        }
        optimizer.step(&mut model, &grads).unwrap();
        assert_eq!(optimizer.step(&mut model, &grads).unwrap_err().kind(), ErrorKind::Autograd);
    }
    assert!(state(&model) == want);
}

fn leave_room(device: Device, bytes: usize) {
    let client = get_client(device).unwrap();
    client.set_memory_budget(client.memory().unwrap().live_bytes + bytes);
}

#[test]
fn a_step_over_several_devices_is_all_or_nothing_and_can_be_retried() {
    for devices in [&fresh::<1>()[..], &fresh::<2>(), &fresh::<3>()] {
        let last = devices[devices.len() - 1];
        assert_retried(devices, 0, |_| leave_room(last, BYTES));
        // A snapshot makes the update copy the weights.
        assert_retried(devices, 1, |model| (model.detached(), leave_room(last, BYTES / 2)));
        assert_retried(devices, 1, |_| Fault::fail("no").on("optimizer step").inject(last));
    }
}

#[test]
fn initial_weights_outlast_a_first_step_that_had_no_room_for_them() {
    let [calm, troubled] = fresh().map(|device| {
        get_client(device).unwrap().seed(1);
        (Linear::new(128, 128, device), Optimizer::new(AdamW::new(0.1)), device)
    });
    let mut states = Vec::new();
    for ((mut model, mut optimizer, device), failures) in [(calm, 0), (troubled, 2)] {
        for attempt in 0..failures + 3 {
            get_client(device).unwrap().set_memory_budget((attempt < failures).then_some(BYTES / 2));
            let grads = model.forward(&Tensor::ones([1, 128], DType::F32, device)).pow(2).sum_all().backward().unwrap();
            assert_eq!(optimizer.step(&mut model, &grads).is_err(), attempt < failures);
        }
        states.push(state(&model));
    }
    assert!(states[0] == states[1]);
}

#[test]
fn state_that_cannot_follow_its_parameter_to_another_device_is_kept() {
    let mut states = Vec::new();
    for has_room in [true, false] {
        let [here, there] = fresh();
        let mut optimizer = Optimizer::new(AdamW::new(0.1));
        let mut model = params(&[here]);
        let grads = gradients(&model);
        optimizer.step(&mut model, &grads).unwrap();
        let mut model = model.to_device(there);
        let grads = gradients(&model);
        if !has_room {
            leave_room(there, BYTES);
            assert_eq!(optimizer.step(&mut model, &grads).unwrap_err().kind(), ErrorKind::OutOfMemory);
            get_client(there).unwrap().set_memory_budget(None);
        }
        optimizer.step(&mut model, &grads).unwrap();
        states.push(state(&model));
    }
    assert!(states[0] == states[1]);
}

#[test]
fn a_panic_in_a_step_leaves_the_weights() {
    alone(&[("CONSORT_CHECK", "panic")], || {
        for room in [BYTES, 3 * BYTES] {
            let [device] = fresh();
            let mut model = params(&[device]);
            let grads = gradients(&model);
            let mut optimizer = Optimizer::new(AdamW::new(0.1));
            leave_room(device, room);
            catch_unwind(AssertUnwindSafe(|| optimizer.step(&mut model, &grads))).unwrap_err();
            get_client(device).unwrap().set_memory_budget(None);
            assert!(state(&model) == [1.0; ELEMENTS]);
            optimizer.step(&mut model, &grads).unwrap();
        }
    });
}

#[track_caller]
fn assert_short_and_ours(error: &Error) {
    assert_eq!((error.kind(), error.location().unwrap().file()), (ErrorKind::OutOfMemory, file!()), "{error}");
    let text = error.to_string();
    let holders = text.find("; largest holders").map_or(0, |start| text.rfind(" (").unwrap() - start);
    assert!(text.len() - holders < 400 && holders < 250, "{error}");
}

#[test]
fn running_out_of_memory_anywhere_in_a_step_keeps_to_the_budget_and_names_the_callers_line() {
    const COUNT: usize = 40;
    let mut failures = 0;
    for quarters in 5..24 {
        let budget = quarters * COUNT * BYTES / 4;
        let [plain, parallel] = fresh();
        let model = params(&[plain; COUNT]);
        let mut trainer = DataParallel::new(params(&[parallel; COUNT]), AdamW::new(0.1), &[parallel]).unwrap();
        let _snapshots = (model.detached(), trainer.model().detached());
        [plain, parallel].iter().for_each(|&device| get_client(device).unwrap().set_memory_budget(budget));
        let grads = loss(&model).backward().unwrap();
        let outcomes = [
            Optimizer::new(AdamW::new(0.1)).step(&mut model.clone(), &grads),
            pollster::block_on(Optimizer::new(AdamW::new(0.1)).step_async(&mut model.clone(), &grads)),
            trainer.step(&vector(&[0.0], parallel), |model, _: &Shard<Tensor>| loss(model)).map(drop),
        ];
        for error in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
            assert_short_and_ours(error);
            failures += 1;
        }
        for device in [plain, parallel] {
            assert!(get_client(device).unwrap().memory().unwrap().peak_bytes <= budget, "{quarters} quarters");
        }
    }
    assert!(failures > 30, "{failures}");
}
