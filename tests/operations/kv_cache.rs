//! The cache of keys and values: appending in place, growing, and surviving mistakes.

use consort::faults::Fault;
use consort::nn::{KvCache, MultiHeadAttention};
use consort::{AttentionOptions, DType, Device, ErrorKind, Job, Tensor, get_client};

use crate::values::{assert_close, failure, floats, live_bytes, peak_bytes, reserved, tested, wave};

#[test]
fn appending_never_copies_the_cache() {
    let device = Device::Cpu(60);
    let (token, mut cache) = (wave(&[1, 4, 1, 64], 0, device), KvCache::with_capacity(512));
    let mut decode = || {
        let (keys, values) = cache.append(&token, &token);
        drop(token.attention(&keys, &values, AttentionOptions::default()));
    };
    decode();
    let (live, keys_bytes) = (live_bytes(device), 512 * 4 * 64 * 4);
    (1..512).for_each(|_| decode());
    assert_eq!(live_bytes(device), live);
    assert!(live >= 2 * keys_bytes && peak_bytes(device) < live + keys_bytes / 4, "{}", peak_bytes(device));
}

#[test]
fn growing_keeps_every_token_and_a_clone_is_a_snapshot() {
    let (all_keys, all_values) = (wave(&[2, 1, 300, 2], 0, tested()), wave(&[2, 1, 300, 3], 1, tested()));
    let check = |cache: &mut KvCache, end: usize| {
        let tokens = (.., .., cache.len()..end);
        let (keys, values) = cache.append(&all_keys.slice(tokens.clone()), &all_values.slice(tokens));
        assert_eq!(floats(&keys), floats(&all_keys.narrow(2, 0, end)));
        assert_eq!(floats(&values), floats(&all_values.narrow(2, 0, end)));
    };
    let mut cache = KvCache::new();
    [1, 64, 65, 65, 299].into_iter().for_each(|end| check(&mut cache, end));
    let mut snapshot = cache.clone();
    cache.truncate(3);
    let (keys, _) = cache.append(&all_keys.zeros_like(), &all_values.zeros_like());
    assert_eq!(floats(&keys.slice((.., .., 3..))), [0.0; 1200]);
    check(&mut snapshot, 300);
}

#[test]
fn tokens_that_do_not_fit_leave_the_cache_intact() {
    let (token, mut cache) = (wave(&[1, 2, 1, 2], 0, tested()), KvCache::new());
    let elsewhere = token.to(Device::Cpu(1));
    assert_eq!(failure(&cache.append(&token, &elsewhere).0).kind(), ErrorKind::Device);
    cache.append(&token, &token).0.wait().unwrap();
    for (misfit, kind) in [
        (token.transpose(1, 2), ErrorKind::Shape),
        (token.squeeze(0), ErrorKind::Shape),
        (token.cast(DType::F16), ErrorKind::DType),
        (&token + &elsewhere, ErrorKind::Device),
        (elsewhere, ErrorKind::Device),
    ] {
        assert_eq!(failure(&cache.append(&misfit, &misfit).1).kind(), kind);
        assert_eq!(cache.len(), 1);
    }
    assert_eq!(floats(&cache.append(&token, &token).0), floats(&token.repeat([1, 1, 2, 1])));
}

#[test]
fn a_layer_decodes_as_it_attends_at_once_even_after_a_bad_mask() {
    let (layer, x) = (MultiHeadAttention::new(4, 2, tested()), wave(&[2, 6, 4], 0, tested()));
    let (causal, mut cache) = (AttentionOptions::default().causal(true), KvCache::new());
    let pieces = [0..3, 3..4, 4..6].map(|tokens| {
        let (new, bad_mask) = (x.slice((.., tokens)), causal.clone().mask(&wave(&[7], 0, tested())));
        assert_eq!(failure(&layer.forward_cached(&new, &mut cache, bad_mask)).kind(), ErrorKind::Shape);
        layer.forward_cached(&new, &mut cache, causal.clone())
    });
    assert_close(&Tensor::cat(&pieces, 1), &floats(&layer.forward(&x, &x, &x, causal)));
}

/// A cache with the first `len` of 200 tokens, and a check that appending up to some token gives them all.
fn filled(len: usize, device: Device) -> (KvCache, Tensor, impl Fn(&mut KvCache, usize)) {
    let all = wave(&[1, 2, 200, 64], 0, device);
    let tokens = all.clone();
    let append_until = move |cache: &mut KvCache, end: usize| {
        let new = all.slice((.., .., cache.len()..end));
        let (keys, values) = cache.append(&new, &new);
        let want = floats(&all.narrow(2, 0, end));
        assert!(floats(&keys) == want && floats(&values) == want);
    };
    let mut cache = KvCache::new();
    append_until(&mut cache, len);
    (cache, tokens, append_until)
}

