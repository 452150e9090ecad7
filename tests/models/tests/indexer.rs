//! Models the preload's fd table: a look-up that races a removal, or the reuse of its node.

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;
use rsocket_models::indexer::FdMap;

const DROPPED: i32 = -1;

/// loom objects if a read of the cell can race with the object's making or its dropping.
struct Object {
    fd: Cell<i32>,
    _witness: Arc<()>,
}

// SAFETY: loom runs one thread at a time, and checks the cell itself.
#[allow(unsafe_code)]
unsafe impl Sync for Object {}

impl Drop for Object {
    fn drop(&mut self) {
        assert_ne!(self.fd.replace(DROPPED), DROPPED);
    }
}

#[derive(Clone)]
struct Table(&'static FdMap<Object>, Arc<()>);

impl Table {
    /// Descriptor 0 is open.
    fn new() -> Self {
        let table = Self(Box::leak(Box::new(FdMap::new())), Arc::default());
        table.open(0);
        table
    }

    fn open(&self, fd: i32) {
        let object = Object {
            fd: Cell::new(fd),
            _witness: Arc::clone(&self.1),
        };
        assert!(self.0.insert(fd, self.0.create(object)));
    }

    /// Returns whether it was found.
    fn look_up(&self, fd: i32) -> bool {
        let found = self.0.get(fd);
        found
            .inspect(|object| assert_eq!(object.fd.get(), fd))
            .is_some()
    }

    fn beside(&self, work: fn(&Self)) -> thread::JoinHandle<()> {
        let table = self.clone();
        thread::spawn(move || work(&table))
    }

    fn assert_all_are_dropped(self) {
        (0..2).for_each(|fd| drop(self.0.remove(fd)));
        assert_eq!(Arc::strong_count(&self.1), 1);
    }
}

#[test]
fn a_look_up_never_finds_the_object_that_has_taken_its_node() {
    loom::model(|| {
        let table = Table::new();
        let reader = table.beside(|table| _ = table.look_up(0));
        table.0.remove(0);
        table.open(1);
        reader.join().unwrap();
        table.assert_all_are_dropped();
    });
}

#[test]
fn a_descriptor_whose_object_is_replaced_is_always_found() {
    loom::model(|| {
        let table = Table::new();
        let reader = table.beside(|table| assert!(table.look_up(0)));
        table.open(0);
        table.open(0);
        reader.join().unwrap();
        table.assert_all_are_dropped();
    });
}

#[test]
fn two_threads_never_take_one_spare_node() {
    loom::model(|| {
        let table = Table::new();
        let other = table.beside(|table| table.open(1));
        table.0.remove(0);
        table.open(0);
        other.join().unwrap();
        assert!(table.look_up(0) && table.look_up(1));
        table.assert_all_are_dropped();
    });
}
