//! Properties that make their choices as they go, from a list of numbers that proptest generates and shrinks.

use std::ops::RangeInclusive;

use consort::{Device, Tensor};
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

const CHOICES: usize = 512;

pub(crate) struct Choices {
    numbers: Vec<u16>,
    next: usize,
}

impl Choices {
    pub(crate) fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        self.next += 1;
        *range.start() + usize::from(self.numbers[self.next % CHOICES]) % range.count()
    }

    /// Shrinks toward the first option.
    pub(crate) fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.within(0..=options.len() - 1)].clone()
    }

    pub(crate) fn one_in(&mut self, chances: usize) -> bool {
        self.within(1..=chances) == chances
    }

    pub(crate) fn sizes<const N: usize>(&mut self, range: RangeInclusive<usize>) -> [usize; N] {
        std::array::from_fn(|_| self.within(range.clone()))
    }

    /// Values from -2 to 2, for a single choice.
    pub(crate) fn floats(&mut self, shape: &[usize], device: Device) -> Tensor {
        consort::Generator::new(self.within(0..=9999) as u64).rand(shape, device) * 4 - 2
    }

    /// The same choices from this point on.
    pub(crate) fn fork(&self) -> Self {
        Self { numbers: self.numbers.clone(), next: self.next }
    }
}

/// Runs a property on the same `cases` every time. Each `name` has cases of its own.
pub(crate) fn check(name: &str, cases: u32, property: impl Fn(&mut Choices)) {
    let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&proptest::collection::vec(any::<u16>(), CHOICES), |numbers| {
        property(&mut Choices { numbers, next: 0 });
        Ok(())
    });
    if let Err(TestError::Fail(reason, _) | TestError::Abort(reason)) = outcome {
        panic!("{name}: {reason}");
    }
}
