//! Inputs that tensor libraries are known to get wrong.

use consort::nn::{Embedding, KvCache, Linear, Module, Param};
use consort::train::{AdamW, Optimizer};
use consort::{AttentionOptions, DType, ErrorKind, Result, Tensor};

use crate::values::{assert_close, failure, floats, list, live_bytes, reserved, tested, wave};

fn square() -> Tensor {
    list(&[1.0, 2.0, 3.0, 4.0]).reshape([2, 2]) * 1
}

#[test]
fn an_empty_tensor_with_a_huge_batch_is_normalized_at_once() {
    let (y, mean, _) = Tensor::zeros([1usize << 46, 2, 0], DType::F32, tested()).batch_norm(None, None, 1e-5);
    assert!(floats(&y).is_empty() && floats(&mean).iter().all(|mean| mean.is_nan()));
}

#[test]
fn few_rows_by_a_half_matrix_equal_the_product_in_f32() {
    let whole = |shape: &[usize]| (wave(shape, 1, tested()) * 4).round();
    let (x, weight) = (whole(&[2, 3, 700]), whole(&[2, 131, 700]));
    for (weight, dtype) in [(weight.transpose(1, 2), DType::BF16), (weight.transpose(1, 2).contiguous(), DType::F16)] {
        let half =
            if dtype == DType::BF16 { weight.transpose(1, 2).cast(dtype).transpose(1, 2) } else { weight.cast(dtype) };
        assert_eq!(
            floats(&x.cast(dtype).matmul(&half).cast(DType::F32)),
            floats(&x.matmul(&weight).cast(dtype).cast(DType::F32))
        );
    }
}

#[test]
fn the_top_few_of_a_long_row_with_ties_are_the_start_of_its_stable_sort() {
    let x = (wave(&[3, 1000], 1, tested()) * 20).round();
    let indices = |x: Tensor| x.to_vec::<i64>().unwrap();
    for k in [1, 7, 100] {
        assert_eq!(indices(x.topk(k, 1).1), indices(x.sort(1, true).1.narrow(1, 0, k)));
    }
    assert_eq!(indices(x.argmax(1)), indices(x.topk(1, 1).1));
}

