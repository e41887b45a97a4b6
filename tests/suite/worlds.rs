//! Busy clients in the benchmark's simulated worlds.
#![allow(dead_code, missing_debug_implementations, reason = "the benchmark uses the rest")]

#[path = "../../benches/src/bin/scenarios/groups.rs"]
mod groups;
#[path = "../../benches/src/bin/scenarios/plain.rs"]
mod plain;
#[path = "../../benches/src/bin/scenarios/random.rs"]
mod random;
#[path = "../../benches/src/bin/scenarios/vendors.rs"]
mod vendors;
#[path = "../../benches/src/bin/scenarios/world.rs"]
mod world;

use self::{
    vendors::{Batch, Dialect, PLAIN_LIMITS, USUAL, VENDORS, bucket, window},
    world::{Answer, Client, Hit, Run, World, pool, stalling},
};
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
fn a_slow_route_on_a_quick_host_is_seldom_copied() {
    let run = run(World::poisson(20.0, 300.0, 1), RetryLayer::default, |mut hit| {
        hit.answer_in(200, if hit.call % 2 == 0 { 60.0 } else { 0.02 })
    });
    assert_eq!(run.lost(), 0.0);
    assert!(run.load() < 1.15, "{}", run.load());
}

#[test]
fn a_fleet_lets_a_stalled_host_recover_for_good() {
    for seed in 0..6 {
        let fleet = World { clients: 80, ..World::poisson(80.0, 160.0, seed) };
        let run = run(fleet, || RetryLayer::default().attempt_timeout(secs(1)), stalling(100.0));
        assert!(run.calls.iter().all(|call| call.at < 110.0 || call.attempts == 1), "seed {seed}");
    }
}

#[test]
fn the_calls_that_several_breakers_held_back_do_not_stall_the_host_again() {
    for (clients, seed) in [(3, 0), (3, 1), (9, 0), (9, 1)] {
        let fleet = World { clients, ..World::poisson(240.0, 50.0, seed) };
        let layer = || RetryLayer::default().attempt_timeout(secs(1)).circuit_breaker();
        let run = run(fleet, layer, stalling(300.0));
        let timed_out = run.calls.iter().filter(|call| call.at > 28.0 && call.latency >= 1.0);
        assert_eq!(timed_out.count(), 0, "{clients} clients, seed {seed}");
    }
}

#[test]
fn copies_do_not_overload_a_slow_pool_of_workers() {
    for (workers, job, calls) in [(1, 25.0, 4), (1, 12.0, 8), (1, 5.0, 20), (4, 30.0, 12)] {
        let run = run(World::batch(calls, calls, 1), RetryLayer::default, pool(workers, job));
        assert!(run.lost() == 0.0 && run.attempts.len() <= calls + 3, "{workers} x {job} s");
    }
    for (workers, job) in [(1, 15.0), (4, 25.0), (8, 45.0)] {
        let world = World::poisson(0.6 * workers as f64 / job, 10_000.0, 1);
        let run = run(world, RetryLayer::default, pool(workers, job));
        assert!(run.lost() == 0.0 && run.load() < 1.05, "{workers} x {job} s: {}", run.load());
    }
}

#[test]
fn a_queue_that_keeps_moving_is_not_silence() {
    let run = run(World::batch(1000, 1000, 1), RetryLayer::default, pool(5, 2.0));
    assert!(run.lost() == 0.0 && run.load() < 1.01 && run.duration() > 399.0);
}

#[test]
fn a_dropped_connection_does_not_make_slow_calls_miss_their_deadline() {
    let layer = || RetryLayer::default().deadline(secs(10));
    let run = run(World::batch(1000, 1000, 1), layer, |hit| match hit.first_try {
        true => Answer::new(502, 2.0),
        false => Answer::new(200, 3.0),
    });
    assert_eq!(run.lost(), 0.0);
}

#[test]
fn a_burst_of_which_many_time_out_at_a_gateway_is_saved() {
    for seed in 0..10 {
        let run = run(World::batch(500, 500, seed), RetryLayer::default, |mut hit| {
            if hit.rng.random_bool(0.38) { hit.answer_in(504, 5.0) } else { hit.answer(200) }
        });
        // Four attempts would save 97.9%.
        assert!(run.success(|_| true) > 95.5, "seed {seed}");
    }
}

#[test]
fn a_stall_loses_no_call_at_a_host_that_always_takes_most_of_the_timeout() {
    let layer = || RetryLayer::default().attempt_timeout(secs(1));
    let run = run(World::poisson(100.0, 60.0, 1), layer, |hit| {
        Answer::new(200, if (10.0..13.0).contains(&hit.at) { 1000.0 } else { 0.8 })
    });
    assert_eq!(run.lost(), 0.0);
}

