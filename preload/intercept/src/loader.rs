//! Gets a callback from the dynamic loader as it adds and removes objects, before any of a new
//! object's code runs.
//!
//! For debuggers, the loader calls an empty function, `r_brk`, at each such step, whoever asked for
//! the object. We replace its return instruction with a jump to the callback.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Acquire;

use rustix::io::Errno;

use crate::object::RDebug;
use crate::patch;

const RT_CONSISTENT: i32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WatchError {
    #[error("the loader cannot be watched, because a debugger or another tool is watching it")]
    Occupied,
    #[error("the loader cannot be watched, because its code cannot be replaced: {0}")]
    System(Errno),
}

/// Makes the loader call `on_change`, under its own lock, before and after each change to its list.
/// Other threads may be running. Only one call of this function can succeed.
pub fn watch(on_change: extern "C" fn()) -> Result<(), WatchError> {
    let start = RDebug::get().breakpoint;
    // SAFETY: the function is followed by more of the loader's code.
    let code = unsafe { (start as *const [u8; 12]).read() };
    let (offset, jump) = jump(start, &code, on_change as usize).ok_or(WatchError::Occupied)?;
    let site = start + offset..start + offset + jump.len();
    // SAFETY: the jump starts where the return did, and covers only padding besides. The function
    // that it reaches has the empty one's type.
    unsafe { patch::replace_code(site, |code| code.copy_from_slice(&jump)) }
        .map_err(WatchError::System)
}

/// Whether the list is complete: no object is about to be added or removed.
pub fn is_list_consistent() -> bool {
    RDebug::get().state.load(Acquire) == RT_CONSISTENT
}

/// Whether `dlmopen` or `LD_AUDIT` has made another list, with a libc of its own. glibc 2.34 does not tell.
pub fn has_other_namespace() -> bool {
    RDebug::get().version.load(Acquire) > 1
}

/// A jump to `target`, and its offset in the empty function whose `code` is at `start`.
#[cfg(target_arch = "x86_64")]
fn jump(start: usize, code: &[u8], target: usize) -> Option<(usize, [u8; 5])> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    let body = code.strip_prefix(ENDBR64).unwrap_or(code);
    // A return, and then the no-ops or traps that pad the function to 16 bytes.
    let is_padded = matches!(
        body,
        [0xc3, 0x66, 0x66 | 0x2e | 0x0f, ..]
            | [0xc3, 0x0f, 0x1f, 0x40..=0xff, ..]
            | [0xc3, 0x90, 0x90, 0x90, 0x90, ..]
            | [0xc3, 0xcc, 0xcc, 0xcc, 0xcc, ..]
    );
    let offset = code.len() - body.len();
    let distance = i32::try_from(target.wrapping_sub(start + offset + 5) as isize).ok()?;
    let [a, b, c, d] = distance.to_le_bytes();
    (is_padded && start.is_multiple_of(16)).then_some((offset, [0xe9, a, b, c, d]))
}

/// A branch to `target`, and its offset in the empty function whose `code` is at `start`.
#[cfg(target_arch = "aarch64")]
fn jump(start: usize, code: &[u8], target: usize) -> Option<(usize, [u8; 4])> {
    const BTI_C: [u8; 4] = 0xd503_245f_u32.to_le_bytes();
    const RET: [u8; 4] = 0xd65f_03c0_u32.to_le_bytes();
    const REACH: isize = 1 << 25;
    let body = code.strip_prefix(&BTI_C).unwrap_or(code);
    let offset = code.len() - body.len();
    let words = target.wrapping_sub(start + offset) as isize / 4;
    let branch = 0x1400_0000 | words as u32 & 0x03ff_ffff;
    (body.starts_with(&RET) && (-REACH..REACH).contains(&words))
        .then_some((offset, branch.to_le_bytes()))
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_padded_return_is_replaced() {
        let plain = [0xc3, 0x66, 0x66, 0x2e, 0x0f, 0x1f];
        assert_eq!(jump(0x100, &plain, 0x205), Some((0, [0xe9, 0, 1, 0, 0])));
        let guarded = [&[0xf3, 0x0f, 0x1e, 0xfa], &plain[..]].concat();
        let backwards = [0xe9, 0, 255, 255, 255];
        assert_eq!(jump(0x100, &guarded, 9), Some((4, backwards)));

        let (breakpoint, next_function) = ([0xcc, 0x66, 0x66, 0x2e, 0x0f], [0xc3, 0x55, 0, 0, 0]);
        assert_eq!(jump(0x100, &breakpoint, 0), None);
        assert_eq!(jump(0x100, &next_function, 0), None);
        assert_eq!(jump(0x100, &plain, 1 << 40), None);
    }
}
