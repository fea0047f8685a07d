//! The schemes, their text and their sizes.

use std::fmt;
use std::str::FromStr;

use super::ScaleType;
use crate::error::{ensure, error};
use crate::{Error, Result};

const MAX_TEXT: usize = 64;
const MAX_BLOCK: u32 = 1 << 16;
const FORMS: &str = "write int8, int4, int2 or fp4, then perhaps -b32 or -row, then -f32, -f16, -bf16 or -fp8, then \
                     -global; or one of nvfp4, q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, \
                     iq4_nl, iq4_xs and mxfp4";

/// How a tensor is quantized. It is parsed from text, in which case and surrounding spaces are ignored.
///
/// | Text | Scheme |
/// | --- | --- |
/// | `int8`, `int4`, `int2`, `fp4` | Symmetric values of that width, with one scale for the tensor |
/// | `int4-b32`, `int8-row` | A scale for each block of 32 values along the last dimension, or for each row |
/// | `int4-b32-f16` | Scales stored as `f16`, `bf16` or `fp8`, in place of `f32` |
/// | `int4-b32-fp8-global` | Two levels: `fp8` or `f16` scales that are relative to one `f32` scale |
/// | `nvfp4` | `fp4-b16-fp8-global` |
/// | `q8_0`, `q4_0` | GGUF's formats |
/// | `q4_1`, `q5_0`, `q5_1`, `q2_k` to `q6_k`, `iq4_nl`, `iq4_xs`, `mxfp4` | GGUF's formats that are read, but not made |
///
/// ```
/// let scheme: consort::Scheme = "FP4-b16-fp8-global".parse()?;
/// assert_eq!((scheme.to_string().as_str(), scheme.bits(), scheme.block_size()), ("nvfp4", 4, Some(16)));
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Scheme(pub(crate) Format);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    Plain(Plain),
    Gguf(Gguf),
}

/// A row is its codes, the first in the lowest bits, up to a whole byte; then its scales.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Plain {
    pub code: Code,
    pub span: Span,
    pub scale: ScaleType,
    pub global: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Code {
    Int8,
    Int4,
    Int2,
    /// E2M1.
    Fp4,
}

/// What one scale covers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Span {
    Tensor,
    Row,
    Block(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "these are GGUF's names")]
