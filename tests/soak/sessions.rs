//! Sessions of a scheduler, each of which counts its turns in a tensor that stays on its device.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use consort::{DType, Device, ErrorKind, Result, Scheduler, SchedulerOptions, Session, Tensor};

use crate::program::Dice;
use crate::{PROGRAMS, job, on_lasting_state, require_provoked};

/// Enough for operations to be joined.
const ELEMENTS: usize = 4096;

/// The turns whose results were read and checked.
pub(crate) static TURNS: AtomicUsize = AtomicUsize::new(0);

struct Counter {
    on_device: Tensor,
    on_host: f32,
}

type Slot = Option<Session<Tensor, Counter>>;

pub(crate) fn take_turns(mut dice: Dice, devices: &[Device]) {
    let ones = |device| {
        let ones = Tensor::ones([ELEMENTS], DType::F32, device);
        ones.wait().map(|()| ones)
    };
    let pool = match SchedulerOptions::new(devices).start(ones) {
        Ok(pool) => pool,
        Err(error) => return require_provoked(&error),
    };
    let mut slots: [Slot; 6] = Default::default();
    for _ in 0..PROGRAMS {
        let slot = &mut slots[dice.below(6)];
        if let Err(error) = take_turn(&mut dice, &pool, slot) {
            require_provoked(&error);
            // After a timeout the count must still be right. Any other failure may have spoiled it.
            slot.take_if(|_| error.kind() != ErrorKind::Timeout);
        }
    }
    drop(slots);
    pool.shutdown(Duration::from_secs(60)).unwrap();
}

fn take_turn(dice: &mut Dice, pool: &Scheduler<Tensor>, slot: &mut Slot) -> Result<()> {
    let session = match slot {
        Some(session) => session,
        None => slot.insert(
            pool.session_blocking(&job(dice), |ones| Ok(Counter { on_device: ones.zeros_like(), on_host: 0.0 }))?,
        ),
    };
    on_lasting_state(dice, |job| {
        session.run_blocking(job, |ones, counter| {
            counter.on_device += &*ones;
            counter.on_host += 1.0;
            assert_eq!(counter.on_device.to_vec::<f32>()?, [counter.on_host; ELEMENTS]);
            TURNS.fetch_add(1, Relaxed);
            Ok(())
        })
    })
}
