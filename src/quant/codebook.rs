//! The values that four-bit codes stand for, in the GGUF formats whose steps are uneven.

/// The value of each code, before it is scaled.
pub(crate) type Codebook = [i8; 16];

/// For `iq4_nl` and `iq4_xs`.
pub(crate) const IQ4: Codebook = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of E2M1, which makes them integers. GGUF reads E2M1's negative zero as a positive one.
pub(crate) const MXFP4: Codebook = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
