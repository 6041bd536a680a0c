//! `Debug` for handles, which show a few figures and none of their insides.

/// Implements `Debug` with the given fields, each computed from the value that `$this` names.
macro_rules! debug_fields {
    ($type:ident $(<$generic:ident>)?, |$this:pat_param| $($field:ident: $value:expr),*) => {
        impl $(<$generic>)? std::fmt::Debug for $type $(<$generic>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                let mut out = f.debug_struct(stringify!($type));
                out$(.field(stringify!($field), &$value))*.finish_non_exhaustive()
            }
        }
    };
}
