//! Clean-up that must also happen when `pthread_cancel` or a signal handler unwinds through a hook.

/// Calls its function when dropped.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    #[inline(always)]
    fn drop(&mut self) {
        (self.0)();
    }
}
