//! A thread-local that has a value only for the length of a call.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

/// It is empty when its thread ends. So it needs no destructor, and still works in the destructors of other
/// thread-locals.
pub(crate) struct Scoped<T>(RefCell<ManuallyDrop<Option<T>>>);

impl<T> Scoped<T> {
    pub(crate) const fn new() -> Self {
        Self(RefCell::new(ManuallyDrop::new(None)))
    }

    /// Holds `value` while `body` runs, and then gives it back.
    pub(crate) fn during<R>(&self, value: T, body: impl FnOnce() -> R) -> (R, T) {
        struct Restore<'a, T>(&'a Scoped<T>, Option<T>);

        impl<T> Drop for Restore<'_, T> {
            fn drop(&mut self) {
                self.0.replace(self.1.take());
            }
        }

        let _restore = Restore(self, self.replace(Some(value)));
        let result = body();
        (result, self.replace(None).expect("calls inside this one have put it back"))
    }

    /// Uses the value, if there is one.
    pub(crate) fn with<R>(&self, visit: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.0.borrow_mut().as_mut().map(visit)
    }

    fn replace(&self, value: Option<T>) -> Option<T> {
        std::mem::replace(&mut **self.0.borrow_mut(), value)
    }
}
