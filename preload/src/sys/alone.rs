//! Counting in a process with one thread. Only a signal handler can come between its steps, so one
//! instruction with no `lock` prefix is atomic enough, at a fraction of the cost.
//!
//! Each function returns `None`, and does nothing, where that is not so.

use std::sync::atomic::AtomicUsize;

/// Returns whether the count was not zero and has been raised.
#[inline(always)]
pub fn try_increment(count: &AtomicUsize) -> Option<bool> {
    #[cfg(target_arch = "x86_64")]
    if super::is_single_threaded() {
        let before = count.load(std::sync::atomic::Ordering::Relaxed);
        let mut found = before;
        if before > 0 {
            // SAFETY: it changes the count alone, which no other thread can reach.
            unsafe {
                std::arch::asm!(
                    "cmpxchg [{}], {}",
                    in(reg) count.as_ptr(),
                    in(reg) before + 1,
                    inout("rax") found,
                    options(nostack),
                );
            }
        }
        return Some(before > 0 && found == before);
    }
    let _ = count;
    None
}

/// Returns the count as it was.
#[inline(always)]
pub fn decrement(count: &AtomicUsize) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    if super::is_single_threaded() {
        let mut change = usize::MAX;
        // SAFETY: it changes the count alone, which no other thread can reach.
        unsafe {
            std::arch::asm!("xadd [{}], {}", in(reg) count.as_ptr(), inout(reg) change, options(nostack));
        }
        return Some(change);
    }
    let _ = count;
    None
}
