//! A quick sample of the benchmark's random worlds.
#![allow(dead_code, missing_debug_implementations, reason = "the benchmark uses the rest")]

#[path = "../../benches/src/bin/scenarios/plain.rs"]
mod plain;
#[path = "../../benches/src/bin/scenarios/random.rs"]
mod random;
#[path = "../../benches/src/bin/scenarios/world.rs"]
mod world;

#[test]
fn the_default_layer_keeps_its_promises() {
    let mut compared = 0;
    for seed in crate::support::cases(40) {
        let drawn = random::Drawn::new(seed, 1500.0);
        let scores = drawn.score();
        assert!(scores.shortfall() <= 0.0, "{scores:?} in {drawn:?}");
        compared += usize::from(scores.promised && scores.plain.0 > scores.bare);
    }
    assert!(compared >= 5, "some worlds have calls that retrying saves");
}
