//! Outcomes under faults, for the real crates over simulated servers: `scenarios [FIRST_SEED]`.

mod contenders;
mod plot;
mod world;

use std::sync::{Arc, Mutex};

use benches::{AlwaysHedge, quantile, secs, table};
use contenders::{ALL, Client, Contender};
use rand::RngExt;
use rand_distr::LogNormal;
use tower::{Layer, ServiceExt, service_fn};
use tower_http_retry::HedgeLayer;
use world::{Hit, Run, World};

const SEEDS: u64 = 5;

type Scenario = Box<dyn Fn(Contender, u64) -> Vec<f64>>;

fn outage(rate: f64, seconds: f64) -> Scenario {
    Box::new(move |who, seed| {
        vec![World::poisson(rate, seconds, seed).run(who, |mut hit| hit.answer(503)).load()]
    })
}

fn blip(rate: f64, seconds: f64) -> Scenario {
    Box::new(move |who, seed| {
        // Ten healthy seconds first, to fill every peer's budget.
        let run = World::poisson(rate, seconds + 20.0, seed).run(who, move |mut hit| {
            hit.answer(if (10.0..10.0 + seconds).contains(&hit.at) { 503 } else { 200 })
        });
        vec![run.success(|call| call.first_try_failed)]
    })
}

fn flaky(rate: f64, share: f64) -> Scenario {
    Box::new(move |who, seed| {
        let run = World::poisson(rate, 30_000.0 / rate, seed).run(who, move |mut hit| {
            let fails = hit.rng.random_bool(share);
            hit.answer(if fails { 503 } else { 200 })
        });
        vec![run.success(|_| true), run.load()]
    })
}

fn burst(calls: usize) -> Scenario {
    Box::new(move |who, seed| {
        vec![
            World::at_once(calls, seed)
                .run(who, |mut hit| hit.answer(if hit.first_try { 503 } else { 200 }))
                .success(|_| true),
        ]
    })
}

/// A FIFO server of 1000/s that stalls, and still works through the requests that were abandoned.
/// Gives the time from the end of the stall until its queue is shorter than the clients' timeout.
fn stall(rate: f64, seconds: f64, clients: usize) -> Scenario {
    Box::new(move |who, seed| {
        let (end, horizon, last_late) = (10.0 + seconds, 300.0, Arc::new(Mutex::new(0.0)));
        let (mut free_at, late) = (0.0f64, last_late.clone());
        World { clients, timeout: secs(1), ..World::poisson(rate, horizon, seed) }.run(
            who,
            move |hit| {
                free_at = free_at.max(hit.at) + 0.001;
                if (10.0..end).contains(&free_at) {
                    free_at = end;
                }
                if free_at - hit.at > 1.0 {
                    *late.lock().unwrap() = hit.at;
                }
                (200, free_at - hit.at)
            },
        );
        let last_late = *last_late.lock().unwrap();
        vec![if last_late > horizon - 1.0 { f64::INFINITY } else { last_late - end }]
    })
}

/// A server that answers `status` to whatever exceeds `capacity` a second.
fn shedding(capacity: f64, status: u16) -> impl FnMut(Hit<'_>) -> (u16, f64) {
    let (mut tokens, mut last) = (50.0f64, 0.0);
    move |mut hit| {
        (tokens, last) = ((tokens + (hit.at - last) * capacity).min(50.0), hit.at);
        let allowed = tokens >= 1.0;
        tokens -= f64::from(u8::from(allowed));
        hit.answer(if allowed { 200 } else { status })
    }
}

fn overload() -> Scenario {
    Box::new(|who, seed| {
        let run = World::poisson(1000.0, 60.0, seed).run(who, shedding(500.0, 503));
        vec![run.success(|_| true), run.load()]
    })
}

/// A limit of 50 a second, past which the answer is 429 with `Retry-After: 1`.
fn limiter(calls: usize) -> Scenario {
    Box::new(move |who, seed| {
        let run = World::at_once(calls, seed).run(who, shedding(50.0, 429));
        let completed = run.calls.iter().filter(|call| call.succeeded).count();
        vec![completed as f64, (run.attempts.len() - completed) as f64]
    })
}

