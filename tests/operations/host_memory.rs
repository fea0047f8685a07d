//! Values pass between a program and a CPU tensor without a copy, and nobody's values change for it.

use std::sync::Arc;

use consort::{DType, Device, ErrorKind, Tensor};

use crate::values::*;

#[test]
fn every_way_to_read_gives_the_same_values_on_any_device() {
    let values: Arc<[f32]> = (0..6000).map(|value| value as f32).collect();
    let all = || Tensor::from_shared(values.clone(), [60, 100], tested());
    let views: [fn(Tensor) -> Tensor; 6] = [
        |x| x,
        |x| x + 1,
        |x| x.transpose(0, 1),
        |x| (x + 1).narrow(0, 7, 20),
        |x| x.narrow(0, 0, 0),
        |x| x.slice((1, 2)),
    ];
    for view in views {
        let wanted = floats(&view(all()));
        let mut buffer = vec![0.0; wanted.len()];
        view(all()).read_into(&mut buffer).unwrap();
        assert_eq!(buffer, wanted);
        assert_eq!(*view(all()).read::<f32>().unwrap(), wanted);
        assert_eq!(*pollster::block_on(view(all()).read_async::<f32>()).unwrap(), wanted);
        assert_eq!(view(all()).into_values::<f32>().unwrap(), wanted);
        assert_eq!(pollster::block_on(view(all()).into_values_async::<f32>()).unwrap(), wanted);
    }
    assert_eq!(floats(&all()), *values);
}

#[test]
fn a_read_borrows_the_memory_and_keeps_its_values_when_the_tensor_is_updated() {
    let values = vec![1.0f32; 5000];
    let address = values.as_ptr();
    let x = Tensor::from_vec(values, [50, 100], Device::Cpu(89));
    let whole = x.read::<f32>().unwrap();
    let rows = x.narrow(0, 2, 3).read::<f32>().unwrap();
    assert_eq!([whole.as_ptr(), rows.as_ptr()], [address, address.wrapping_add(200)]);
    drop(whole);
    assert_eq!(floats(&(x + 1)), [2.0; 5000]);
    assert_eq!(*rows, [1.0; 300]);
}

#[test]
fn the_only_handle_gives_up_its_memory_and_any_other_a_copy() {
    let device = Device::Cpu(90);
    let values: Vec<i64> = (0..9).collect();
    let address = values.as_ptr();
    let doubled = (Tensor::from_vec(values, [9], device) * 2).into_values::<i64>().unwrap();
    assert_eq!((doubled.as_ptr(), doubled[8]), (address, 16));

    let ramp = Tensor::arange(0.0, 5000.0, 1.0, device);
    let address = ramp.read::<f32>().unwrap().as_ptr().addr();
    let copy = ramp.clone().into_values::<f32>().unwrap();
    let mut own = ramp.into_values::<f32>().unwrap();
    assert!(own == copy && (0..64).contains(&address.wrapping_sub(own.as_ptr().addr())));
    own.extend(copy);
    assert_eq!((own[9999], live_bytes(device)), (4999.0, 0));
}

#[test]
fn shared_memory_is_never_written_and_is_let_go_with_the_tensor() {
    struct Grumpy(Vec<u8>);

    impl AsRef<[u8]> for Grumpy {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    impl Drop for Grumpy {
        fn drop(&mut self) {
            panic!("the owner's destructor panics");
        }
    }

    let device = Device::Cpu(91);
    let values = Arc::new(vec![1.0f32; 8]);
    let shared = || Tensor::from_shared(values.clone(), [8], device);
    assert_eq!(floats(&(shared() + 1)), [2.0; 8]);
    assert_eq!(floats(&shared().slice_assign(0, &Tensor::zeros([], DType::F32, device)))[..2], [0.0, 1.0]);
    assert_eq!(floats(&(Tensor::from_shared(Arc::new(Grumpy(vec![3])), [1], device) + 1)), [4.0]);
    assert_eq!((live_bytes(device), Arc::strong_count(&values), &values[..]), (0, 1, &[1.0; 8][..]));
}

#[test]
fn a_wrong_size_or_dtype_is_an_error_and_leaves_the_buffer_alone() {
    let x = list(&[1.0, 2.0]);
    let mut buffer = [7.0f32; 3];
    assert!(x.read_into(&mut buffer).unwrap_err().to_string().contains("has 2 elements, but the buffer 3"));
    assert_eq!(x.reshape([3]).read_into(&mut buffer).unwrap_err().operation(), Some("reshape"));
    assert_eq!(buffer, [7.0; 3]);
    assert_eq!(x.read::<i32>().unwrap_err().kind(), ErrorKind::DType);
    assert_eq!(x.into_values::<i32>().unwrap_err().kind(), ErrorKind::DType);
    assert_eq!(failure(&Tensor::from_shared(Arc::new(vec![1u8; 3]), [4], tested())).kind(), ErrorKind::Shape);
}
