//! LSTM and GRU.

use consort::nn::{Gru, Lstm, Module, Param, RnnOptions};
use consort::{DType, ErrorKind, Tensor};

use crate::values::{assert_close, close, failure, floats, tested, wave};

fn deep() -> RnnOptions {
    RnnOptions::default().layers(2).bidirectional(true)
}

fn with_waves<M: Module>(mut layer: M) -> M {
    for (number, (_, param)) in layer.parameters_mut().into_iter().enumerate() {
        param.set(&(wave(param.shape(), number, tested()) * 0.5)).unwrap();
    }
    layer
}

fn lengths(values: &[i64]) -> Tensor {
    Tensor::from_slice(values, [values.len()], tested())
}

fn digest(x: &Tensor) -> Tensor {
    (x * wave(x.shape(), 1, tested())).sum_all()
}

/// The digests of the outputs; of their gradients for the input, the state and two parameters; and of the gradients of the
/// first one's squares. The input's padding is NaN.
fn digests(layer: &impl Module, run: impl Fn(&Tensor, &Tensor, &Tensor) -> Vec<Tensor>) -> Tensor {
    let lengths = lengths(&[2, 5, 1]);
    let is_padding = Tensor::arange(0, 5, 1, tested()).ge(lengths.unsqueeze(1)).unsqueeze(2);
    let x = wave(&[3, 5, 3], 20, tested()).masked_fill(&is_padding, f32::NAN).requires_grad();
    let hidden = wave(&[4, 3, 4], 21, tested()).requires_grad();
    let params = layer.parameters();
    let param = |name| &**params.iter().find(|(own, _)| own == name).unwrap().1;
    let inputs = [&x, &hidden, param("weight_hh_l0_reverse"), param("bias_hh_l1")];
    let mut all: Vec<Tensor> = run(&x, &hidden, &lengths).iter().map(digest).collect();
    let loss = Tensor::stack(&all, 0).sum_all();
    let tracked = loss.grad(inputs).unwrap();
    let [first, second] = [loss, tracked[0].pow(2).sum_all()].map(|loss| loss.backward_retaining().unwrap());
    for (input, tracked) in inputs.iter().zip(&tracked) {
        assert_close(tracked, &floats(first.get(input).unwrap()));
    }
    all.extend([first, second].iter().flat_map(|grads| inputs.map(|input| digest(grads.get(input).unwrap()))));
    Tensor::stack(&all, 0)
}

/// The expected numbers are PyTorch's, in `f64`, on packed sequences.
#[test]
fn stacked_layers_in_both_directions_with_lengths_match_pytorch_to_the_second_derivative() {
    let lstm = with_waves(Lstm::new(3, 4, deep(), tested()));
    let got = digests(&lstm, |x, hidden, lengths| {
        let (y, (hidden, cell)) = lstm.forward(x, Some((hidden, &wave(&[4, 3, 4], 22, tested()))), Some(lengths));
        vec![y, hidden, cell]
    });
    assert_close(
        &got,
        &[
            2.97894, -2.23486, -4.795057, 0.700205, -0.843641, -0.024921, -0.121719, 0.186229, -0.59262, -1.3006,
            0.236023,
        ],
    );

    let gru = with_waves(Gru::new(3, 4, deep(), tested()));
    let got = digests(&gru, |x, hidden, lengths| <[_; 2]>::from(gru.forward(x, Some(hidden), Some(lengths))).into());
    assert_close(
        &got,
        &[8.7733, -0.670116, -1.279301, 5.122343, 1.815283, -0.620193, 0.238862, 0.637409, -0.194834, 0.214433],
    );
}

#[test]
fn a_sequence_can_be_read_in_pieces_and_in_a_half_type() {
    let lstm = with_waves(Lstm::new(3, 4, RnnOptions::default().layers(2).without_bias(), tested()));
    assert!(lstm.state_dict().keys().eq(["weight_hh_l0", "weight_hh_l1", "weight_ih_l0", "weight_ih_l1"]));
    let x = wave(&[2, 5, 3], 0, tested());
    let whole = floats(&lstm.forward(&x, None, None).0);
    let (head, (hidden, cell)) = lstm.forward(&x.slice((.., ..4)), None, None);
    let (tail, _) = lstm.forward(&x.slice((.., 4..)), Some((&hidden, &cell)), None);
    assert_close(&Tensor::cat(&[head, tail], 1), &whole);

    let half = lstm.to_dtype(DType::BF16);
    let (y, _) = half.forward(&x.cast(DType::BF16), None, None);
    assert!(y.dtype() == DType::BF16 && close(&floats(&y), &whole, 2e-2));
    let [narrow, wide] = [(&half, y), (&lstm, lstm.forward(&x, None, None).0)]
        .map(|(layer, y)| floats(y.sum_all().backward().unwrap().get(layer.parameters()[1].1).unwrap()));
    assert!(close(&narrow, &wide, 3e-2), "{narrow:?} is not {wide:?}");
}

#[test]
fn dropout_comes_between_layers_and_only_in_training() {
    let x = wave(&[2, 5, 3], 0, tested());
    let output = |options: RnnOptions, trains: bool| {
        let mut gru = with_waves(Gru::new(3, 4, options, tested()));
        if !trains {
            gru.eval();
        }
        floats(&gru.forward(&x, None, None).0)
    };
    assert_ne!(output(deep().dropout(0.5), true), output(deep(), true));
    assert_eq!(output(deep().dropout(0.5), false), output(deep(), true));
    assert_eq!(output(deep().layers(1).dropout(0.5), true), output(deep().layers(1), true));
}

#[test]
fn mistakes_are_named() {
    let gru = Gru::new(3, 4, deep(), tested());
    let x = wave(&[2, 5, 3], 0, tested());
    let mistakes = [
        (gru.forward(&x, None, Some(&lengths(&[1, 6]))), "more than the input's"),
        (gru.forward(&x, None, Some(&lengths(&[-1, 2]))), "negative"),
        (gru.forward(&x, None, Some(&lengths(&[1]))), "must be [2]"),
        (gru.forward(&x, Some(&wave(&[2, 4, 4], 0, tested())), None), "must be [4, 2, 4]"),
        (gru.forward(&x.slice(0), None, None), "[batch, length, features]"),
        (gru.forward(&x.slice((.., ..0)), None, None), "empty"),
        (gru.forward(&x.slice((.., .., ..2)), None, None), "takes 3 features"),
        (Gru::new(3, 4, deep().layers(usize::MAX), tested()).forward(&x, None, None), "1 to 1024 layers"),
    ];
    for ((outputs, state), cause) in mistakes {
        assert!(failure(&outputs).to_string().contains(cause), "{}", failure(&outputs));
        assert_eq!(failure(&state).operation(), Some("gru"));
    }
    assert_eq!(failure(&gru.forward(&x.cast(DType::I64), None, None).0).kind(), ErrorKind::DType);
}

#[test]
fn an_input_weight_with_the_wrong_number_of_gates_is_refused() {
    for rows in [16, 64] {
        let mut layer = Lstm::new(3, 8, RnnOptions::default().without_bias(), tested());
        *layer.parameters_mut().remove(0).1 = Param::new(wave(&[rows, 3], 0, tested()));
        let error = layer.forward(&wave(&[2, 5, 3], 1, tested()), None, None).0.check().unwrap_err();
        assert!(error.kind() == ErrorKind::Shape && error.to_string().contains("gates"), "{error}");
    }
}
