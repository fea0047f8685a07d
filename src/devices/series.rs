//! The coefficients of the engines' elementary functions, lowest power first.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// `2 atanh(s) / s`, in `s²`.
pub(super) const LOG: [f32; 5] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0];

/// `sin(x) / x` and `cos(x)`, in `x²`.
pub(super) const SIN: [f32; 5] = [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
pub(super) const COS: [f32; 6] = [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0];

/// A fit of `atan(x) / x`, in `x²`, for `x` up to 1.
pub(super) const ATAN: [f32; 8] =
    [1.0, -0.3333239, 0.19974214, -0.14041327, 0.09968469, -0.06020307, 0.02473402, -0.004822521];

/// A fit of `erf(x) / x`, in `x²`, for `x` below 1, where subtracting from one would lose digits.
pub(super) const ERF: [f32; 7] =
    [FRAC_2_SQRT_PI, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855, 7.8824974e-05];

/// A least-squares fit of `erfc(x) exp(x²) / t` at Chebyshev nodes, in `t = 1 / (1 + 0.4 x)`.
pub(super) const ERFC: [f32; 9] =
    [0.22563913, 0.22635585, 0.20253582, 0.19076546, 0.08612751, 0.078477584, 0.092486046, -0.14452042, 0.042133074];

/// The tanh form of GELU is `x * sigmoid(x * (a + b x²))`.
pub(super) const GELU_A: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
pub(super) const GELU_B: f32 = GELU_A * 0.044715;
