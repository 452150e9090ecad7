//! Watches a window that another thread writes, and ends once it has seen the write.

#[path = "../../src/copy.rs"]
mod copy;
#[path = "../../src/window.rs"]
mod window;

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::thread;
use std::time::Duration;

use window::Window;

static WORD: AtomicU64 = AtomicU64::new(0);

#[inline(never)]
fn watch(window: Window<'_>) {
    let mut byte = [0];
    while byte == [0] {
        window.read(0, &mut byte).unwrap();
    }
}

fn main() {
    // SAFETY: the word is static, and an atomic.
    let window = unsafe { Window::new(NonNull::from(&WORD).cast(), 8) };
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(100));
        window.write(0, &[1]).unwrap();
    });
    watch(std::hint::black_box(window));
}
