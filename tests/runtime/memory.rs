//! What is held in memory, and when it goes back.

use consort::library::{FileLibrary, MemoryLibrary};
use consort::nn::{Conv2d, Embedding, Linear, LoadOptions, Module, Param};
use consort::{ConvOptions, DType, Device, ErrorKind, Memory, Tensor, get_client};

use crate::harness::*;

const MIB: usize = 1 << 20;

type Layer<'a> = &'a dyn Fn(&Tensor) -> Tensor;

fn memory(device: Device) -> Memory {
    get_client(device).unwrap().memory().unwrap()
}

#[test]
fn a_rule_saves_only_what_the_wanted_gradients_need() {
    let [device] = fresh();
    let fixed = |shape: &[usize]| Tensor::ones(shape, DType::F32, device);
    let (square, row, filters) = (fixed(&[64, 64]), fixed(&[64]), fixed(&[1, 1, 1, 1]));
    let tracked_row = row.requires_grad();
    let mut frozen = Linear::new(64, 64, device);
    frozen.freeze();
    frozen.forward(&square).wait().unwrap();
    let layers: [(&str, Layer); 9] = [
        ("linear", &|x| frozen.forward(x)),
        ("matmul", &|x| x.matmul(&square)),
        ("matmul on the right", &|x| square.matmul(x)),
        ("mul", &|x| x * &row),
        ("div", &|x| x / &row),
        ("remainder", &|x| x.remainder(&row)),
        ("conv", &|x| x.reshape([1, 1, 64, 64]).conv2d(&filters, None, ConvOptions::default()).reshape([64, 64])),
        ("a norm's bias", &|x| x.detach().layer_norm(None, Some(&tracked_row), 1e-5) + x),
        ("a batch norm's bias", &|x| x.detach().batch_norm(None, Some(&tracked_row), 1e-5).0 + x),
    ];
    for (name, layer) in layers {
        let input = fixed(&[64, 64]).requires_grad();
        let before = memory(device).live_bytes;
        let output = (0..20).fold(input.clone(), |x, _| layer(&x));
        assert!(memory(device).live_bytes - before < 3 * 4 * 64 * 64, "{name}");
        output.sum_all().backward().unwrap().get(&input).unwrap().wait().unwrap();
    }
}

#[test]
fn loading_into_a_new_model_peaks_at_the_model_and_one_tensor() {
    for (stored, wanted) in [(DType::F32, DType::F32), (DType::BF16, DType::F32), (DType::F32, DType::BF16)] {
        let [device] = fresh();
        let file = tempfile::NamedTempFile::new().unwrap();
        let ones = || Embedding::from_weight(Param::new(Tensor::ones([512, 512], stored, Device::Cpu(0))));
        [(); 8].map(|()| ones()).save(&file).unwrap();

        let mut model = [(); 8].map(|()| Embedding::new(512, 512, device)).to_dtype(wanted);
        model.freeze();
        let library = FileLibrary::open(&file, device).unwrap();
        model.load_from(&library, LoadOptions::default()).unwrap();
        let Memory { live_bytes, peak_bytes, .. } = memory(device);
        assert!(peak_bytes <= live_bytes + MIB, "{peak_bytes} for {live_bytes}, from {stored} to {wanted}");
        assert_eq!(floats(&model[7].weight.cast(DType::F32).amin_all()), [1.0]);
    }
}

#[test]
fn initial_weights_do_not_depend_on_when_they_are_first_used_and_survive_a_failure_there() {
    let layers = |device: Device| {
        get_client(device).unwrap().seed(5);
        (Linear::new(64, 64, device), Conv2d::new(2, 2, 3, ConvOptions::default(), device))
    };
    let [here, there] = fresh();
    let (linear, conv) = layers(here);
    let want = [floats(&linear.weight), floats(&conv.weight)];
    get_client(here).unwrap().seed(5);
    assert_eq!(want[0], floats(&(Tensor::rand([64, 64], here) * 0.25 - 0.125)));

    let (mut linear, conv) = layers(there);
    let client = get_client(there).unwrap();
    assert_eq!(memory(there).live_bytes, 0);
    assert_eq!(floats(&conv.weight), want[1]);
    client.set_memory_budget(1000);
    assert_eq!(linear.weight.wait().unwrap_err().kind(), ErrorKind::OutOfMemory);
    client.set_memory_budget(None);
    let library = MemoryLibrary::new();
    library.insert("weight", Tensor::ones([64, 64], DType::F32, there)).unwrap();
    assert_mentions(linear.load_from(&library, LoadOptions::default()).unwrap_err(), &["missing bias"]);
    assert_eq!(floats(&linear.to_device(here).weight), want[0]);
    assert_eq!(floats(&linear.weight), want[0]);
}

