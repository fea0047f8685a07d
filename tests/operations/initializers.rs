//! `nn::init`.

use consort::nn::Param;
use consort::nn::init::{self, Fan};
use consort::{DType, Result, Tensor, get_client};

use crate::values::{close, floats, reserved};

fn initialized(shape: &[usize], initialize: impl Fn(&mut Param) -> Result<()>) -> Result<Tensor> {
    get_client(reserved(410))?.seed(0);
    let mut param = Param::new(Tensor::zeros(shape, DType::F32, reserved(410)));
    initialize(&mut param)?;
    assert!(!param.is_frozen());
    Ok(param.detach())
}

#[test]
fn each_has_its_mean_deviation_and_bounds() {
    type Initializer = fn(&mut Param) -> Result<()>;
    // The fan-in is 400 and the fan-out 800. A deviation that is cut at -1 and 2 has a mean of 0.2296 and one of 0.7209.
    let cases: [(Initializer, [f32; 2], Option<[f32; 2]>); 9] = [
        (|p| init::constant(p, 2.0), [2.0, 0.0], Some([2.0, 2.0])),
        (|p| init::uniform(p, 1.0, 4.0), [2.5, 0.866], Some([1.0, 4.0])),
        (|p| init::normal(p, -1.0, 0.5), [-1.0, 0.5], None),
        (|p| init::trunc_normal(p, 0.0, 1.0, [-1.0, 2.0]), [0.2296, 0.7209], Some([-1.0, 2.0])),
        (|p| init::trunc_normal(p, 0.0, 0.02, [-2.0, 2.0]), [0.0, 0.02], None),
        (|p| init::xavier_uniform(p, 2.0), [0.0, 0.08165], Some([-0.1414, 0.1414])),
        (|p| init::xavier_normal(p, 1.0), [0.0, 0.04082], None),
        (|p| init::kaiming_uniform(p, Fan::In, init::RELU_GAIN), [0.0, 0.07071], Some([-0.1225, 0.1225])),
        (|p| init::kaiming_normal(p, Fan::Out, init::leaky_relu_gain(1.0)), [0.0, 0.03536], None),
    ];
    for (number, (initialize, [mean, deviation], bounds)) in cases.into_iter().enumerate() {
        let x = initialized(&[200, 100, 2, 2], initialize).unwrap();
        let got = floats(&Tensor::stack(&[x.mean_all(), x.var([], 0.0).sqrt(), x.amin_all(), x.amax_all()], 0));
        assert!((got[0] - mean).abs().max((got[1] - deviation).abs()) <= 0.01 * deviation, "case {number}: {got:?}");
        assert!(bounds.is_none_or(|bounds| close(&got[2..], &bounds, 2e-3)), "case {number}: {got:?}");
    }
}

#[test]
fn orthogonal_rows_or_columns_have_the_length_of_the_gain() {
    for shape in [&[20, 20][..], &[5, 3, 4], &[30, 7]] {
        let x = initialized(shape, |param| init::orthogonal(param, 2.0)).unwrap().flatten(1, -1);
        let x = if shape == [30, 7] { x.transpose(0, 1) } else { x };
        let identity = Tensor::arange(0, x.shape()[0], 1, x.device()).one_hot(x.shape()[0]);
        assert!(close(&floats(&x.linear(&x, None)), &floats(&(identity * 4)), 1e-5), "{shape:?}");
    }
    assert_eq!(initialized(&[0, 3], |param| init::orthogonal(param, 1.0)).unwrap().numel(), 0);
}

#[test]
fn bad_settings_are_refused() {
    let refusals = [
        initialized(&[4], |param| init::xavier_normal(param, 1.0)),
        initialized(&[4], |param| init::orthogonal(param, 1.0)),
        initialized(&[4], |param| init::uniform(param, 1.0, 0.0)),
        initialized(&[4], |param| init::normal(param, 0.0, f64::NAN)),
        initialized(&[4], |param| init::trunc_normal(param, 0.0, 0.01, [1.0, 2.0])),
    ];
    assert!(refusals.iter().all(Result::is_err));
}
