//! What joining operations saves in training: the forward and backward pass of a block, with look-ahead on and off.
//!
//!     cargo bench --bench fusion
//!
//! `CONSORT_BENCH_DEVICES` lists the devices. It prints a line of JSON for each block, with times in milliseconds.

use std::time::Instant;

use consort::{ConvOptions, Device, Result, Tensor, get_client};

/// The two settings take turns, so that a slow spell of the machine's strikes both.
const ROUNDS: usize = 21;
const LAYERS: usize = 4;

/// A block's name, the shapes of its input and its weights, and one layer of it.
type Block = (&'static str, &'static [&'static [usize]], fn(Tensor, &[Tensor]) -> Tensor);

fn feed_forward(x: Tensor, weights: &[Tensor]) -> Tensor {
    x.linear(&weights[0], Some(&weights[1])).gelu_tanh().linear(&weights[2], None) + x
}

fn rectified(x: Tensor, weights: &[Tensor]) -> Tensor {
    (x.linear(&weights[0], Some(&weights[1])) + x).relu()
}

fn residual(x: Tensor, weights: &[Tensor]) -> Tensor {
    (x.conv2d(&weights[0], Some(&weights[1]), ConvOptions::default().padding(1)) + x).relu()
}

const BLOCKS: [Block; 5] = [
    ("residual layer, 262144 rows of 32", &[&[262_144, 32], &[32, 32], &[32]], rectified),
    ("feed-forward, 128 rows of 64", &[&[128, 64], &[256, 64], &[256], &[64, 256]], feed_forward),
    ("feed-forward, 32768 rows of 64", &[&[32768, 64], &[256, 64], &[256], &[64, 256]], feed_forward),
    ("feed-forward, 256 rows of 768", &[&[256, 768], &[3072, 768], &[3072], &[768, 3072]], feed_forward),
    ("residual convolution, 16 channels", &[&[128, 16, 64, 64], &[16, 16, 3, 3], &[16]], residual),
];

fn measure(device: Device, (name, shapes, layer): Block) -> Result<serde_json::Value> {
    let client = get_client(device)?;
    let leaves: Vec<Tensor> =
        shapes.iter().map(|shape| (Tensor::randn(shape, device) * 0.05).requires_grad()).collect();
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..2 * ROUNDS {
        // Off, on, on, off, so that neither always follows the other.
        let is_on = matches!(round % 4, 1 | 2);
        client.set_look_ahead(is_on);
        let start = Instant::now();
        let y = (0..LAYERS).fold(leaves[0].clone(), |x, _| layer(x, &leaves[1..]));
        let _grads = y.mean_all().backward()?;
        client.sync()?;
        times[usize::from(is_on)].push(start.elapsed().as_secs_f64() * 1e3);
    }
    let [apart, joined] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    Ok(serde_json::json!({"device": device, "block": name, "apart": apart, "joined": joined, "ratio": joined / apart}))
}

fn main() -> Result<()> {
    for device in std::env::var("CONSORT_BENCH_DEVICES").unwrap_or("cpu".into()).split(',') {
        for block in BLOCKS {
            println!("{}", measure(device.parse()?, block)?);
        }
    }
    Ok(())
}
