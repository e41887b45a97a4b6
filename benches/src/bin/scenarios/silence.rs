//! Slow hosts and lost attempts, with the default timeouts.

use benches::{secs, table};
use http::Request;
use rand::RngExt;
use tower::{Layer, ServiceExt, retry::Retry, timeout::Timeout};
use tower_http_retry::RetryLayer;

use crate::{
    Seeds, cell,
    plain::{Plain, Throttle},
    world::{Answer, Client, Hit, Run, World, pool},
};

/// Makes a client from the server, a deadline in seconds and a seed.
type Wrap = fn(Client, Option<u64>, u64) -> Client;

fn ours(server: Client, deadline: Option<u64>, seed: u64) -> Client {
    let layer = deadline.map(secs).into_iter().fold(RetryLayer::default(), RetryLayer::deadline);
    Client::new(layer.jitter_seed(seed).layer(server).map_err(Into::into))
}

fn plain(server: Client, deadline: Option<u64>, seed: u64) -> Client {
    let retry = Retry::new(Plain::new(seed, Throttle::None), Timeout::new(server, secs(10)));
    bare(Client::new(retry), deadline, seed)
}

/// With no deadline, its caller leaves after an hour.
fn bare(server: Client, deadline: Option<u64>, _: u64) -> Client {
    Client::new(Timeout::new(server, secs(deadline.unwrap_or(3600))))
}

fn hanging(share: f64, latency: f64) -> impl FnMut(Hit<'_>) -> Answer {
    move |mut hit| match hit.rng.random_bool(share) {
        true => Answer::new(200, 1e5),
        false => hit.answer_in(200, latency),
    }
}

/// Sends one call in `EVERY` to `/slow`.
fn with_slow_path<const EVERY: usize>(world: World) -> World {
    let head = |call| {
        Request::get(["http://a.test/slow", "http://a.test/"][usize::from(call % EVERY != 0)])
    };
    World { head, ..world }
}

pub fn print(seeds: &Seeds) {
    fn run(
        world: World,
        (wrap, deadline): (Wrap, Option<u64>),
        server: impl FnMut(Hit<'_>) -> Answer + Send + 'static,
    ) -> Run {
        world.run(|server, seed| wrap(server, deadline, seed), server)
    }
    let figures = |run: Run| vec![run.success(|_| true), run.load()];
    let row = |name: &str, scenario: &dyn Fn(Wrap, u64) -> Vec<f64>| {
        let cells =
            [ours, plain, bare].map(|wrap| cell(seeds.clone().map(|seed| scenario(wrap, seed))));
        println!("| {name} | {} |", cells.join(" | "));
    };
    table(
        "Silence: % success / attempts per call",
        &["Scenario", "Default", "Plain, 10 s", "Bare"],
    );
    row("A GET that takes 45 s: % success / seconds", &|wrap, seed| {
        let run = run(World::batch(1, 1, seed), (wrap, None), |_| Answer::new(200, 45.0));
        vec![run.success(|_| true), run.duration()]
    });
    row("A 25 s host, under a 30 s deadline", &|wrap, seed| {
        figures(run(World::poisson(1.0, 600.0, seed), (wrap, Some(30)), |_| Answer::new(200, 25.0)))
    });
    row("The same, but the caller leaves after 30 s", &|wrap, seed| {
        let world = World { leave_after: Some(30.0), ..World::poisson(1.0, 600.0, seed) };
        figures(run(world, (wrap, None), |_| Answer::new(200, 25.0)))
    });
    row(
        "A route with four workers and jobs of 25 s, at 60% load, beside 10 quick calls a second",
        &|wrap, seed| {
            let (world, mut workers) =
                (with_slow_path::<105>(World::poisson(10.1, 6000.0, seed)), pool(4, 25.0));
            let run = run(world, (wrap, None), move |mut hit| {
                if hit.call % 105 == 0 { workers(hit) } else { hit.answer(200) }
            });
            let slow = run.calls.iter().step_by(105).map(|call| f64::from(call.attempts));
            vec![run.success(|call| call.id % 105 == 0), crate::mean(slow.collect())]
        },
    );
    row("One worker, jobs of 60 s, one caller", &|wrap, seed| {
        figures(run(World::batch(50, 1, seed), (wrap, None), pool(1, 60.0)))
    });
    row("1000 GETs queued at four workers of 4 s", &|wrap, seed| {
        figures(run(World::batch(1000, 1000, seed), (wrap, None), pool(4, 4.0)))
    });
    row("1000 POSTs", &|wrap, seed| {
        let world =
            World { head: |_| Request::post("http://a.test/"), ..World::batch(1000, 1000, seed) };
        figures(run(world, (wrap, None), pool(4, 4.0)))
    });
    for share in [5, 20, 45] {
        row(&format!("{share}% of attempts hang, at 100 a second"), &|wrap, seed| {
            figures(run(
                World::poisson(100.0, 300.0, seed),
                (wrap, None),
                hanging(f64::from(share) / 100.0, 0.02),
            ))
        });
    }
    row("5% hang, and another path sometimes takes 16 s, under a 30 s deadline", &|wrap, seed| {
        let (world, mut usual) =
            (with_slow_path::<200>(World::poisson(100.0, 300.0, seed)), hanging(0.05, 0.02));
        figures(run(world, (wrap, Some(30)), move |hit| {
            if hit.call % 200 == 0 { Answer::new(200, 16.0) } else { usual(hit) }
        }))
    });
    row("1000 at once, 20% hang, answers take 6 s", &|wrap, seed| {
        figures(run(World::batch(1000, 1000, seed), (wrap, None), hanging(0.2, 6.0)))
    });
    row("Every attempt hangs: seconds until 1 GET, and 1000, have failed", &|wrap, seed| {
        [1, 1000]
            .map(|calls| {
                run(World::batch(calls, calls, seed), (wrap, None), hanging(1.0, 0.0)).duration()
            })
            .into()
    });
}
