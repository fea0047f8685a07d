//! What the suites cannot reach on `tch-cpu`: our side of `tch-cuda`.
//!
//! libtorch cannot run on the emulator. Its stand-in here does as it does: it allocates with `cuMemAlloc`, and works on
//! the default stream of the primary context.

use std::ptr::null_mut;
use std::sync::Arc;
use std::task::Waker;

use bytemuck::cast_slice;
use cudarc::driver::{result, sys};
use half::{bf16, f16};
use parking_lot::{Mutex, MutexGuard};
use tch::Kind;

use super::bindings::runtime;
use super::philox::Philox;
use super::random::Places;
use crate::devices::cuda::{Allocation, Gpu, Part, Span};
use crate::devices::{OnDevice, communicator, cpu, crosses_host, nvidia};
use crate::ops::{Dims, Distribution, Draw, Dropout, Op, Spec};
use crate::{DType, Device, Result};

/// A device has one `Gpu` at a time, so the tests take turns.
fn open<const N: usize>() -> ([Arc<Gpu>; N], MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    assert!(nvidia::survey().unwrap().len() >= N);
    (std::array::from_fn(|index| Gpu::beside_libtorch(index as u32).unwrap()), turn)
}

/// Memory of libtorch's. It is never freed.
struct Foreign {
    gpu: Arc<Gpu>,
    address: u64,
    bytes: usize,
    /// Each span holds a clone.
    loans: Arc<()>,
}

impl Foreign {
    /// Uploads the bytes, and queues a copy of them as libtorch would queue a kernel.
    fn new(gpu: &Arc<Gpu>, index: i32, data: &[u8]) -> Result<Self> {
        let uploaded = gpu.upload(data, data.len())?;
        // SAFETY: the context is retained for good, and the copy lies within both allocations. The upload is freed
        // behind it, in the same stream.
        let address = unsafe {
            result::ctx::set_current(result::primary_ctx::retain(index).unwrap()).unwrap();
            let address = result::malloc_sync(data.len()).unwrap();
            sys::cuMemcpyDtoDAsync_v2(address, uploaded.address, data.len(), null_mut()).result().unwrap();
            address
        };
        Ok(Self { gpu: gpu.clone(), address, bytes: data.len(), loans: Arc::default() })
    }

    fn lend(&self) -> Span {
        // SAFETY: the memory is never freed, and no test writes to it while it is lent.
        unsafe { Span::borrowed(&self.gpu, self.address, self.bytes, self.loans.clone()) }
    }

    fn is_lent(&self) -> bool {
        Arc::strong_count(&self.loans) > 1
    }

    fn read(&self) -> Result<Vec<u8>> {
        Ok(self.gpu.download(self.lend())?.wait()?.bytes().to_vec())
    }
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.chunks(4).map(bytemuck::pod_read_unaligned).collect()
}

fn read(gpu: &Gpu, memory: Allocation, bytes: usize) -> Result<Vec<f32>> {
    Ok(floats(gpu.download(Span::new(Arc::new(memory), 0, bytes))?.wait()?.bytes()))
}

#[test]
#[ignore = "needs a GPU: scripts/emulate-cuda"]
fn emulated_reads_follow_libtorchs_stream_and_hold_its_memory_until_they_end() -> Result<()> {
    let ([gpu], _turn) = open();
    let tensor = Foreign::new(&gpu, 0, &[1, 2, 3, 4])?;
    let reading = gpu.download(tensor.lend())?;
    assert!(tensor.is_lent());
    assert_eq!(reading.wait()?.bytes(), [1, 2, 3, 4]);
    assert!(!tensor.is_lent());
    // The end of a loan frees nothing.
    assert_eq!(tensor.read()?, [1, 2, 3, 4]);
    Ok(())
}

#[test]
#[ignore = "needs two GPUs: scripts/emulate-cuda --gpus 2"]
fn emulated_gpus_copy_and_sum_libtorchs_memory_without_the_host() -> Result<()> {
    let (gpus @ [_, _], _turn) = open();
    let devices = [Device::TchCuda(0), Device::TchCuda(1)];
    let tensors = [
        Foreign::new(&gpus[0], 0, cast_slice(&[1f32, 2.0, 3.0]))?,
        Foreign::new(&gpus[1], 1, cast_slice(&[10f32, 20.0, 30.0]))?,
    ];
    assert!(!crosses_host(devices[0], devices[1]) && crosses_host(devices[0], Device::Cuda(1)));
    let copy = gpus[0].send(tensors[0].lend(), 1, 12)?.expect("the link works").wait()?;
    assert!(copy.is_on(&gpus[1]) && !tensors[0].is_lent());
    assert_eq!(read(&gpus[1], copy, 12)?, [1.0, 2.0, 3.0]);

    let mut communicator = communicator(&devices).unwrap();
    let part = |tensor: &Foreign| Ok(Box::new(Part::new(tensor.lend(), Some(12))?) as OnDevice);
    communicator.start(tensors.iter().map(part).collect::<Result<_>>()?);
    assert!(tensors.iter().all(Foreign::is_lent));
    let sums = loop {
        match communicator.poll(Waker::noop()).map_err(|breakdown| breakdown.error)? {
            Some(sums) => break sums,
            None => std::thread::yield_now(),
        }
    };
    assert!(!tensors.iter().any(Foreign::is_lent));
    for (gpu, sum) in gpus.iter().zip(sums) {
        assert_eq!(read(gpu, *sum.downcast().unwrap(), 12)?, [11.0, 22.0, 33.0]);
    }
    Ok(())
}

