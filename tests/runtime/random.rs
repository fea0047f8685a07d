//! Seeds and generators.

use std::thread;

use consort::{Device, Generator, Tensor, get_client};

use crate::harness::*;

#[test]
fn a_seed_gives_the_words_of_philox() {
    let words = [0x6627e8d5u32, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8];
    assert_eq!(
        floats(&Generator::new(0).rand([4], Device::Cpu(0))),
        words.map(|word| (word >> 8) as f32 / 16_777_216.0)
    );
}

#[test]
fn threads_with_their_own_generators_get_their_own_sequences() {
    let sequence = |seed| {
        let generator = Generator::new(seed);
        (0..200).flat_map(|_| floats(&generator.randn([5], Device::Cpu(0)))).collect::<Vec<_>>()
    };
    let together = [1, 2].map(|seed| thread::spawn(move || sequence(seed))).map(|thread| thread.join().unwrap());
    assert_eq!(together, [sequence(1), sequence(2)]);
    assert_ne!(together[0], together[1]);
}

#[test]
fn a_seed_reaches_running_actors_and_later_ones() {
    alone(&[], || {
        let draws = |device| {
            [3, 1 << 22].map(|len| [floats(&Tensor::rand([len], device)), floats(&Tensor::randn([len], device))])
        };
        let unseeded = floats(&Tensor::rand([3], Device::Cpu(0)));
        consort::seed(42);
        let (early, late) = (draws(Device::Cpu(0)), draws(Device::Cpu(1)));
        assert!(early == late && early[0][0] != unseeded);
        let moment =
            |values: &[f32], power| values.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / values.len() as f64;
        let [uniform, normal] = &early[1];
        assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)));
        for (values, power, expected) in
            [(uniform, 1, 0.5), (uniform, 2, 1.0 / 3.0), (normal, 1, 0.0), (normal, 2, 1.0)]
        {
            assert!((moment(values, power) - expected).abs() < 3e-3);
        }
    });
}

#[test]
fn draws_in_a_row_differ_everywhere_and_reseeding_replays_them() {
    let [device] = fresh();
    for len in [1, 7, 8] {
        for draw in [Tensor::rand as fn([usize; 1], Device) -> Tensor, Tensor::randn] {
            let pair = || {
                get_client(device).unwrap().seed(7);
                [draw([len], device), draw([len], device)]
            };
            let [first, again] = [pair(), pair()].map(|pair| pair.each_ref().map(floats));
            assert!(first[0].iter().all(|value| !first[1].contains(value)));
            assert_eq!(first, again);
        }
    }
}