#[test]
fn adding_a_transpose_to_its_own_tensor_reads_the_old_values() {
    let (x, y, kept) = (square(), square(), square());
    let (x_transposed, y_transposed) = (x.transpose(0, 1), y.transpose(0, 1));
    for sum in [x + x_transposed, y_transposed + y, &kept + kept.transpose(0, 1), kept.clone() + kept.transpose(0, 1)] {
        assert_eq!(floats(&sum), [2.0, 5.0, 5.0, 8.0]);
    }
    assert_eq!(floats(&kept), [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn adam_steps_a_transposed_weight_as_it_does_a_dense_one() -> Result<()> {
    let step = |weight: Tensor| -> Result<Tensor> {
        let mut weight = Param::new(weight);
        // The gradient is a transposed view too.
        let grads = (weight.transpose(0, 1) * list(&[1.0, -2.0])).sum_all().backward()?;
        Optimizer::new(AdamW::new(0.1).weight_decay(0.0)).step(&mut weight, &grads)?;
        Ok(weight.detach())
    };
    let transposed = step(square().transpose(0, 1))?;
    assert_close(&transposed, &[0.9, 2.9, 2.1, 4.1]);
    assert_eq!(floats(&transposed), floats(&step(list(&[1.0, 3.0, 2.0, 4.0]).reshape([2, 2]))?));
    Ok(())
}

#[test]
fn empty_tensors_join_multiply_and_sum_but_have_no_maximum() {
    let (x, empty) = (wave(&[2, 3], 0, tested()), Tensor::zeros([2, 0], DType::F32, tested()));
    let joined = Tensor::cat(&[x.clone(), empty.clone()], 1);
    assert_eq!((joined.shape(), floats(&joined)), (x.shape(), floats(&x)));
    let product = empty.matmul(&Tensor::zeros([0, 3], DType::F32, tested()));
    assert_eq!((product.shape(), floats(&product)), (x.shape(), vec![0.0; 6]));
    assert_eq!(floats(&empty.sum_all()), [0.0]);
    assert_eq!(failure(&empty.amax_all()).kind(), ErrorKind::Shape);
}

#[test]
fn an_id_outside_an_embedding_is_named_with_the_bound() {
    let table = Embedding::new(10, 3, tested());
    for id in [10i64, -1, 12] {
        let error = failure(&table.forward(&Tensor::from_vec(vec![0, id], [2], tested())));
        assert_eq!((error.kind(), error.operation()), (ErrorKind::Index, Some("embedding")));
        let text = error.to_string();
        assert!(text.contains(&format!("index {id} ")) && text.contains("size 10"), "{text}");
        assert_eq!(floats(&table.forward(&Tensor::from_vec(vec![9i64], [1], tested()))), floats(&table.weight)[27..]);
    }
}

#[test]
fn causal_attention_is_the_same_at_once_and_against_a_cache() {
    let [query, key, value] = [0, 1, 2].map(|phase| wave(&[2, 2, 9, 4], phase, tested()));
    let (causal, mut cache) = (AttentionOptions::default().causal(true), KvCache::new());
    let pieces = [0..5, 5..6, 6..9].map(|tokens| {
        let [query, key, value] = [&query, &key, &value].map(|x| x.slice((.., .., tokens.clone())));
        let (keys, values) = cache.append(&key, &value);
        query.attention(&keys, &values, causal.clone())
    });
    assert_close(&Tensor::cat(&pieces, 2), &floats(&query.attention(&key, &value, causal)));
}

#[test]
fn a_query_that_sees_nothing_gives_zeros_and_finite_gradients() -> Result<()> {
    let seen = Tensor::from_vec(vec![true, false, true], [3, 1], tested());
    for (mask, dropout) in [(seen.clone(), 0.0), (seen.where_cond(0.0, f32::NEG_INFINITY), 0.0), (seen, 0.1)] {
        let inputs = [0, 1, 2].map(|phase| wave(&[1, 1, 3, 2], phase, tested()).requires_grad());
        let y = inputs[0].attention(&inputs[1], &inputs[2], AttentionOptions::default().mask(&mask).dropout(dropout));
        assert_eq!(floats(&y)[2..4], [0.0, 0.0]);
        let grads = y.sum_all().backward()?;
        assert!(inputs.iter().flat_map(|x| floats(grads.get(x).unwrap())).all(f32::is_finite));
    }
    Ok(())
}

#[test]
fn tanh_and_gelu_saturate() {
    assert_eq!(floats(&list(&[-100.0, 44.0, 100.0]).tanh()), [-1.0, 1.0, 1.0]);
    assert_close(&list(&[-20.0, 20.0]).gelu(), &[0.0, 20.0]);
    assert_close(&list(&[-20.0, 20.0]).gelu_tanh(), &[0.0, 20.0]);
}

#[test]
fn halves_accumulate_in_f32() {
    assert_eq!(floats(&Tensor::full([1024], 100, DType::F16, tested()).mean_all()), [100.0]);
    assert_eq!(floats(&Tensor::ones([4096], DType::F16, tested()).sum_all()), [4096.0]);
}

#[test]
fn an_integer_remainder_by_zero_fails_and_overflow_wraps() -> Result<()> {
    let x = Tensor::from_vec(vec![i64::MAX, i64::MIN], [2], tested());
    for remainder in [x.remainder(0), x.remainder(x.zeros_like())] {
        assert_eq!(failure(&remainder).kind(), ErrorKind::Invalid);
    }
    assert_eq!((&x + 1).to_vec::<i64>()?, [i64::MIN, i64::MIN + 1]);
    assert_eq!((&x * &x).to_vec::<i64>()?, [1, 0]);
    assert_eq!((-&x).to_vec::<i64>()?, [-i64::MAX, i64::MIN]);
    assert_eq!(x.abs().to_vec::<i64>()?, [i64::MAX, i64::MIN]);
    assert_eq!(x.remainder(-1).to_vec::<i64>()?, [0, 0]);
    assert_eq!(x.slice(..1).expand(2).sum_all().item::<i64>()?, -2);
    Ok(())
}

#[test]
fn an_impossible_shape_fails_alone() {
    assert_eq!(failure(&Tensor::zeros([1 << 40, 1 << 40], DType::F32, tested())).kind(), ErrorKind::Shape);
    assert_eq!(failure(&Tensor::zeros([1 << 55], DType::F32, tested())).kind(), ErrorKind::OutOfMemory);
    assert_eq!(floats(&Tensor::ones([2], DType::F32, tested())), [1.0, 1.0]);
}

#[test]
fn dropped_forward_passes_leave_no_memory_behind() {
    let device = reserved(10);
    let (layer, x) = (Linear::new(8, 8, device), wave(&[4, 8], 0, device));
    // The first use makes the weights.
    drop(layer.forward(&x));
    let before = live_bytes(device);
    for pass in 1..=10_000 {
        assert!(layer.forward(&x).tanh().sum_all().is_tracked());
        if pass % 1000 == 0 {
            assert_eq!(live_bytes(device), before);
        }
    }
}

#[test]
fn threads_that_share_a_parameter_get_their_own_gradients() {
    let weight = wave(&[5, 5], 0, tested()).requires_grad();
    let gradient = |thread| {
        let grads = wave(&[3, 5], thread, weight.device()).matmul(&weight).tanh().sum_all().backward().unwrap();
        floats(grads.get(&weight).unwrap())
    };
    std::thread::scope(|scope| {
        for (thread, serial) in [1, 2, 3, 4].map(|thread| (thread, gradient(thread))) {
            scope.spawn(move || (0..50).for_each(|_| assert_eq!(gradient(thread), serial)));
        }
    });
}

#[test]
fn clones_of_an_unread_model_have_its_weights() {
    let device = reserved(11);
    let copies = [false, true].map(|printed| {
        consort::get_client(device).unwrap().seed(3);
        let model = Linear::new(3, 2, device);
        if printed {
            assert!(format!("{model:?} {}", *model.weight).contains("tensor([["));
        }
        [model.clone(), model.clone(), model].map(|copy| copy.state_dict().values().map(floats).collect::<Vec<_>>())
    });
    assert!(copies.as_flattened().iter().all(|copy| *copy == copies[0][0]));
}
