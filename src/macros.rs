//! Boilerplate that the public types share.

/// tower's usual ways to reach an inner service.
macro_rules! inner_accessors {
    () => {
        /// The inner service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// The inner service, mutably.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }

        /// Takes the inner service.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
}

/// A `Debug` that shows only the fields listed, since the rest may be secret or have no `Debug`.
macro_rules! debug_shows {
    ($name:ident $(<$($type:tt),*>)? $(, |$this:ident| $($field:ident: $value:expr),*)?) => {
        impl $(<$($type),*>)? std::fmt::Debug for $name $(<$($type),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $this = self;)?
                f.debug_struct(stringify!($name))
                    $($(.field(stringify!($field), &$value))*)?
                    .finish_non_exhaustive()
            }
        }
    };
}