const DRAW: Draw =
    Draw { distribution: Distribution::Uniform, key: 0x0123_4567_89ab_cdef, counter: 5 << 32 | 9, offset: 0 };

#[test]
#[ignore = "needs a GPU: scripts/emulate-cuda"]
fn emulated_draws_are_the_cpus() -> Result<()> {
    let ([gpu], _turn) = open();
    let philox = Philox::load(&gpu, 0)?;
    let integers = [(-3, 10), (i64::MIN, u64::MAX - 6)].map(|(low, span)| Distribution::Integer { low, span });
    for distribution in [Distribution::Uniform, Distribution::Normal].into_iter().chain(integers) {
        // The last one crosses into the upper word of a block's number.
        for (offset, count) in [(0, 1), (3, 2), (1, 1024), (6, 1025), ((4 << 32) - 7, 3000)] {
            let draw = Draw { distribution, offset, ..DRAW };
            let dtype = if integers.contains(&distribution) { DType::I64 } else { DType::F32 };
            let spec = Spec { dtype, shape: Dims::of(&[count]) };
            let expected = cpu::generate(&Op::Random(Box::new(draw), Box::new(spec)), &spec)?;
            let out = Foreign::new(&gpu, 0, &vec![0xff; spec.bytes()])?;
            // SAFETY: it has room for the draw.
            unsafe { philox.draw(&draw, out.address, count)? };
            let drawn = out.read()?;
            if distribution == Distribution::Normal {
                let [drawn, expected] = [&drawn, expected.bytes()].map(floats);
                assert!(drawn.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-6), "{draw:?}");
            } else {
                assert!(drawn == expected.bytes(), "{draw:?}");
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU: scripts/emulate-cuda"]
fn emulated_dropout_of_a_block_of_scores_is_the_cpus_in_every_dtype() -> Result<()> {
    let ([gpu], _turn) = open();
    let philox = Philox::load(&gpu, 0)?;
    let dropout = Dropout { draw: Draw { offset: 5, ..DRAW }, probability: 0.3, scale: 1.0 / 0.7 };
    // Queries 2 to 6 of 9, which see 41 keys of 43, in each of 7 heads.
    let (shape, places) = ([7, 5, 41], Places { first: 2 * 43, group_step: 9 * 43, row_step: 43 });
    let mut all = vec![0.0; 7 * 9 * 43];
    cpu::dropout_factors(&dropout, 0, &mut all);
    let rows = all.chunks(9 * 43).flat_map(|head| head.chunks(43).skip(2).take(5));
    let factors: Vec<f32> = rows.flat_map(|row| &row[..41]).copied().collect();
    // Every dtype holds these exactly.
    let values: Vec<f32> = (0..factors.len()).map(|index| (index % 200) as f32 / 8.0 - 9.0).collect();
    let expected: Vec<f32> = values.iter().zip(factors).map(|(value, factor)| value * factor).collect();
    let stored = |values: &[f32], dtype| -> Vec<u8> {
        match dtype {
            DType::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_ne_bytes()).collect(),
            DType::BF16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_ne_bytes()).collect(),
            _ => cast_slice(values).to_vec(),
        }
    };
    for from in [DType::F32, DType::F16, DType::BF16] {
        for to in [DType::F32, DType::F16, DType::BF16] {
            let x = Foreign::new(&gpu, 0, &stored(&values, from))?;
            let out = Foreign::new(&gpu, 0, &vec![0xff; values.len() * to.size()])?;
            // SAFETY: both have the shape's elements.
            unsafe { philox.drop_out(&dropout, [(x.address, from), (out.address, to)], shape, places)? };
            assert!(out.read()? == stored(&expected, to), "from {from} to {to}");
        }
    }
    Ok(())
}

#[test]
fn adopted_memory_lasts_as_long_as_any_view_of_it() {
    let mut values = vec![1f32, 2.0, 3.0];
    let (start, witness) = (values.as_mut_ptr().cast(), Arc::new(()));
    // SAFETY: the vector goes with the tensor, and its elements do not move.
    let bytes = unsafe { runtime::adopt(start, 12, tch::Device::Cpu, (values, witness.clone())) }.unwrap();
    let view = super::strided(&bytes.view_dtype(Kind::Float), &crate::ops::Layout::dense(Dims::of(&[3, 1]))).unwrap();
    drop(bytes);
    assert_eq!((view.double_value(&[2, 0]), Arc::strong_count(&witness)), (3.0, 2));
    drop(view);
    assert_eq!(Arc::strong_count(&witness), 1);
}
