//! A lock-free array indexed by fd, whose pages are allocated on demand and never freed.

use std::os::fd::RawFd;

use once_cell::race::OnceBox;

const PAGE: usize = 1 << 10;
/// Higher descriptors, past 4 million, are left to the kernel.
const PAGES: usize = 1 << 12;

pub struct PagedArray<T>([OnceBox<[T; PAGE]>; PAGES]);

impl<T: Default> PagedArray<T> {
    pub const fn new() -> Self {
        Self([const { OnceBox::new() }; PAGES])
    }

    #[inline(always)]
    pub fn get(&self, fd: RawFd) -> Option<&T> {
        let index = fd as u32 as usize;
        Some(&self.0.get(index / PAGE)?.get()?[index % PAGE])
    }

    pub fn get_or_make(&self, fd: RawFd) -> Option<&T> {
        let index = fd as u32 as usize;
        // Built on the heap: a signal handler's stack may be small.
        let make = || {
            let page: Box<[T]> = (0..PAGE).map(|_| T::default()).collect();
            page.try_into().ok().expect("the page has PAGE entries")
        };
        Some(&self.0.get(index / PAGE)?.get_or_init(make)[index % PAGE])
    }

    /// The entries of the pages that exist, up to and including `last`.
    pub fn iter(&self, last: RawFd) -> impl Iterator<Item = (RawFd, &T)> {
        let pages = self.0.iter().take(last.max(0) as usize / PAGE + 1);
        (0..)
            .step_by(PAGE)
            .zip(pages)
            .filter_map(|(first, page)| Some((first..).zip(page.get()?)))
            .flatten()
            .take_while(move |&(fd, _)| fd <= last)
    }
}
