//! Blips, outages, flaky hosts, overload and stalls.

use std::sync::{Arc, Mutex};

use benches::secs;
use rand::RngExt;

use crate::{
    Scenario,
    world::{Bucket, World, stalling},
};

/// Attempts for each call, and the mean time to fail after the first 20 s.
pub fn outage(rate: f64, seconds: f64) -> Scenario {
    Box::new(move |who, seed, paused| {
        let run = World { paused, ..World::poisson(rate, seconds, seed) }
            .run(who.untimed(), |mut hit| hit.answer(503));
        let late = run.calls.iter().filter(|call| call.at > 20.0);
        vec![run.load(), crate::mean(late.map(|call| call.latency).collect())]
    })
}

/// The percentage that succeed of the calls that start in the blip. Only successes take `latency`.
pub fn blip(rate: f64, seconds: f64, latency: f64) -> Scenario {
    Box::new(move |who, seed, paused| {
        // Ten healthy seconds first, to fill every peer's budget.
        let blip = 10.0..10.0 + seconds;
        let during = blip.clone();
        let run = World { paused, ..World::poisson(rate, seconds + 25.0, seed) }.run(
            who.untimed(),
            move |mut hit| {
                if during.contains(&hit.at) { hit.answer(503) } else { hit.answer_in(200, latency) }
            },
        );
        vec![run.success(|call| blip.contains(&call.at))]
    })
}

/// Success, and attempts for each call.
pub fn flaky(rate: f64, share: f64, status: u16) -> Scenario {
    Box::new(move |who, seed, _| {
        let run = World::poisson(rate, 30_000.0 / rate, seed).run(who.untimed(), move |mut hit| {
            let fails = hit.rng.random_bool(share);
            hit.answer(if fails { status } else { 200 })
        });
        vec![run.success(|_| true), run.load()]
    })
}

pub fn each_fails_once(calls: usize) -> Scenario {
    Box::new(move |who, seed, _| {
        let run = World::batch(calls, calls, seed)
            .run(who.untimed(), |mut hit| hit.answer(if hit.first_try { 503 } else { 200 }));
        vec![run.success(|_| true)]
    })
}

/// A FIFO server of 1000/s that stalls for 10 s, and still works through abandoned requests.
/// Gives the time from the end of the stall until its queue is shorter than the clients' timeout.
pub fn stall(clients: usize) -> Scenario {
    Box::new(move |who, seed, _| {
        let (end, horizon, last_late) = (20.0, 300.0, Arc::new(Mutex::new(0.0)));
        let (mut server, late) = (stalling(1000.0), last_late.clone());
        World { clients, ..World::poisson(800.0, horizon, seed) }.run(
            who.timed(secs(1)),
            move |hit| {
                let (at, answer) = (hit.at, server(hit));
                if answer.latency > 1.0 {
                    *late.lock().unwrap() = at;
                }
                answer
            },
        );
        let last_late = *last_late.lock().unwrap();
        vec![if last_late > horizon - 1.0 { f64::INFINITY } else { last_late - end }]
    })
}

/// Success, and attempts for each call, at twice the capacity of a server that sheds with 503.
pub fn overload() -> Scenario {
    Box::new(|who, seed, _| {
        let mut capacity = Bucket::new(500.0, 50.0);
        let run = World::poisson(1000.0, 60.0, seed).run(who.untimed(), move |mut hit| {
            hit.answer(if capacity.admits(hit.at) { 200 } else { 503 })
        });
        vec![run.success(|_| true), run.load()]
    })
}

/// A 9 s blip at 200/s, after which the server sheds above 600/s.
pub fn blip_then_shedding() -> Scenario {
    Box::new(|who, seed, _| {
        let mut capacity = Bucket::new(600.0, 50.0);
        let run = World::poisson(200.0, 40.0, seed).run(who.untimed(), move |mut hit| {
            hit.answer(if !(10.0..19.0).contains(&hit.at) && capacity.admits(hit.at) {
                200
            } else {
                503
            })
        });
        vec![run.success(|_| true)]
    })
}

/// 30% of calls go to a route that always answers `status`. Gives the success of the others, which
/// fail 10% of their attempts.
pub fn broken_route(status: u16) -> Scenario {
    Box::new(move |who, seed, _| {
        let run = World::poisson(1000.0, 60.0, seed).run(who.untimed(), move |mut hit| {
            let flaky = if hit.rng.random_bool(0.1) { 500 } else { 200 };
            hit.answer(if hit.call % 10 < 3 { status } else { flaky })
        });
        vec![run.success(|call| call.id % 10 >= 3)]
    })
}

pub fn sequential_timeouts() -> Scenario {
    Box::new(|who, seed, _| {
        let run = World::batch(10_000, 1, seed).run(who.timed(secs(1)), |mut hit| {
            let latency = if hit.rng.random_bool(0.3) { 1000.0 } else { 0.02 };
            hit.answer_in(200, latency)
        });
        vec![run.success(|_| true)]
    })
}

/// One call in eight goes to a broken route, at a limit with room for little but first attempts.
/// Gives the success of the others, for steady arrivals and for a batch.
pub fn broken_route_at_a_limit() -> Scenario {
    Box::new(|who, seed, _| {
        let success = |world: World| {
            let mut limit = Bucket::new(205.0, 205.0);
            let run = world.run(who.untimed(), move |mut hit| match limit.admits(hit.at) {
                true => hit.answer(if hit.call % 8 == 0 { 500 } else { 200 }),
                false => hit.answer(429).header("retry-after", 1),
            });
            run.success(|call| call.id % 8 != 0)
        };
        vec![success(World::poisson(200.0, 60.0, seed)), success(World::batch(10_000, 200, seed))]
    })
}
