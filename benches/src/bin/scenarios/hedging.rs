//! The latency tail, beside `tower::hedge`.

use std::sync::{Arc, Mutex};

use benches::{AlwaysHedge, quantile, secs, table};
use rand::RngExt;
use rand_distr::LogNormal;
use tower::{Layer, ServiceExt, service_fn};
use tower_http_retry::HedgeLayer;

use crate::{
    Seeds, cell,
    world::{Answer, Client, Run, World},
};

pub fn print(seeds: &Seeds) {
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
        &["Scenario", "HedgeLayer", "No hedge", "tower::hedge"],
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
                World::poisson(rate, seconds, seed).run(
                    |server, _| wrap(server, rate),
                    move |hit| {
                        let usual = hit.rng.sample(LogNormal::new(0.010f64.ln(), 0.25).unwrap());
                        let factor = if hit.rng.random_bool(tail) { 50.0 } else { 1.0 };
                        Answer::new(
                            200,
                            usual * factor * if hit.at > seconds / 2.0 { slowdown } else { 1.0 },
                        )
                    },
                )
            };
            cell(seeds.clone().map(run).map(figures))
        });
        println!("| {name} | {} |", all.join(" | "));
    }
}
