//! Busy clients in the benchmark's simulated worlds.
#![allow(dead_code, missing_debug_implementations, reason = "the benchmark uses the rest")]

#[path = "../../benches/src/bin/scenarios/plain.rs"]
mod plain;
#[path = "../../benches/src/bin/scenarios/random.rs"]
mod random;
#[path = "../../benches/src/bin/scenarios/world.rs"]
mod world;

use self::world::{Answer, Client, Hit, Run, World};
use crate::support::*;

fn run(
    world: World,
    layer: fn() -> RetryLayer,
    server: impl FnMut(Hit<'_>) -> Answer + Send + 'static,
) -> Run {
    let client = |server, seed| layer().jitter_seed(seed).layer(server).map_err(Into::into);
    world.run(|server, seed| Client::new(client(server, seed)), server)
}

#[test]
fn the_default_layer_keeps_its_promises() {
    let mut compared = 0;
    for seed in cases(40) {
        let drawn = random::Drawn::new(seed, 1500.0);
        let scores = drawn.score();
        assert!(scores.shortfall() <= 0.0, "{scores:?} in {drawn:?}");
        compared += usize::from(scores.promised && scores.plain.0 > scores.bare);
    }
    assert!(compared >= 5, "some worlds have calls that retrying saves");
}

#[test]
fn a_host_that_refuses_a_share_of_all_requests_loses_only_what_plain_retrying_would() {
    for share in [0.05, 0.25] {
        let run = run(World::poisson(200.0, 50.0, 1), RetryLayer::default, move |mut hit| {
            let refused = hit.rng.random_bool(share);
            hit.answer(if refused { 429 } else { 200 })
        });
        assert!(run.success(|_| true) > 99.85 - 100.0 * share.powi(4), "{share}");
        let late = run.calls.iter().filter(|call| call.at > 30.0 && call.latency > 3.0);
        assert!(late.count() < run.calls.len() / 100, "{share}");
    }
}

#[test]
fn a_gateway_at_twice_its_limit_sends_few_retries() {
    let mut limit = world::Bucket::new(100.0, 100.0);
    let run = run(World::poisson(200.0, 60.0, 1), RetryLayer::default, move |mut hit| {
        hit.answer(if limit.admits(hit.at) { 200 } else { 429 })
    });
    assert!(run.load() < 1.4, "{}", run.load());
}

#[test]
fn attempts_that_hang_are_retried_while_fewer_than_half_do() {
    let hanging = |share| {
        run(World::poisson(20.0, 300.0, 1), RetryLayer::default, move |mut hit| {
            let latency = if hit.rng.random_bool(share) { 1000.0 } else { 0.02 };
            hit.answer_in(200, latency)
        })
    };
    // Four attempts would save 97.4%.
    assert!(hanging(0.4).success(|_| true) > 96.5);
    assert!(hanging(0.8).load() < 1.1);
}

#[test]
fn a_slow_route_on_a_quick_host_is_seldom_cut() {
    let run = run(World::poisson(20.0, 300.0, 1), RetryLayer::default, |mut hit| {
        hit.answer_in(200, if hit.call % 2 == 0 { 60.0 } else { 0.02 })
    });
    assert_eq!(run.lost(), 0.0);
    assert!(run.load() < 1.15, "{}", run.load());
}

/// The server has a queue, works at 80% load, and stops for 10 s.
#[test]
fn a_fleet_lets_a_stalled_host_recover_for_good() {
    for seed in 0..6 {
        let (fleet, mut free_at) =
            (World { clients: 80, ..World::poisson(80.0, 160.0, seed) }, 0.0);
        let timed = || RetryLayer::default().attempt_timeout(secs(1));
        let run = run(fleet, timed, move |hit| {
            free_at = hit.at.max(free_at) + 0.01;
            if (10.0..20.0).contains(&free_at) {
                free_at = 20.0;
            }
            Answer::new(200, free_at - hit.at)
        });
        assert!(run.calls.iter().all(|call| call.at < 110.0 || call.attempts == 1), "seed {seed}");
    }
}
