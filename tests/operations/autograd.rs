//! The backward pass itself: deep graphs, second passes, rules of one's own, and recomputing.

use std::sync::atomic::{AtomicBool, Ordering};

use consort::nn::{BatchNorm2d, Linear, Module};
use consort::{DType, Device, ErrorKind, Result, Tensor, get_client, recompute};

use crate::values::{assert_close, failure, floats, list, live_bytes, tested, wave};

#[test]
fn a_very_deep_graph_drops_and_differentiates() -> Result<()> {
    let x = Tensor::ones([1], DType::F32, Device::Cpu(70)).requires_grad();
    let chain = || {
        (0..200_000).fold(x.clone(), |y, depth| match depth % 4 {
            0 => y + &x,
            1 => y.slice(..),
            2 => y.with_gradient(&[&y], |grad| vec![grad.clone()]),
            _ => y.relu(),
        })
    };
    drop(chain());
    assert_eq!(floats(chain().backward()?.get(&x).unwrap()), [50_001.0]);
    Ok(())
}

#[test]
fn a_second_pass_needs_the_first_to_retain() -> Result<()> {
    let x = list(&[1.0, 2.0]).requires_grad();
    let (loss, line) = ((&x * &x).sum_all(), line!());
    let mut grads = loss.backward_retaining()?;
    grads.accumulate(loss.backward()?);
    assert_eq!(floats(grads.get(&x).unwrap()), [4.0, 8.0]);
    let error = loss.backward().unwrap_err();
    assert_eq!((error.kind(), error.location().unwrap().line()), (ErrorKind::Autograd, line));
    assert!(error.to_string().contains("backward_retaining"), "{error}");
    Ok(())
}

#[test]
fn backward_refuses_what_it_cannot_start_from() {
    let x = list(&[1.0, 2.0]).requires_grad();
    for (outcome, kind) in [
        (x.backward(), ErrorKind::Autograd),
        (x.detach().sum_all().backward(), ErrorKind::Autograd),
        (x.backward_with(&list(&[1.0])), ErrorKind::Shape),
        (x.backward_with(&x.to(Device::Cpu(1))), ErrorKind::Device),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.operation()), (kind, Some("backward")));
        assert_eq!(error.location().unwrap().file(), file!());
    }
}

#[test]
fn a_failure_on_the_device_reaches_the_gradients() -> Result<()> {
    let (x, ids) = (list(&[1.0, 2.0]).requires_grad(), Tensor::from_vec(vec![2i64], [1], tested()));
    let ignoring = x.with_gradient(&[&x], |_| vec![list(&[1.0, 1.0])]);
    for y in [&x, &ignoring] {
        let grads = (y + list(&[0.0]).index_select(0, &ids)).sum_all().backward()?;
        assert_eq!(failure(grads.get(&x).unwrap()).kind(), ErrorKind::Index);
    }
    Ok(())
}

#[test]
fn backward_releases_saved_tensors_while_the_loss_lives() -> Result<()> {
    let device = Device::Cpu(71);
    let x = wave(&[1024], 0, device).requires_grad();
    let loss = (0..10).fold(x.clone(), |y, _| y.tanh()).sum_all();
    assert!(live_bytes(device) > 11 * 4096);
    drop(loss.backward()?);
    assert!(live_bytes(device) < 2 * 4096);
    Ok(())
}

#[test]
fn a_rule_of_ones_own_replaces_the_tracked_one_and_is_checked() -> Result<()> {
    let (a, b) = (list(&[1.0, 2.0]).requires_grad(), list(&[3.0]).cast(DType::F16).requires_grad());
    let y = (&a * &b).with_gradient(&[&a, &b], |grad| vec![grad * 10, grad.sum_keepdim(0)]);
    let grads = y.backward_with(&list(&[1.0, -3.0]))?;
    assert_eq!((floats(&y), floats(grads.get(&a).unwrap())), (vec![3.0, 6.0], vec![10.0, -30.0]));
    assert_eq!((floats(grads.get(&b).unwrap()), grads.get(&b).unwrap().dtype()), (vec![-2.0], DType::F16));
    let rules: [fn(&Tensor) -> Vec<Tensor>; 3] =
        [|_| Vec::new(), |grad| vec![grad.sum_all()], |grad| vec![grad.to(Device::Cpu(1))]];
    for rule in rules {
        let error = a.with_gradient(&[&a], rule).sum_all().backward().unwrap_err();
        assert_eq!((error.kind(), error.operation()), (ErrorKind::Autograd, Some("with_gradient")));
    }
    Ok(())
}

