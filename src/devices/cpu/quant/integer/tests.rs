//! Each set of instructions against the portable one, and that against the decoded weights.

use std::io::Write;

use super::instructions::Instructions;
use super::instructions::portable::Portable;
use super::{Rows, product_on};
use crate::Scheme;
use crate::quant::unpack::Unpacked;

const GGUF: &str = "q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4";
const CODES: [&str; 4] = ["int8", "int4", "int2", "fp4"];
const BLOCKS: [&str; 9] = ["", "-row-bf16", "-b32-f16", "-b96", "-b16-fp8", "-b48-f16", "-b8-bf16", "-b3", "-b21-fp8"];

/// A seeded source of bits.
struct Noise(u64);

impl Noise {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as u32
    }
}

struct Case {
    scheme: Scheme,
    width: usize,
    count: usize,
    stride: usize,
    bytes: Vec<u8>,
    x: Vec<f32>,
}

impl Case {
    /// The weights are any bytes that decode to moderate values. Nothing follows the last row.
    fn new(scheme: Scheme, [inputs, count, width]: [usize; 3], gap: usize, noise: &mut Noise) -> Self {
        let len = scheme.row_bytes(width).unwrap();
        let stride = len + gap;
        let mut bytes = vec![0; (count - 1) * stride + len];
        for row in bytes.chunks_mut(stride) {
            row.fill_with(|| noise.next() as u8);
            tame(scheme, width, &mut row[..len]);
        }
        // The first row's inputs are all at the limits of 16 bits.
        let value = |i| match noise.next() as i32 {
            bits if i < width => bits.signum() as f32,
            bits => bits as f32 / 1e9,
        };
        Self { scheme, width, count, stride, bytes, x: (0..inputs * width).map(value).collect() }
    }

    fn rows(&self) -> Rows<'_> {
        let Self { scheme, width, count, stride, .. } = *self;
        Rows { scheme, width, count, stride, len: scheme.row_bytes(width).unwrap(), bytes: &self.bytes }
    }

    fn product(&self, cpu: impl Instructions, x: &[f32]) -> Vec<f32> {
        let mut out = vec![f32::NAN; x.len() / self.width * self.count];
        product_on(cpu, x, self.rows(), &mut out).unwrap();
        out
    }

    fn name(&self) -> String {
        format!("{} inputs by {} x {} of {}", self.x.len() / self.width, self.count, self.width, self.scheme)
    }
}

/// Brings the exponents of a row's scales and minimums into a middling range.
fn tame(scheme: Scheme, width: usize, row: &mut [u8]) {
    use crate::quant::{Format, Gguf};

    let (scales, size, exponents): (_, _, &[usize]) = match scheme.0 {
        Format::Plain(plain) => (&mut row[plain.code.bytes(width)..], plain.scale.size(), &[plain.scale.size() - 1]),
        Format::Gguf(format @ Gguf::MXFP4) => {
            return row.iter_mut().step_by(format.block().1).for_each(|exponent| *exponent = 124 + *exponent % 8);
        }
        Format::Gguf(format @ Gguf::Q2_K) => (row, format.block().1, &[81, 83]),
        Format::Gguf(format @ (Gguf::Q3_K | Gguf::Q6_K)) => (row, format.block().1, &[format.block().1 - 1]),
        Format::Gguf(format) => (row, format.block().1, if scheme.has_minimums() { &[1, 3] } else { &[1] }),
    };
    for scale in scales.chunks_mut(size) {
        exponents.iter().for_each(|&at| scale[at] = scale[at] & 0x81 | 0x3c);
    }
}

/// Every scheme, with sizes on both sides of those of strips, panels, bands and tiles.
fn cases() -> Vec<Case> {
    let plain = CODES.iter().flat_map(|code| BLOCKS.map(|block| (format!("{code}{block}"), [1, 37, 531])));
    let gguf = GGUF.split(' ').map(|name| (name.to_string(), [256, 256, 768]));
    let mut noise = Noise(18);
    let mut cases = Vec::new();
    for (number, (name, [least, short, long])) in plain.chain(gguf).enumerate() {
        let sizes = [[1, 33, long], [1, 64, least], [2 + number % 12, 35, long], [2, 1, short], [3, 32, short]];
        for (gap, size) in sizes.into_iter().enumerate() {
            cases.push(Case::new(name.parse().unwrap(), size, gap % 2 * 5, &mut noise));
        }
    }
    cases.push(Case::new("q4_0".parse().unwrap(), [199, 70, 96], 0, &mut noise));
    cases.push(Case::new("q8_0".parse().unwrap(), [1, 700, 96], 0, &mut noise));
    cases
}

fn bits(values: Vec<f32>) -> Vec<u32> {
    values.into_iter().map(f32::to_bits).collect()
}

#[test]
fn products_are_those_of_the_decoded_weights() {
    for case in cases() {
        let Case { scheme, width, count, .. } = case;
        let out = case.product(Portable, &case.x);
        let mut unpacked = Unpacked::new(scheme, width);
        let mut weights = vec![0.0; width];
        for row in 0..count {
            unpacked.read(case.rows().row(row));
            unpacked.decode(&mut weights);
            let size: f64 = weights.iter().map(|&weight| f64::from(weight.abs())).sum();
            for (x, out) in case.x.chunks(width).zip(out.chunks(count)) {
                let exact: f64 = x.iter().zip(&weights).map(|(&x, &weight)| f64::from(x) * f64::from(weight)).sum();
                // The inputs are under 2.2, and rounding moves each by 2⁻¹⁶ of that.
                assert!((f64::from(out[row]) - exact).abs() <= size * 4e-5, "{}, row {row}", case.name());
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_as_among_others() {
    for case in cases() {
        let alone = case.x.chunks(case.width).flat_map(|row| case.product(Portable, row)).collect();
        assert_eq!(bits(alone), bits(case.product(Portable, &case.x)), "{}", case.name());
    }
}

/// Compares a set of instructions with the portable one, and says whether it could.
fn compare(name: &str, cpu: Option<impl Instructions>) {
    if let Some(cpu) = cpu {
        for case in cases() {
            let expected = case.product(Portable, &case.x);
            assert_eq!(bits(case.product(cpu, &case.x)), bits(expected), "{name}, {}", case.name());
        }
    }
    let outcome = if cpu.is_some() { "has the portable bits" } else { "NOT TESTED, as this processor lacks it" };
    // The test harness captures only what is printed with macros.
    writeln!(std::io::stderr(), "integer products, {name}: {outcome}").unwrap();
}

#[test]
fn all_instructions_give_the_same_bits() {
    #[cfg(target_arch = "x86_64")]
    {
        use super::instructions::model::{EvexVnni, ModelVnni};
        use super::instructions::x86::{Avx2, Avx512, Avx512Vnni, AvxVnni, Pairs, Ymm, Zmm};

        compare("AVX2", Avx2::detect().map(Ymm));
        compare("AVX-VNNI", AvxVnni::detect().map(Ymm));
        compare("AVX-VNNI, with AVX-512's form of its instruction", EvexVnni::detect().map(Ymm));
        compare("AVX-VNNI, with a model of its instruction", ModelVnni::detect().map(Ymm));
        compare("AVX-512", Avx512::detect().map(Zmm));
        compare("AVX512-VNNI", Avx512Vnni::detect().map(Zmm));
    }
    #[cfg(target_arch = "aarch64")]
    {
        use super::instructions::neon::Neon;

        compare("NEON", Some(Neon::BASELINE));
        compare("NEON with dot products", Neon::detect());
    }
}
