//! Small cases of each family of kernels, with their gradients, whose answers are known.

use consort::{AttentionOptions, ConvOptions, DType, Device, Generator, Result, Tensor};

/// A function of three inputs.
pub(super) struct Case {
    pub name: &'static str,
    shapes: [&'static [usize]; 3],
    function: fn(&[Tensor; 3]) -> Tensor,
    /// The mean size of its result and of each input's gradient, as PyTorch finds them in `f64`.
    known: [f32; 4],
}

pub(super) const CASES: [Case; 4] = [
    Case {
        name: "products",
        shapes: [&[48, 96], &[80, 96], &[80]],
        function: |[x, weight, bias]| x.linear(weight, Some(bias)),
        known: [2.54989, 2.38964, 1.84541, 3.1877],
    },
    Case {
        name: "convolution",
        shapes: [&[2, 8, 12, 12], &[16, 8, 3, 3], &[16]],
        function: |[image, weight, bias]| image.conv2d(weight, Some(bias), ConvOptions::default().padding(1)),
        known: [2.17508, 3.04425, 4.48663, 9.17676],
    },
    Case {
        name: "attention",
        shapes: [&[2, 2, 128, 64]; 3],
        function: |[query, key, value]| query.attention(key, value, AttentionOptions::default().causal(true)),
        known: [0.079079, 0.0270668, 0.0196809, 0.0673063],
    },
    Case {
        name: "rows",
        shapes: [&[48, 96], &[96], &[96]],
        function: |[x, weight, bias]| x.layer_norm(Some(weight), Some(bias), 1e-5).log_softmax(1),
        known: [4.86182, 0.412551, 2.69657, 3.36899],
    },
];

/// Multiples of 1/64 from -1 to 1, in no simple order. Every float dtype holds them exactly.
fn input(number: usize, shape: &[usize], device: Device) -> Tensor {
    let value = |index: usize| (((index + 7 * number).pow(2) % 8191 * 31 + index) % 129) as f32 / 64.0 - 1.0;
    Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape, device)
}

impl Case {
    /// The result, and each input's gradient.
    pub(super) fn run(&self, device: Device, dtype: DType) -> Result<Vec<Vec<f32>>> {
        let inputs = [0, 1, 2].map(|number| input(number, self.shapes[number], device).cast(dtype).requires_grad());
        let result = (self.function)(&inputs);
        let grads = result.backward_with(&input(3, result.shape(), device))?;
        let all = [&result].into_iter().chain(inputs.iter().filter_map(|input| grads.get(input)));
        all.map(|x| x.cast(DType::F32).to_vec()).collect()
    }

    /// What is wrong with a device's answers, if anything. Their mean sizes must be the known ones, and each element the
    /// CPU's. `tolerance` is a share of a mean size.
    pub(super) fn fault(&self, device: Device, dtype: DType, tolerance: f32) -> Result<Option<String>> {
        let (all_got, all_wanted) = (self.run(device, dtype)?, self.run(Device::Cpu(0), DType::F32)?);
        for ((got, wanted), known) in all_got.iter().zip(all_wanted).zip(self.known) {
            let size = got.iter().map(|x| f64::from(x.abs())).sum::<f64>() as f32 / got.len() as f32;
            let is_close = |&(got, wanted): &(f32, f32)| (got - wanted).abs() <= tolerance * (wanted.abs() + known);
            if let Some((got, wanted)) =
                got.iter().copied().zip(wanted).chain([(size, known)]).find(|pair| !is_close(pair))
            {
                return Ok(Some(format!("{got} instead of {wanted}")));
            }
        }
        Ok(None)
    }
}

/// What is wrong with a device's random numbers, if anything. They must be Philox's, bit for bit.
pub(super) fn random_fault(device: Device) -> Result<Option<String>> {
    // The known answer of Random123, for a key and a counter of zeros.
    let known =
        [0x6627_e8d5u32, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8].map(|word| (word >> 8) as f32 / (1 << 24) as f32);
    let got = Generator::new(0).rand([4], device).to_vec::<f32>()?;
    Ok((got != known).then(|| format!("{got:?} instead of {known:?}")))
}
