//! A preloaded library that moves TCP programs onto rsockets.
