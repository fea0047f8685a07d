//! The edges of a process: small stacks, the end of a thread, and `fork`.

use std::sync::mpsc::{Sender, channel};

use consort::{Device, Tensor, recompute};

use crate::harness::*;

#[test]
fn a_long_chain_drops_on_a_small_stack_whatever_its_rules_hold() {
    alone(&[], || {
        let links: [fn(&Tensor, Tensor) -> Tensor; 3] = [
            |weight, x| recompute(&(), &[weight, &x], |(), inputs| &inputs[0] + inputs[1].detach()),
            |weight, x| recompute(&x, &[weight], |_, inputs| &inputs[0] + 1),
            |weight, x| weight.with_gradient(&[weight], move |_| vec![x.detach()]),
        ];
        for link in links {
            let weight = vector(&[1.0], Device::Cpu(0)).requires_grad();
            let chain = (0..5000).fold(weight.clone(), |x, _| link(&weight, x));
            std::thread::Builder::new().stack_size(256 << 10).spawn(|| drop(chain)).unwrap().join().unwrap();
        }
    });
}

#[test]
fn a_thread_locals_destructor_can_recompute() {
    struct Last(Sender<Vec<f32>>);

    fn gradient() -> Vec<f32> {
        let x = vector(&[3.0], Device::Cpu(0)).requires_grad();
        let y = recompute(&(), &[&x], |(), x| x[0].pow(2) + Tensor::rand([1], x[0].device()));
        floats(y.backward().unwrap().get(&x).unwrap())
    }

    impl Drop for Last {
        fn drop(&mut self) {
            self.0.send(gradient()).unwrap();
        }
    }

    thread_local!(static LAST: std::cell::OnceCell<Last> = const { std::cell::OnceCell::new() });
    alone(&[], || {
        let (sender, result) = channel();
        // Thread-locals are destroyed in reverse order, so Consort's go first.
        let thread = std::thread::spawn(|| LAST.with(|last| _ = (last.set(Last(sender)), gradient())));
        thread.join().unwrap();
        assert_eq!(result.recv().unwrap(), [6.0]);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_child_after_fork_gets_errors_that_name_it() {
    use consort::get_client;
    use consort::train::DataLoader;

    alone(&[], || {
        let x = vector(&[1.0], Device::Cpu(0));
        let client = get_client(Device::Cpu(0)).unwrap();
        let mut loader = DataLoader::new(0..1000, 1, |rows: Vec<usize>, _: &_| Ok(rows)).unwrap();
        loader.next().unwrap().unwrap();
        x.wait().unwrap();
        // SAFETY: the child uses only Consort and the allocator, which glibc keeps usable, and then exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it only sets a timer, whose signal ends a child that hangs.
            unsafe { libc::alarm(20) };
            let errors = [
                x.to_vec::<f32>().err(),
                (0..100_000).fold(x.clone(), |y, _| y + &x).wait().err(),
                client.sync().err(),
                pollster::block_on(x.wait_async()).err(),
                get_client(Device::Cpu(1)).err(),
                loader.by_ref().find_map(Result::err),
            ];
            drop((x, loader));
            let are_named = errors.iter().all(|error| error.as_ref().is_some_and(|e| e.to_string().contains("`fork`")));
            std::process::exit(i32::from(!are_named));
        }
        let mut status = -1;
        // SAFETY: it writes only to `status`.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        assert_eq!((status, floats(&(x + 1))), (0, vec![2.0]));
    });
}