pub(crate) enum Gguf {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

const CODES: [(&str, Code); 4] = [("int8", Code::Int8), ("int4", Code::Int4), ("int2", Code::Int2), ("fp4", Code::Fp4)];
const SCALES: [(&str, ScaleType); 4] =
    [("f32", ScaleType::F32), ("f16", ScaleType::F16), ("bf16", ScaleType::BF16), ("fp8", ScaleType::Fp8)];
const NAMED: [(&str, Format); 14] = [
    ("nvfp4", Format::Plain(Plain { code: Code::Fp4, span: Span::Block(16), scale: ScaleType::Fp8, global: true })),
    ("q8_0", Format::Gguf(Gguf::Q8_0)),
    ("q4_0", Format::Gguf(Gguf::Q4_0)),
    ("q4_1", Format::Gguf(Gguf::Q4_1)),
    ("q5_0", Format::Gguf(Gguf::Q5_0)),
    ("q5_1", Format::Gguf(Gguf::Q5_1)),
    ("q2_k", Format::Gguf(Gguf::Q2_K)),
    ("q3_k", Format::Gguf(Gguf::Q3_K)),
    ("q4_k", Format::Gguf(Gguf::Q4_K)),
    ("q5_k", Format::Gguf(Gguf::Q5_K)),
    ("q6_k", Format::Gguf(Gguf::Q6_K)),
    ("iq4_nl", Format::Gguf(Gguf::IQ4_NL)),
    ("iq4_xs", Format::Gguf(Gguf::IQ4_XS)),
    ("mxfp4", Format::Gguf(Gguf::MXFP4)),
];

fn meaning<T: Copy>(table: &[(&str, T)], word: &str) -> Option<T> {
    table.iter().find(|(name, _)| *name == word).map(|(_, value)| *value)
}

fn word<T: PartialEq>(table: &[(&'static str, T)], value: T) -> Option<&'static str> {
    table.iter().find(|(_, listed)| *listed == value).map(|(name, _)| *name)
}

impl Code {
    #[inline]
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::Int8 => 8,
            Self::Int4 | Self::Fp4 => 4,
            Self::Int2 => 2,
        }
    }

    /// What the largest magnitude in a block is scaled to.
    pub(super) fn limit(self) -> f32 {
        if self == Self::Fp4 { 6.0 } else { ((1 << (self.bits() - 1)) - 1) as f32 }
    }

    #[inline]
    pub(crate) fn bytes(self, width: usize) -> usize {
        width.div_ceil(8 / self.bits())
    }
}

impl Gguf {
    /// The format that a GGUF file calls by this number.
    pub(crate) fn with_id(id: u32) -> Option<Self> {
        Some(match id {
            2 => Self::Q4_0,
            3 => Self::Q4_1,
            6 => Self::Q5_0,
            7 => Self::Q5_1,
            8 => Self::Q8_0,
            10 => Self::Q2_K,
            11 => Self::Q3_K,
            12 => Self::Q4_K,
            13 => Self::Q5_K,
            14 => Self::Q6_K,
            20 => Self::IQ4_NL,
            23 => Self::IQ4_XS,
            39 => Self::MXFP4,
            _ => return None,
        })
    }

    /// The values and the bytes in a block.
    #[inline]
    pub(crate) const fn block(self) -> (usize, usize) {
        match self {
            Self::Q8_0 => (32, 34),
            Self::Q4_0 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_NL => (32, 18),
            Self::IQ4_XS => (256, 136),
            Self::MXFP4 => (32, 17),
        }
    }
}

impl Scheme {
    /// The bits in one value, not counting scales.
    pub fn bits(self) -> usize {
        match self.0 {
            Format::Plain(plain) => plain.code.bits(),
            Format::Gguf(Gguf::Q8_0) => 8,
            Format::Gguf(Gguf::Q6_K) => 6,
            Format::Gguf(Gguf::Q5_0 | Gguf::Q5_1 | Gguf::Q5_K) => 5,
            Format::Gguf(Gguf::Q3_K) => 3,
            Format::Gguf(Gguf::Q2_K) => 2,
            Format::Gguf(_) => 4,
        }
    }

    /// How many values share a scale, unless a whole row or tensor does.
    pub fn block_size(self) -> Option<usize> {
        match self.0 {
            Format::Plain(Plain { span: Span::Block(size), .. }) => Some(size as usize),
            Format::Plain(_) => None,
            Format::Gguf(Gguf::Q2_K | Gguf::Q3_K | Gguf::Q6_K) => Some(16),
            Format::Gguf(_) => Some(32),
        }
    }

    /// Whether its scales are relative to a global one.
    pub fn is_two_level(self) -> bool {
        matches!(self.0, Format::Plain(Plain { global: true, .. }))
    }

    /// Refuses a scheme that is only read, and that [`quantize`](crate::Tensor::quantize) cannot make.
    pub fn check_writable(self) -> Result<()> {
        let writable = matches!(self.0, Format::Plain(_) | Format::Gguf(Gguf::Q8_0 | Gguf::Q4_0));
        ensure!(writable, Invalid, "{self} can be read but not made; of GGUF's formats, use q8_0 or q4_0");
        Ok(())
    }

    pub(crate) fn is_per_tensor(self) -> bool {
        matches!(self.0, Format::Plain(Plain { span: Span::Tensor, .. }))
    }

    /// Whether the rows are multiplied by one `f32`: the global scale, or the only one.
    pub(crate) fn has_factor(self) -> bool {
        self.is_two_level() || self.is_per_tensor()
    }

    /// The step that all its values are multiples of.
    pub(crate) fn unit(self) -> f32 {
        if matches!(self.0, Format::Plain(Plain { code: Code::Fp4, .. })) { 0.5 } else { 1.0 }
    }

    pub(crate) fn has_minimums(self) -> bool {
        matches!(self.0, Format::Gguf(Gguf::Q4_1 | Gguf::Q5_1 | Gguf::Q2_K | Gguf::Q4_K | Gguf::Q5_K))
    }

    /// How many values share a scale, in a row of this width.
    pub(crate) fn group(self, width: usize) -> usize {
        self.block_size().unwrap_or(width.max(1))
    }

    pub(crate) fn groups(self, width: usize) -> usize {
        width.div_ceil(self.group(width))
    }

    /// The size of a row of this many values, with its scales. GGUF's formats refuse one that is not whole blocks.
    pub fn row_bytes(self, width: usize) -> Result<usize> {
        ensure!(width <= usize::MAX / 16, Shape, "a row of {width} values is too long to address");
        match self.0 {
            Format::Plain(Plain { code, span: Span::Tensor, .. }) => Ok(code.bytes(width)),
            Format::Plain(Plain { code, scale, .. }) => Ok(code.bytes(width) + self.groups(width) * scale.size()),
            Format::Gguf(format) => {
                let (values, bytes) = format.block();
                let fits = width.is_multiple_of(values);
                ensure!(fits, Shape, "{self} has a block size of {values}, which does not divide a row of {width}");
                Ok(width / values * bytes)
            }
        }
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(text.len() <= MAX_TEXT, Invalid, "a scheme's text is longer than the limit of {MAX_TEXT} bytes");
        let refuse = |cause: &str| error!(Invalid, "{text:?} is not a quantization scheme: {cause}");
        let lowercase = text.trim().to_ascii_lowercase();
        if let Some(format) = meaning(&NAMED, &lowercase) {
            return Ok(Self(format));
        }
        let mut words = lowercase.split('-').peekable();
        let code = words.next().and_then(|word| meaning(&CODES, word)).ok_or_else(|| refuse(FORMS))?;
        let span = match words.next_if(|word| *word == "row" || (word.starts_with('b') && *word != "bf16")) {
            None => Span::Tensor,
            Some("row") => Span::Row,
            Some(block) => Span::Block(
                (block[1..].parse().ok().filter(|size| (1..=MAX_BLOCK).contains(size)))
                    .ok_or_else(|| refuse(&format!("a block must have from 1 to {MAX_BLOCK} values")))?,
            ),
        };
        let scale = words.next_if_map(|word| meaning(&SCALES, word).ok_or(word)).unwrap_or(ScaleType::F32);
        let global = words.next_if_eq(&"global").is_some();
        if words.next().is_some() {
            return Err(refuse(FORMS));
        }
        if global && (span == Span::Tensor || !matches!(scale, ScaleType::F16 | ScaleType::Fp8)) {
            return Err(refuse("a global scale goes with f16 or fp8 scales for each block or row"));
        }
        Ok(Self(Format::Plain(Plain { code, span, scale, global })))
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (None, Format::Plain(Plain { code, span, scale, global })) = (word(&NAMED, self.0), self.0) else {
            return f.pad(word(&NAMED, self.0).unwrap_or_default());
        };
        let block = self.block_size().map(|size| format!("b{size}"));
        let words = [
            word(&CODES, code),
            if span == Span::Row { Some("row") } else { block.as_deref() },
            word(&SCALES[1..], scale),
            global.then_some("global"),
        ];
        f.pad(&words.into_iter().flatten().collect::<Vec<_>>().join("-"))
    }
}

impl fmt::Debug for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Scheme> for String {
    fn from(scheme: Scheme) -> Self {
        scheme.to_string()
    }
}

impl TryFrom<String> for Scheme {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
