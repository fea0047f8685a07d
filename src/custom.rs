//! Operations of your own, which are queued, prioritized, traced and contained as Consort's are.
//!
//! A [`CustomOp`] has a name and a shape rule, and then any of a decomposition into other operations, a closure for the
//! CPU, CUDA source, WGSL source and a gradient. docs/custom.md describes them all.
//!
//! ```
//! use consort::custom::CustomOp;
//! use consort::{Device, Tensor};
//!
//! let cube = CustomOp::new("cube", |inputs| Ok(vec![inputs[0].clone()]))
//!     .cpu(|call| {
//!         let x = call.input::<f32>(0)?;
//!         call.output::<f32>(0)?.iter_mut().zip(x).for_each(|(y, x)| *y = x * x * x);
//!         Ok(())
//!     })
//!     .decomposition(|x| vec![&x[0] * &x[0] * &x[0]])
//!     .gradient(|back| vec![Some(&back.grads[0] * back.inputs[0].pow(2) * 3)]);
//!
//! let x = Tensor::from_vec(vec![1.0f32, 2.0], [2], Device::default()).requires_grad();
//! let [y] = cube.apply(&[&x]);
//! assert_eq!(y.to_vec::<f32>()?, [1.0, 8.0]);
//! assert_eq!(y.sum_all().backward()?.get(&x).unwrap().to_vec::<f32>()?, [3.0, 12.0]);
//! # Ok::<(), consort::Error>(())
//! ```

pub use crate::ops::custom::{CpuCall, Launch, TensorSpec};
pub use crate::tensor::{Backward, CustomOp};
