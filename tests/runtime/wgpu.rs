//! What is particular to the wgpu engine.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use consort::nn::{Module, Param};
use consort::train::{AdamW, Optimizer};
use consort::{DType, Device, ErrorKind, Tensor, adopt_wgpu, get_client, wgpu};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::harness::*;

/// An application's device, with wgpu's default limits and no features.
fn own_device(limits: wgpu::Limits) -> (wgpu::Device, consort::Result<Device>) {
    let backends = wgpu::Backends::VULKAN | wgpu::Backends::METAL;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let descriptor = wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    let [adopted, again] = [(); 2].map(|()| adopt_wgpu(&instance, &adapter, &device, &queue));
    assert_eq!(adopted.as_ref().ok(), again.as_ref().ok());
    (device, adopted)
}

#[test]
fn an_applications_device_computes_with_what_it_was_given() {
    alone(&[], || {
        let device = own_device(wgpu::Limits::default()).1.unwrap();
        assert!(consort::devices().iter().any(|info| info.device == device && info.is_usable()));
        assert_ne!(device, own_device(wgpu::Limits::default()).1.unwrap());
        assert_mentions(Tensor::ones([1], DType::I64, device).wait().unwrap_err(), &["does not support i64"]);

        // Batch norm's gradient has the most bindings, and a large product the most shared memory.
        let compute = |device| {
            let x = consort::Generator::new(1).randn([1024, 8], device).requires_grad();
            let y = x.batch_norm(Some(&x.sum(0).tanh()), Some(&x.mean(0)), 1e-5).0;
            floats(y.matmul(&x.transpose(0, 1)).tanh().mean(1).sum_all().backward().unwrap().get(&x).unwrap())
        };
        assert!(compute(device).iter().zip(compute(Device::Cpu(0))).all(|(a, b)| (a - b).abs() < 1e-4));

        // So does a clipped update, of a single element too.
        let train = |device| {
            let mut model = crate::training::classifier(Device::Cpu(0)).to_device(device);
            model[0].bias = Some(Param::new(vector(&[0.5], device)));
            let x = consort::Generator::new(1).randn([4, 5], device);
            let grads = model[1].forward(&model[0].forward(&x)).tanh().sum_all().backward().unwrap();
            Optimizer::new(AdamW::new(0.1)).clip_norm(1.0).step(&mut model, &grads).unwrap();
            crate::training::state(&model)
        };
        crate::training::assert_close(&train(device), &train(Device::Cpu(0)));

        let refusal = own_device(wgpu::Limits::downlevel_defaults()).1.unwrap_err();
        assert_mentions(refusal, &["max_storage_buffers_per_shader_stage is 4", "need 8"]);
    });
}

#[test]
fn a_destroyed_device_is_lost_whatever_handler_the_application_has() {
    alone(&[], || {
        for silent in [false, true] {
            let (own, device) = own_device(wgpu::Limits::default());
            let device = device.unwrap();
            if silent {
                own.on_uncaptured_error(std::sync::Arc::new(drop));
            }
            let x = vector(&[1.0], device) + 1;
            assert_eq!(floats(&x), [2.0]);
            own.destroy();
            for outcome in [(&x + 1).to_vec::<f32>().map(drop), x.wait(), get_client(device).unwrap().sync()] {
                assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::DeviceLost));
            }
        }
    });
}

#[test]
fn new_sizes_and_numbers_compile_no_new_kernels() {
    static COMPILED: AtomicUsize = AtomicUsize::new(0);
    struct Counter;
    impl<S: tracing::Subscriber> Layer<S> for Counter {
        fn on_event(&self, event: &tracing::Event, _: Context<S>) {
            // The events of operations name their kernels too, at the trace level.
            let named = event.fields().any(|field| field.name() == "kernel");
            COMPILED.fetch_add(usize::from(named && *event.metadata().level() == tracing::Level::DEBUG), SeqCst);
        }
    }
    alone(&[], || {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Counter)).unwrap();
        let compiled_after = |size: usize| {
            let x = Tensor::randn([size, size + 4], "wgpu".parse().unwrap()) * size;
            x.matmul(&x.transpose(0, 1)).softmax(1).sum(1).cumsum(0).wait().unwrap();
            COMPILED.load(SeqCst)
        };
        // Rows that are whole vectors have kernels of their own.
        compiled_after(65);
        let first = compiled_after(68);
        assert!(first > 0 && (66..120).all(|size| compiled_after(size) == first));
    });
}
