//! Synchronisation primitives: the real ones, or loom's under `--cfg memweir_loom`.

#[cfg(not(memweir_loom))]
mod chosen {
    pub(crate) use std::sync::atomic;

    pub(crate) use pollster::block_on;

    pub(crate) use crate::lock::Lock as Mutex;
    pub(crate) use crate::os::pages::{AllAtomic, Pages};

    /// Stands between a `SeqCst` write and a `SeqCst` read of another location. They are ordered
    /// already, but loom only models that order through fences.
    #[inline(always)]
    pub(crate) fn store_load_order() {}

    macro_rules! constructor {
        ($visibility:vis fn $($rest:tt)*) => { $visibility const fn $($rest)* };
    }
    macro_rules! global {
        (static $name:ident: $type:ty = $value:expr;) => {
            static $name: $type = $value;
        };
    }
    macro_rules! per_thread {
        (static $name:ident: $type:ty = $value:expr;) => {
            std::thread_local!(static $name: $type = const { $value });
        };
    }
    macro_rules! filled {
        ($value:expr; $length:expr) => {
            [const { $value }; $length]
        };
    }
    pub(crate) use {constructor, filled, global, per_thread};
}

#[cfg(memweir_loom)]
mod chosen {
    pub(crate) use loom::future::block_on;
    pub(crate) use loom::sync::atomic;

    pub(crate) fn store_load_order() {
        atomic::fence(atomic::Ordering::SeqCst);
    }

    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().expect("a loom model stops at its first panic")
        }
    }

    /// Loom's atomics cannot start as zero bytes.
    pub(crate) trait AllAtomic: Default {}
    impl<T: Default> AllAtomic for T {}

    pub(crate) struct Pages<T: 'static>(&'static [T]);

    impl<T: AllAtomic> Pages<T> {
        pub(crate) fn new(len: usize) -> Self {
            Self(Vec::leak((0..len).map(|_| T::default()).collect()))
        }

        pub(crate) fn items(&self) -> &'static [T] {
            self.0
        }

        pub(crate) fn discard(&self, _: std::ops::Range<usize>) {}
    }

    macro_rules! constructor {
        ($visibility:vis fn $($rest:tt)*) => { $visibility fn $($rest)* };
    }
    macro_rules! global {
        (static $name:ident: $type:ty = $value:expr;) => {
            loom::lazy_static! { static ref $name: $type = $value; }
        };
    }
    macro_rules! per_thread {
        (static $name:ident: $type:ty = $value:expr;) => {
            loom::thread_local!(static $name: $type = $value);
        };
    }
    macro_rules! filled {
        ($value:expr; $length:expr) => {
            std::array::from_fn::<_, { $length }, _>(|_| $value)
        };
    }
    pub(crate) use {constructor, filled, global, per_thread};
}

pub(crate) use chosen::*;
