//! Reference counts for a process with one thread. Only a signal handler can come between its steps, so one
//! instruction with no `lock` prefix is atomic enough, at a fraction of the cost.
//!
//! With several threads, or off x86-64, the counting functions do nothing and return `None`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};

/// False once the process has ever had a second thread.
#[inline(always)]
pub fn is_single_threaded() -> bool {
    unsafe extern "C" {
        safe static __libc_single_threaded: AtomicU8;
    }
    __libc_single_threaded.load(Relaxed) != 0
}

/// Returns whether the count was not zero and has been raised.
#[inline(always)]
pub fn try_increment(count: &AtomicUsize) -> Option<bool> {
    #[cfg(target_arch = "x86_64")]
    if is_single_threaded() {
        let before = count.load(Relaxed);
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
    if is_single_threaded() {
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