#[test]
fn the_earlier_tokens_outlast_a_growth_or_a_copy_that_the_budget_refuses() {
    let client = get_client(reserved(61)).unwrap();
    for (added, has_snapshot) in [(10, false), (1, true)] {
        let (mut cache, tokens, append_until) = filled(60, client.device());
        let _snapshot = has_snapshot.then(|| cache.clone());
        client.set_memory_budget(live_bytes(client.device()) + 4096);
        let new = tokens.narrow(2, 60, added);
        let failed = [(); 2].map(|()| cache.append(&new, &new));
        assert_eq!(failure(&failed[1].0).kind(), ErrorKind::OutOfMemory);
        assert_eq!(failure(&failed[1].1).kind(), ErrorKind::OutOfMemory);
        let failed = has_snapshot.then_some(failed);
        if !has_snapshot {
            // What still fits needs no more memory.
            cache.truncate(59);
            let (keys, values) = cache.append(&tokens.narrow(2, 59, 1), &tokens.narrow(2, 59, 1));
            keys.wait().and_then(|()| values.wait()).unwrap();
        }
        client.set_memory_budget(None);
        cache.truncate(60);
        append_until(&mut cache, 200);
        assert!(failed.iter().flatten().all(|(keys, _)| keys.wait().is_err()));
    }
}

#[test]
fn a_prompt_too_long_for_the_budget_does_not_make_the_cache_ask_for_more() {
    let client = get_client(reserved(63)).unwrap();
    for kept in [0, 10] {
        let (mut cache, tokens, append_until) = filled(kept, client.device());
        client.set_memory_budget(live_bytes(client.device()) + (200 << 10));
        let long = tokens.narrow(2, 0, 1).expand([1, 2, 2000, 64]);
        drop(cache.append(&long, &long));
        assert_eq!(failure(&cache.append(&long, &long).1).kind(), ErrorKind::OutOfMemory);
        cache.truncate(kept);
        append_until(&mut cache, 12);
        client.set_memory_budget(None);
    }
}

#[test]
fn tokens_that_fail_on_the_device_fail_the_cache_until_they_are_truncated() {
    let (mut cache, tokens, append_until) = filled(5, tested());
    let bad = tokens.index_select(2, &Tensor::from_vec(vec![999i64], [1], tested()));
    let good = tokens.narrow(2, 0, 1);
    drop(cache.append(&bad, &good));
    for len in [6, 7, 6] {
        cache.truncate(len);
        assert_eq!(failure(&cache.append(&good, &good).0).kind(), ErrorKind::Index);
    }
    cache.truncate(5);
    append_until(&mut cache, 9);
}

#[test]
fn an_append_to_an_overloaded_device_can_be_tried_again() {
    let device = Device::Cpu(62);
    let (mut cache, tokens, append_until) = filled(5, device);
    let token = tokens.narrow(2, 5, 1);
    get_client(device).unwrap().set_queue_bounds(1, 1 << 30).unwrap();
    let stall = Fault::stall().on("neg").inject(device);
    let job = Job::new().run(async {
        let _held = -&token;
        let refused = std::iter::repeat_with(|| cache.append(&token, &token).1).find_map(|values| values.check().err());
        drop(stall);
        Err::<(), _>(refused.unwrap())
    });
    assert_eq!(pollster::block_on(job).unwrap_err().kind(), ErrorKind::Overloaded);
    cache.truncate(6);
    append_until(&mut cache, 9);
}

#[test]
fn gradients_flow_through_a_cache_that_grows() {
    let tokens = wave(&[1, 1, 70, 2], 0, tested()).requires_grad();
    let weights = wave(&[1, 1, 68, 2], 1, tested());
    let mut cache = KvCache::new();
    let append = |cache: &mut KvCache, start, count| {
        cache.append(&tokens.narrow(2, start, count), &weights.narrow(2, 0, count)).0
    };
    drop(append(&mut cache, 0, 60));
    cache.truncate(58);
    drop(append(&mut cache, 60, 1));
    let grads = (append(&mut cache, 61, 9) * &weights).sum_all().backward().unwrap();
    let parts = [weights.narrow(2, 0, 58), weights.narrow(2, 0, 2).zeros_like(), weights.narrow(2, 58, 10)];
    assert_eq!(floats(grads.get(&tokens).unwrap()), floats(&Tensor::cat(&parts, 2)));
}
