//! tower's usual ways to reach an inner service.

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