#[test]
fn a_budget_on_one_cpu_device_leaves_the_cache_of_another() {
    alone(&[], || {
        let [trains, budgeted] = fresh();
        let client = get_client(budgeted).unwrap();
        client.set_memory_budget(2 * MIB);
        Tensor::ones([16 * MIB], DType::U8, trains).wait().unwrap();
        for size in [MIB, 3 * MIB / 2, 3 * MIB] {
            assert_eq!(Tensor::ones([size], DType::U8, budgeted).wait().is_ok(), size < 2 * MIB);
            assert!(memory(budgeted).reserved_bytes <= 2 * MIB);
        }
        assert!(memory(trains).reserved_bytes >= 16 * MIB);
    });
}

#[test]
fn scratch_that_grows_with_the_input_counts_against_the_budget() {
    let [device] = fresh();
    let client = get_client(device).unwrap();
    let bytes = Tensor::arange(0, 2 * MIB, 1, device).cast(DType::U8);
    let halves = bytes.cast(DType::BF16);
    let indices = Tensor::zeros([1], DType::I64, device);
    client.set_memory_budget(memory(device).live_bytes + 5 * MIB);
    assert_eq!(bytes.topk(2, 0).0.to_vec::<u8>().unwrap(), [255, 255]);
    let shortage = halves.softmax(0).wait().unwrap_err().shortage().unwrap();
    assert_eq!(shortage.asked_bytes, 8 * MIB);
    // This one has overwritten its input by then, so it must not be tried again.
    let sum = (&halves + 1).scatter_add(0, &indices, &halves.narrow(0, 0, 1));
    assert_eq!(sum.wait().unwrap_err().kind(), ErrorKind::OutOfMemory);
    client.set_memory_budget(None);
    halves.softmax(0).wait().unwrap();
}

#[test]
fn operations_on_awkward_shapes_need_little_more_than_their_results() {
    let [device] = fresh();
    let client = get_client(device).unwrap();
    let x = Tensor::ones([2048, 1024], DType::F32, device);
    let total = |y: Tensor| y.sum_all().item::<f32>().unwrap();
    let live = memory(device).live_bytes;
    client.set_memory_budget(live + 8 * MIB + MIB / 2);
    assert_eq!(total(x.transpose(0, 1) + x.transpose(0, 1)), 4.0 * MIB as f32);
    assert_eq!(total(x.softmax(0)), 1024.0);
    assert_eq!(total(x.reshape([1, 1, 2048, 1024]).adaptive_avg_pool2d(2)), 4.0);
    client.set_memory_budget(None);
}

#[test]
fn a_copy_from_the_host_that_finds_no_memory_is_an_error() {
    alone(&[], || {
        let values = vec![0f32; MIB];
        let copy = crate::allocator::refusing_large_blocks(|| Tensor::from_slice(&values, [MIB], Device::Cpu(0)));
        assert_eq!((copy.wait().unwrap_err().kind(), copy.shape()), (ErrorKind::OutOfMemory, &[MIB][..]));
    });
}

#[cfg(target_os = "linux")]
mod resident {
    use std::time::{Duration, Instant};

    use super::*;

    fn resident_bytes() -> usize {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    }

    /// Makes 128 MiB of tensors of a size, and drops all but the last. Returns it, and what was resident before.
    fn burst(bytes: usize) -> (Tensor, usize) {
        let make = || Tensor::ones([bytes], DType::U8, Device::Cpu(0));
        make().wait().unwrap();
        let before = resident_bytes();
        let mut tensors: Vec<Tensor> = (0..128 * MIB / bytes).map(|_| make()).collect();
        consort::sync_all().unwrap();
        assert!(resident_bytes() > before + 100 * MIB);
        (tensors.pop().unwrap(), before)
    }

    #[test]
    fn trim_gives_small_tensors_back_to_the_system() {
        alone(&[], || {
            for bytes in [32 << 10, 5000, 4000] {
                let (_last, before) = burst(bytes);
                let client = get_client(Device::Cpu(0)).unwrap();
                client.trim();
                client.sync().unwrap();
                assert!(resident_bytes() < before + 32 * MIB, "{} of {bytes}", resident_bytes() - before);
            }
        });
    }

    #[test]
    fn memory_that_sits_unused_goes_back_unasked_while_small_work_goes_on() {
        alone(&[], || {
            let (last, before) = burst(MIB);
            let start = Instant::now();
            while resident_bytes() > before + 32 * MIB {
                assert!(start.elapsed() < Duration::from_secs(60), "the cache stays");
                (&last + 1).wait().unwrap();
                std::thread::sleep(Duration::from_millis(100));
            }
        });
    }
}