fn block(layer: &Linear, inputs: &[Tensor]) -> Tensor {
    layer.forward(&inputs[0]).gelu().dropout(0.3).tanh() + &inputs[0]
}

#[test]
fn recomputing_gives_the_same_gradients_and_draws_in_less_memory() -> Result<()> {
    let device = Device::Cpu(72);
    let (layer, x) = (Linear::new(16, 16, device), wave(&[256, 16], 0, device).requires_grad());
    let run = |twice: fn(&Linear, &Tensor) -> Tensor| -> Result<_> {
        get_client(device)?.seed(5);
        let y = twice(&layer, &twice(&layer, &x));
        let (saved, grads) = (live_bytes(device), y.mean(0).sum_all().backward()?);
        let [of_x, of_weight] = [&x, &layer.weight].map(|leaf| grads.get(leaf).unwrap().to(tested()) * 1);
        Ok((saved, [y.to(tested()).detach() * 1, of_x, of_weight, Tensor::rand([4], device).to(tested()) * 1]))
    };
    let (plain_bytes, plain) = run(|layer, x| block(layer, &[block(layer, std::slice::from_ref(x))]))?;
    let flat = run(|layer, x| recompute(layer, &[&recompute(layer, &[x], block)], block))?;
    let nested = run(|layer, x| recompute(layer, &[x], |layer, x| block(layer, &[recompute(layer, &[&x[0]], block)])))?;
    for (bytes, results) in [flat, nested] {
        assert!(bytes < plain_bytes / 2, "{bytes} against {plain_bytes}");
        results.iter().zip(&plain).for_each(|(actual, expected)| assert_close(actual, &floats(expected)));
    }
    Ok(())
}

#[test]
fn recomputing_updates_buffers_once() -> Result<()> {
    let (plain, recomputed, x) =
        (BatchNorm2d::new(2, tested()), BatchNorm2d::new(2, tested()), wave(&[2, 2, 2, 2], 0, tested()));
    plain.forward(&x).wait()?;
    let grads = recompute(&recomputed, &[&x], |norm, x| norm.forward(&x[0])).sum_all().backward()?;
    assert_eq!(floats(grads.get(&recomputed.bias).unwrap()), [8.0, 8.0]);
    let state = |norm: &BatchNorm2d| norm.state_dict().values().map(floats).collect::<Vec<_>>();
    assert_eq!(state(&recomputed), state(&plain));
    Ok(())
}

#[test]
fn a_recomputed_block_that_changes_its_mind_is_an_error() {
    let (x, again) = (list(&[1.0, 2.0]).requires_grad(), AtomicBool::new(false));
    let y = recompute(&(), &[&x], move |(), x| x[0].repeat([1 + usize::from(again.swap(true, Ordering::Relaxed))]));
    let error = y.sum_all().backward().unwrap_err();
    assert_eq!((error.kind(), error.operation()), (ErrorKind::Autograd, Some("recompute")));
}

#[test]
fn gradients_from_a_cotangent_of_any_size_fail_if_the_result_does() {
    for len in [3, 1 << 16] {
        let here = Tensor::zeros([len], DType::F32, Device::Cpu(0)).requires_grad();
        let there = Tensor::zeros([len], DType::F32, Device::Cpu(1)).requires_grad();
        let cotangent = Tensor::full([len], 2, DType::F32, Device::Cpu(0));
        for (index, expected) in [(0, Ok(vec![2.0; len])), (-5 - len as i64, Err(ErrorKind::Index))] {
            // The gradients do not depend on what is picked, but the result does.
            let picked = cotangent.index_select(0, &Tensor::from_slice(&[index], [1], Device::Cpu(0)));
            let grads = (&here + there.to(Device::Cpu(0)) + picked).backward_with(&cotangent).unwrap();
            for leaf in [&here, &there] {
                assert_eq!(grads.get(leaf).unwrap().to_vec::<f32>().map_err(|error| error.kind()), expected);
            }
        }
    }
}