#[test]
fn a_host_that_is_slow_to_fail_is_not_taken_for_one_that_is_slow_to_answer() {
    let run = run(World::batch(1000, 1000, 1), RetryLayer::default, |_| Answer::new(500, 5.0));
    assert!(run.load() < 1.25, "{}", run.load());
}

#[test]
fn a_breaker_opens_at_a_host_that_hangs_once_calls_time_out() {
    let layer = || RetryLayer::default().circuit_breaker().deadline(secs(30));
    let run = run(World::poisson(10.0, 100.0, 1), layer, |_| Answer::new(200, 1000.0));
    assert!(run.calls.iter().filter(|call| call.at > 60.0 && call.attempts > 0).count() < 40);
}

fn throttled(batch: Batch, seed: u64) -> Run {
    run(batch.world(seed), || RetryLayer::default().throttle(), batch.server())
}

#[test]
fn the_throttle_loses_no_call_and_little_time_at_any_vendors_limit() {
    for (name, batch) in PLAIN_LIMITS.into_iter().chain(VENDORS) {
        let run = throttled(batch, 1);
        let (too_large, took) = (name.contains("always refused"), run.duration() / batch.ideal());
        assert!(
            run.lost() == f64::from(too_large) && took < 1.45,
            "{name}: {} lost, {took}",
            run.lost()
        );
    }
}

/// A batch that takes several windows, or several fillings of a bucket.
fn random_batch(seed: u64) -> Batch {
    use Dialect::*;
    let rng = &mut SmallRng::seed_from_u64(seed);
    let dialect = pick(rng, &[Bare(429), Slack, Kong, GitHub, Auth0, Laravel, Jira, OpenAi]);
    let (size, seconds) = (pick(rng, &[1, 3, 10, 50, 200]), pick(rng, &[1, 5, 15, 60]));
    let is_bucket = matches!(dialect, Auth0 | OpenAi)
        || matches!(dialect, Bare(_) | Slack | Jira) && rng.random();
    let heads: [fn(usize) -> _; 3] = [
        USUAL.head,
        |call| Request::get(format!("http://a.test/{}", call % 3)),
        |call| Request::put(format!("http://a.test/{call}")),
    ];
    Batch {
        calls: (size as usize * 10).max(100),
        workers: pick(rng, &[1, 2, 7, 16, 60, 1000]),
        head: pick(rng, &heads),
        dialect,
        meter: if is_bucket {
            bucket(size, f64::from(size) / f64::from(seconds))
        } else {
            window(size, seconds)
        },
        latency: (pick(rng, &[0.005, 0.05, 0.5, 5.0, 40.0]), pick(rng, &[0.005, 0.05, 0.5])),
        ..USUAL
    }
}

#[test]
fn the_throttle_loses_no_call_to_a_random_limit() {
    for seed in cases(200) {
        let batch = Batch { hidden: seed % 2 == 0, ..random_batch(seed) };
        assert_eq!(throttled(batch, seed).lost(), 0.0, "seed {seed}: {batch:?}");
    }
}

#[test]
fn quota_headers_do_not_make_a_batch_slower() {
    let mut slower = 0;
    for seed in cases(200) {
        let batch = random_batch(seed);
        let took = |hidden| throttled(Batch { hidden, ..batch }, seed).duration();
        let ratio = took(false) / took(true);
        assert!(ratio < 1.5, "seed {seed}: {ratio} for {batch:?}");
        slower += u64::from(ratio > 1.15);
    }
    // At windows of one second, a reset in whole seconds is now and then a second late.
    assert!(slower <= cases(200).end / 1000, "{slower}");
}

#[test]
fn a_gateway_with_a_deadline_uses_its_limit_and_one_without_queues() {
    let world = World::poisson(200.0, 40.0, 1);
    let timed = run(world, || RetryLayer::default().throttle().deadline(secs(5)), USUAL.server());
    assert!(timed.success(|call| (10.0..35.0).contains(&call.at)) > 45.0);
    assert_eq!(run(world, || RetryLayer::default().throttle(), USUAL.server()).lost(), 0.0);
}

#[test]
fn groups_and_the_breaker_follow_the_evidence_at_any_traffic() {
    for (name, least, scenario) in groups::SCENARIOS {
        let result = scenario(1);
        assert!(result >= least, "{name}: {result}");
    }
}

#[test]
fn a_group_saves_no_fewer_reads_than_round_robin_with_plain_retrying() {
    let groups = cases(40).map(|seed| groups::DrawnGroup::new(seed, 1000.0));
    for drawn in groups.filter(|drawn| !drawn.is_post) {
        let (ours, plain) = drawn.score();
        assert!(ours > plain - 1.0, "{ours} and {plain} in {drawn:?}");
    }
}
