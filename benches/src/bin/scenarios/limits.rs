//! Batches and steady traffic into rate limits.

use benches::{secs, table};
use http::Request;
use tower::{Layer, ServiceExt};
use tower_http_retry::RetryLayer;

use crate::{
    Scenario, Seeds, cell,
    contenders::Contender::Throttled,
    vendors::{Batch, Dialect, USUAL, VENDORS, bucket, window},
    world::{Client, World},
};

/// Calls lost, requests refused, and the time over the ideal.
pub fn scenario(batch: Batch) -> Scenario {
    Box::new(move |who, seed, paused| {
        let run = World { paused, ..batch.world(seed) }.run(who.untimed(), batch.server());
        vec![run.lost(), run.attempts.len() as f64 - run.count(200), run.duration() / batch.ideal()]
    })
}

/// Calls completed and attempts wasted, of `calls` at once into 50 a second.
pub fn at_once(calls: usize) -> Scenario {
    Box::new(move |who, seed, _| {
        let run = Batch { calls, workers: calls, meter: bucket(50, 50.0), ..USUAL }
            .run(who.untimed(), seed);
        vec![run.count(200), run.count(429)]
    })
}

/// At twice a limit of 100/s, after the first minute: the mean time to fail, and the percentage of
/// the limit that gives callers an answer. Then the attempts for each call. The throttle has a
/// deadline of 5 s.
pub fn gateway() -> Scenario {
    Box::new(|who, seed, _| {
        let wrap = |server, seed| match who {
            Throttled => Client::new(
                RetryLayer::default()
                    .throttle()
                    .deadline(secs(5))
                    .jitter_seed(seed)
                    .layer(server)
                    .map_err(Into::into),
            ),
            _ => who.untimed()(server, seed),
        };
        let run = World::poisson(200.0, 180.0, seed).run(wrap, USUAL.server());
        let failed = run.calls.iter().filter(|call| call.at > 60.0 && !call.succeeded);
        let served = run
            .calls
            .iter()
            .filter(|call| call.succeeded && (60.0..180.0).contains(&(call.at + call.latency)));
        let to_fail = crate::mean(failed.map(|call| call.latency).collect());
        vec![to_fail, served.count() as f64 / 120.0, run.load()]
    })
}

pub fn print_vendors(seeds: &Seeds) {
    let columns = ["Batch", "`throttle()`", "With the quota hidden", "Plain"];
    table("Calls lost / refused / time over ideal", &columns);
    for (name, batch) in VENDORS {
        let contenders = [(Throttled, false), (Throttled, true), (crate::Contender::Tower, false)];
        let cells = contenders.map(|(who, hidden)| {
            cell(seeds.clone().map(|seed| scenario(Batch { hidden, ..batch })(who, seed, true)))
        });
        println!("| {name} | {} |", cells.join(" | "));
    }
    table(
        "Beside a path that is at its own limit",
        &["Limit", "The longest call to another path, in seconds"],
    );
    for (name, dialect, meter) in [
        ("GitHub's GraphQL, spent for an hour", Dialect::GitHub, window(50, 3600)),
        ("A Slack method", Dialect::Slack, window(20, 60)),
        ("A Discord channel", Dialect::Kong, window(5, 30)),
    ] {
        let server = Batch { dialect, meter, scope: |path| path.strip_prefix("/limited"), ..USUAL };
        let head = |call| Request::get(format!("http://a.test/{}", ["limited", "other"][call % 2]));
        let longest = |seed| {
            let run = World { head, ..World::poisson(2.0, 120.0, seed) }
                .run(Throttled.untimed(), server.server());
            vec![run.calls.iter().skip(1).step_by(2).map(|call| call.latency).fold(0.0, f64::max)]
        };
        println!("| {name} | {} |", cell(seeds.clone().map(longest)));
    }
}