/// Each figure of `runs`, reduced over the seeds.
fn cell(runs: &[Vec<f64>], reduce: impl Fn(Vec<f64>) -> f64) -> String {
    let figure = |n: usize| match reduce(runs.iter().map(|run| run[n]).collect()) {
        f64::INFINITY => "never".to_owned(),
        0.0 => "0".to_owned(),
        small @ ..4.5 => format!("{small:.3}"),
        large @ 101.0.. => format!("{large:.0}"),
        other => format!("{other:.1}"),
    };
    (0..runs[0].len()).map(figure).collect::<Vec<_>>().join(" / ")
}

fn mean(figures: Vec<f64>) -> f64 {
    figures.iter().sum::<f64>() / figures.len() as f64
}

fn range(runs: &[Vec<f64>]) -> String {
    format!("{} to {}", cell(runs, |all| quantile(all, 0.0)), cell(runs, |all| quantile(all, 1.0)))
}

fn main() {
    let first: u64 =
        std::env::args().nth(1).map_or(2000, |seed| seed.parse().expect("the seed is a number"));
    let runs = |scenario: &Scenario, who| {
        (first..first + SEEDS).map(|seed| scenario(who, seed)).collect::<Vec<_>>()
    };

    let columns: Vec<_> =
        ["Scenario"].into_iter().chain(ALL.map(Contender::name)).chain(["Our range"]).collect();
    table(&format!("Means over seeds {first} to {}", first + SEEDS - 1), &columns);
    for (name, scenario) in [
        ("60 s outage at 1000/s: attempts per call", outage(1000.0, 60.0)),
        ("1 s blip at 200/s: % saved", blip(200.0, 1.0)),
        ("3 s blip at 200/s: % saved", blip(200.0, 3.0)),
        ("30% fail at 1000/s: % success / load", flaky(1000.0, 0.3)),
        ("50% fail at 1/s: % success / load", flaky(1.0, 0.5)),
        ("200 at once, each fails once: % success", burst(200)),
        ("10 s stall at 80% load: seconds to recover", stall(800.0, 10.0, 1)),
        ("500 at once into 50/s: completed / wasted", limiter(500)),
        ("Twice the capacity of a server that sheds: % success / load", overload()),
        ("5 s blip at 200/s: % saved", blip(200.0, 5.0)),
        ("50% fail at 1000/s: % success / load", flaky(1000.0, 0.5)),
        ("The stall, over 800 clients: seconds to recover", stall(800.0, 10.0, 800)),
    ] {
        let all = ALL.map(|who| runs(&scenario, who));
        println!(
            "| {name} | {} | {} |",
            all.each_ref().map(|runs| cell(runs, mean)).join(" | "),
            range(&all[0])
        );
    }

    table("Sweeps, with the default settings", &["Scenario", "Varied", "Results"]);
    let sweep = |name: &str, varied: &str, values: &[f64], scenario: &dyn Fn(f64) -> Scenario| {
        let results = values.iter().map(|&value| {
            format!("{value}: {}", cell(&runs(&scenario(value), Contender::Ours), mean))
        });
        println!("| {name} | {varied} | {} |", results.collect::<Vec<_>>().join("; "));
    };
    sweep(
        "60 s outage: attempts per call",
        "calls/s",
        &[1.0, 10.0, 100.0, 500.0, 2000.0],
        &|rate| outage(rate, 60.0),
    );
    sweep("Outage at 1000/s: attempts per call", "seconds", &[10.0, 30.0, 120.0], &|seconds| {
        outage(1000.0, seconds)
    });
    sweep("Blip at 200/s: % saved", "seconds", &[0.5, 2.0, 2.5, 3.5, 4.0], &|seconds| {
        blip(200.0, seconds)
    });
    sweep("1 s blip: % saved", "calls/s", &[20.0, 50.0, 1000.0, 5000.0], &|rate| blip(rate, 1.0));
    sweep("3 s blip: % saved", "calls/s", &[5.0, 20.0, 50.0, 1000.0, 5000.0], &|rate| {
        blip(rate, 3.0)
    });
    sweep(
        "Flaky at 1000/s: % success / load",
        "% failing",
        &[10.0, 20.0, 35.0, 40.0],
        &|percent| flaky(1000.0, percent / 100.0),
    );
    sweep("50% fail: % success / load", "calls/s", &[0.1, 10.0, 100.0], &|rate| flaky(rate, 0.5));
    sweep("Each fails once: % success", "calls", &[50.0, 1000.0, 5000.0], &|calls| {
        burst(calls as usize)
    });
    sweep("Stall at 80% load: seconds to recover", "seconds", &[5.0, 20.0], &|seconds| {
        stall(800.0, seconds, 1)
    });
    sweep("10 s stall: seconds to recover", "calls/s", &[600.0, 900.0], &|rate| {
        stall(rate, 10.0, 1)
    });
    sweep("Limiter: completed / wasted", "calls", &[100.0, 250.0, 1000.0, 2000.0], &|calls| {
        limiter(calls as usize)
    });

    hedging(first);
    plot::draw(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/faults.svg"), first).unwrap();
}

fn hedging(first: u64) {
    let wrappers: [fn(Client, f64) -> Client; 3] = [
        |server, _| Client::new(HedgeLayer::default().layer(server)),
        |server, _| server,
        |server, rate| {
            // Its histogram covers a thousand calls.
            let period = secs(1000).div_f64(rate);
            // It is not `Clone`. A buffer would do too, but this adds no task.
            let hedge = Arc::new(Mutex::new(tower::hedge::Hedge::new(
                server,
                AlwaysHedge,
                20,
                0.95,
                period,
            )));
            Client::new(service_fn(move |request| {
                let mut hedge = hedge.lock().unwrap();
                let ready = futures_util::FutureExt::now_or_never(hedge.ready()).unwrap().unwrap();
                tower::Service::call(ready, request)
            }))
        },
    ];
    table(
        "Hedging: p99 ms / p99.9 ms / % extra load",
        &["Scenario", "HedgeLayer", "No hedge", "tower::hedge", "Our range"],
    );
    for (name, rate, tail, slowdown) in [
        ("2% of attempts 50x slower, 1000/s", 1000.0, 0.02, 1.0),
        ("The same at 10/s", 10.0, 0.02, 1.0),
        ("1% slower", 1000.0, 0.01, 1.0),
        ("4% slower", 1000.0, 0.04, 1.0),
        ("8% slower", 1000.0, 0.08, 1.0),
        ("2%, and the server turns 5x slower half way", 1000.0, 0.02, 5.0),
    ] {
        let seconds = 100_000.0 / rate;
        let figures = |run: Run| {
            let latencies: Vec<_> = run.calls.iter().map(|call| call.latency * 1000.0).collect();
            vec![
                quantile(latencies.clone(), 0.99),
                quantile(latencies, 0.999),
                (run.load() - 1.0) * 100.0,
            ]
        };
        let all = wrappers.map(|wrap| {
            let run = |seed| {
                World::poisson(rate, seconds, seed).run_with(
                    |server, _| wrap(server, rate),
                    move |hit| {
                        let usual = hit.rng.sample(LogNormal::new(0.010f64.ln(), 0.25).unwrap());
                        let factor = if hit.rng.random_bool(tail) { 50.0 } else { 1.0 };
                        (200, usual * factor * if hit.at > seconds / 2.0 { slowdown } else { 1.0 })
                    },
                )
            };
            (first..first + SEEDS).map(run).map(figures).collect::<Vec<_>>()
        });
        println!(
            "| {name} | {} | {} |",
            all.each_ref().map(|runs| cell(runs, mean)).join(" | "),
            range(&all[0])
        );
    }
}
