//! Joining operations and skipping dead ones saves work, and changes no value.

use consort::faults::Fault;
use consort::{ConvOptions, DType, Device, ErrorKind, Tensor, get_client};

use crate::choices::{Choices, check};
use crate::values::*;

/// Runs `queue` while the actor is held, so that it then sees all of it at once.
fn at_once<T>(device: Device, queue: impl FnOnce() -> T) -> T {
    let (client, stall) = (get_client(device).unwrap(), Fault::stall().inject(device));
    let _blocker = Tensor::zeros([1], DType::F32, device);
    while stall.strikes() == 0 {
        std::thread::yield_now();
    }
    let queued = queue();
    drop(stall);
    let _ = client.memory();
    queued
}

fn program(mut choices: Choices, device: Device) -> Vec<Tensor> {
    let size = choices.pick(if matches!(device, Device::Cpu(_)) { &[65, 64, 190, 300] } else { &[65, 64] });
    let dtype = choices.pick(&[DType::F32, DType::BF16, DType::F16]);
    let shapes: [&[usize]; 5] = [&[size, size], &[size, size], &[size], &[size, 1], &[]];
    let mut live: Vec<Tensor> =
        shapes.iter().cycle().take(8).map(|shape| choices.floats(shape, device).cast(dtype)).collect();
    let mut x = live.swap_remove(0);
    for _ in 0..24 {
        let other = choices.pick(&live);
        x = match choices.within(0..=19) {
            0 => x + other,
            1 => other * x,
            2 => &x * &x.tanh(),
            3 => 1.5 - x,
            4 => x.abs().pow(0.5),
            5 => x.maximum(other.transpose(0, -1).transpose(0, -1)),
            6 => x.transpose(0, 1).sigmoid() * x,
            7 => x.gelu() / 3,
            8 => x.sin() * x.gt(0),
            9 => x - live[4].transpose(0, -1),
            10 => (x.exp(), x).1,
            11 => x.matmul(&live[1]) / 8,
            12 => x.linear(&live[1], Some(&live[0])) / 8,
            13 => x.cast(choices.pick(&[DType::F32, DType::BF16, DType::F16])).sin().cast(dtype),
            14 => x.gt(other.clone()).where_cond(&x, choices.pick(&[-1, 0])),
            15 => (x.reshape(-1) * 0.75).reshape([size, size]),
            16 => x.lt(0.25).cast(dtype) - x,
            17 => {
                let filter = live[1].slice((..3, ..3)).reshape([1, 1, 3, 3]);
                let image = x.reshape([1, size, size]).conv2d(&filter, None, ConvOptions::default().padding(1));
                image.tanh().squeeze(0)
            }
            _ => (live.push(x.clone()), x.relu()).1,
        };
    }
    live.split_off(7).into_iter().chain([x]).collect()
}

#[test]
fn a_program_gives_the_same_values_with_and_without() {
    let device = reserved(82);
    let on_cpu = matches!(device, Device::Cpu(_));
    check("chains", if on_cpu { 100 } else { 12 }, |choices| {
        let [apart, joined] = [false, true].map(|on| {
            get_client(device).unwrap().set_look_ahead(on);
            at_once(device, || program(choices.fork(), device)).iter().flat_map(floats).collect::<Vec<_>>()
        });
        let same_bits = || joined.iter().map(|x| x.to_bits()).eq(apart.iter().map(|x| x.to_bits()));
        let furthest =
            || joined.iter().zip(&apart).max_by(|(a, b), (c, d)| (*a - *b).abs().total_cmp(&(*c - *d).abs()));
        // A GPU's compiler may fuse a product with a sum, which can tip the rounding of a half.
        assert!(if on_cpu { same_bits() } else { close(&joined, &apart, 2e-2) }, "{:?}", furthest());
        assert_eq!(live_bytes(device), 0);
    });
}

#[test]
fn a_training_step_gives_the_same_gradients_with_and_without() {
    let device = reserved(92);
    let on_cpu = matches!(device, Device::Cpu(_));
    let rows = if on_cpu { 600 } else { 32 };
    let leaves = [&[4, rows, 32][..], &[128, 32], &[128], &[32, 128], &[8, 4, 3, 3], &[8]];
    let leaves = leaves.map(|shape| (wave(shape, shape.len(), device) / 4).requires_grad());
    let [x, up, bias, down, filters, offsets] = &leaves;
    let [apart, joined] = [false, true].map(|on| {
        get_client(device).unwrap().set_look_ahead(on);
        let grads = at_once(device, || {
            let block = x.linear(up, Some(bias)).gelu().linear(down, None) + x;
            let image = block.conv2d(filters, Some(offsets), ConvOptions::default().padding(1)).silu();
            image.pow(2).mean_all().backward().unwrap()
        });
        leaves.iter().flat_map(|leaf| floats(grads.get(leaf).unwrap())).collect::<Vec<_>>()
    });
    assert!(apart.iter().any(|&grad| grad != 0.0));
    assert!(if on_cpu { joined == apart } else { close(&joined, &apart, 1e-5) });
}

#[test]
fn a_chain_needs_no_room_for_what_is_between_and_dead_work_none_at_all() {
    let (device, count) = (Device::Cpu(83), 1 << 14);
    let (client, x) = (get_client(device).unwrap(), wave(&[count], 0, device));
    client.set_memory_budget(2 * x.nbytes() + 4);
    for on in [true, false] {
        client.set_look_ahead(on);
        let y = at_once(device, || {
            let y = x.sin().pow(2) + x.cos().pow(2);
            drop(x.expand([9, count]).cumsum(0).exp());
            y
        });
        if on {
            assert_close(&y, &vec![1.0; count]);
            client.sync().unwrap();
        } else {
            assert_eq!(failure(&y).kind(), ErrorKind::OutOfMemory);
            assert_eq!(client.sync().unwrap_err().operation(), Some("cumsum"));
        }
    }
}

#[test]
fn an_unread_bad_index_is_still_reported_and_a_chain_inherits_a_failure() {
    let device = reserved(84);
    let table = wave(&[2, 4096], 0, device);
    let lookup = || table.index_select(0, &(Tensor::from_vec(vec![1i32], [1], device) + 1));
    at_once(device, || drop(lookup().exp()));
    assert_eq!(get_client(device).unwrap().sync().unwrap_err().kind(), ErrorKind::Index);
    let y = at_once(device, || (table.narrow(0, 0, 1).exp() * 2 + lookup()).tanh());
    assert_eq!(failure(&y).operation(), Some("index_select"));
}

#[test]
fn running_out_of_memory_is_laid_to_the_same_operation_with_and_without() {
    let device = Device::Cpu(85);
    let (client, x) = (get_client(device).unwrap(), wave(&[1 << 14], 0, device));
    client.set_memory_budget(x.nbytes() + 4);
    for on in [true, false] {
        client.set_look_ahead(on);
        let error = failure(&at_once(device, || (x.sin() + &x).tanh()));
        assert_eq!((error.kind(), error.operation()), (ErrorKind::OutOfMemory, Some("sin")));
    }
}
