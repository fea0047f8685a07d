//! Random programs on square matrices of small whole numbers, which every engine computes exactly, beside the same
//! steps in plain Rust.

use std::sync::Mutex;

use consort::custom::CustomOp;
use consort::{Device, Tensor};

/// SplitMix64.
pub(crate) struct Dice(pub u64);

impl Dice {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)]
            .iter()
            .fold(self.0, |x, &(shift, factor)| (x ^ x >> shift).wrapping_mul(factor));
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    pub(crate) fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }
}

/// A tensor, and the values that it must have unless it fails.
#[derive(Clone)]
pub(crate) struct Known {
    pub tensor: Tensor,
    pub values: Vec<f32>,
}

/// The larger is enough for operations to be joined.
const SIDES: [usize; 2] = [5, 64];

/// Tensors that any thread or job may have made, and any other may use, for each size.
#[derive(Default)]
pub(crate) struct Shelves([[Mutex<Option<Known>>; 4]; 2]);

impl Shelves {
    pub(crate) fn into_all(self) -> impl Iterator<Item = Known> {
        self.0.into_iter().flatten().filter_map(|shelf| shelf.into_inner().unwrap())
    }
}

/// On a CPU this gives way many times, so that it is often interrupted or stopped.
fn negated_slowly(x: &Tensor) -> Tensor {
    let op = CustomOp::new("negated", |inputs| Ok(inputs.to_vec())).decomposition(|x| vec![-&x[0]]).cpu(|call| {
        let x = call.input::<f32>(0)?;
        for (y, x) in call.output::<f32>(0)?.chunks_mut(512).zip(x.chunks(512)) {
            std::thread::yield_now();
            call.give_way()?;
            y.iter_mut().zip(x).for_each(|(y, x)| *y = -x);
        }
        Ok(())
    });
    let [y] = op.apply(&[x]);
    y
}

/// Queues a program, shelving some of its steps, and returns its result.
pub(crate) fn queue(dice: &mut Dice, devices: &[Device], shelves: &Shelves) -> Known {
    let size = dice.below(SIDES.len());
    let (n, shelves) = (SIDES[size], &shelves.0[size]);
    let operand = |dice: &mut Dice| {
        let shelved = shelves.get(dice.below(3 * shelves.len())).and_then(|shelf| shelf.lock().unwrap().clone());
        shelved.filter(|known| known.tensor.check().is_ok()).unwrap_or_else(|| {
            let values: Vec<f32> = (0..n * n).map(|_| dice.below(9) as f32 - 4.0).collect();
            Known { tensor: Tensor::from_slice(&values, [n, n], dice.pick(devices)), values }
        })
    };
    let mut x = operand(dice);
    for _ in 0..dice.below(12) {
        let (Known { tensor: a, values: p }, Known { tensor: b, values: q }) = (x, operand(dice));
        let (b, row) = (b.to(a.device()), dice.below(n));
        let each = |value: &dyn Fn(usize, usize) -> f32| (0..n * n).map(|i| value(i / n, i % n)).collect::<Vec<_>>();
        let [p, q] = [&p, &q].map(|values| move |i: usize, j: usize| values[i * n + j]);
        let (tensor, values) = match dice.below(9) {
            0 => (a.to(dice.pick(devices)), each(&p)),
            1 => (a.transpose(0, 1) - b, each(&|i, j| p(j, i) - q(i, j))),
            2 => (a * b + 1, each(&|i, j| p(i, j) * q(i, j) + 1.0)),
            3 => (a.relu() - b.slice(row), each(&|i, j| p(i, j).max(0.0) - q(row, j))),
            4 => (a.matmul(&b), each(&|i, j| (0..n).map(|k| p(i, k) * q(k, j)).sum())),
            5 => (a.slice_assign(row, &b.slice(0)), each(&|i, j| if i == row { q(0, j) } else { p(i, j) })),
            6 => (a.flip(0), each(&|i, j| p(n - 1 - i, j))),
            7 => (negated_slowly(&a), each(&|i, j| -p(i, j))),
            _ => (b.amax_keepdim(1) - a, each(&|i, j| (0..n).map(|k| q(i, k)).fold(f32::MIN, f32::max) - p(i, j))),
        };
        x = Known {
            tensor: tensor.maximum(-9).minimum(9),
            values: values.iter().map(|x| x.clamp(-9.0, 9.0)).collect(),
        };
        if let Some(shelf) = shelves.get(dice.below(4 * shelves.len())) {
            let _old = shelf.lock().unwrap().replace(x.clone());
        }
    }
    x
}
