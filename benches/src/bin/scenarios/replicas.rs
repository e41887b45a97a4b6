//! Three replicas at 1000 calls a second, beside tower's `balance` under `retry`.

use benches::{quantile, secs, table};
use tower::{
    Layer, ServiceBuilder, ServiceExt,
    balance::p2c::Balance,
    buffer::Buffer,
    discover::ServiceList,
    load::{CompleteOnResponse, PendingRequests},
    retry::Retry,
};
use tower_http_retry::{Endpoints, HedgeLayer, RetryLayer};

use crate::{
    Seeds, cell,
    groups::{DrawnGroup, MEMBERS, SCENARIOS},
    plain::{Plain, Throttle},
    world::{Answer, Client, Hit, REFUSED, Req, Run, World},
};

pub fn ours(server: Client, seed: u64) -> Client {
    let layer =
        RetryLayer::default().jitter_seed(seed).endpoints(Endpoints::balanced(MEMBERS).unwrap());
    Client::new(layer.layer(server).map_err(Into::into))
}

fn hedged(server: Client, seed: u64) -> Client {
    ours(Client::new(HedgeLayer::default().layer(server)), seed)
}

/// The less loaded of two, with a timeout when ours sends its first copy.
pub fn tower(server: Client, seed: u64) -> Client {
    let member = |uri: &'static str| {
        let address = move |mut request: Req| {
            *request.uri_mut() = http::Uri::from_static(uri);
            request
        };
        let member =
            ServiceBuilder::new().timeout(secs(10)).map_request(address).service(server.clone());
        PendingRequests::new(member, CompleteOnResponse::default())
    };
    let balance = Balance::new(ServiceList::new::<Req>(Vec::from(MEMBERS.map(member))));
    Client::new(Retry::new(Plain::new(seed, Throttle::None), Buffer::new(balance, 100_000)))
}

fn p99(run: &Run) -> f64 {
    quantile(run.calls.iter().map(|call| call.latency).collect(), 0.99)
}

type Wrap = fn(Client, u64) -> Client;

pub fn print(seeds: &Seeds) {
    let run = |wrap: Wrap, seed, server: Box<dyn FnMut(Hit<'_>) -> Answer + Send>| {
        World::poisson(1000.0, 70.0, seed).run(wrap, server)
    };
    let healthy = |wrap, seed| p99(&run(wrap, seed, Box::new(|mut hit| hit.answer(200))));
    let refuse = || Answer::new(REFUSED, 0.001);
    let two_refuse = |wrap, seed| {
        let run = run(
            wrap,
            seed,
            Box::new(move |mut hit| if hit.host == "c.test" { hit.answer(200) } else { refuse() }),
        );
        let wasted = 100.0 * run.count(REFUSED) / run.attempts.len() as f64;
        vec![run.success(|_| true), p99(&run) / healthy(wrap, seed), wasted]
    };
    let one_hangs = |wrap, seed| {
        let run = run(
            wrap,
            seed,
            Box::new(|mut hit| hit.answer_in(200, if hit.host == "a.test" { 1e6 } else { 0.02 })),
        );
        let slow = run.calls.iter().filter(|call| call.latency > 1.0).count();
        vec![run.success(|_| true), 100.0 * slow as f64 / run.calls.len() as f64]
    };
    let rolling = |wrap, seed| {
        let server = move |mut hit: Hit<'_>| {
            let down = MEMBERS.get(((hit.at - 5.0) / 20.0).floor() as i64 as usize);
            if down.is_some_and(|down| down.contains(hit.host)) {
                refuse()
            } else {
                hit.answer(200)
            }
        };
        vec![run(wrap, seed, Box::new(server)).lost()]
    };
    let all_down = |wrap, seed| vec![run(wrap, seed, Box::new(move |_| refuse())).load()];
    let one_slow = |wrap, seed| {
        let run = run(
            wrap,
            seed,
            Box::new(|mut hit| hit.answer_in(200, if hit.host == "a.test" { 0.4 } else { 0.02 })),
        );
        vec![p99(&run) / healthy(wrap, seed)]
    };

    table("Three replicas", &["Scenario", "`endpoints`", "tower `balance` + `retry`"]);
    let row = |name: &str, ours: Wrap, scenario: &dyn Fn(Wrap, u64) -> Vec<f64>| {
        let [ours, tower] =
            [ours, tower].map(|wrap| cell(seeds.clone().map(|seed| scenario(wrap, seed))));
        println!("| {name} | {ours} | {tower} |");
    };
    row(
        "Two refuse: % success / p99 over a healthy group's / % of attempts to them",
        ours,
        &two_refuse,
    );
    row("One hangs: % success / % slower than 1 s", ours, &one_hangs);
    row("Each is down for 20 s in turn: calls lost", ours, &rolling);
    row("All are down: attempts per call", ours, &all_down);
    row("One is 20x slower, ours with `HedgeLayer`: p99 over a healthy group's", hedged, &one_slow);

    table("Groups and the breaker in other traffic", &["Scenario", "Result"]);
    for (name, _, scenario) in SCENARIOS {
        println!("| {name} | {} |", cell(seeds.clone().map(|seed| vec![scenario(seed)])));
    }

    let columns = ["Calls", "% success", "With round robin", "Worlds over a point behind", "Worst"];
    table("500 random groups", &columns);
    let groups = Vec::from_iter((0..500).map(|seed| DrawnGroup::new(seed, 3000.0)));
    for kind in ["GET", "POST sent once, `balanced`", "POST sent once, `in_order`"] {
        let is_kind = |group: &&DrawnGroup| match kind {
            "GET" => !group.is_post,
            _ => group.is_post && group.is_balanced == kind.contains("balanced"),
        };
        let (ours, plain): (Vec<_>, Vec<_>) =
            groups.iter().filter(is_kind).map(DrawnGroup::score).unzip();
        let gaps = plain.iter().zip(&ours).map(|(plain, ours)| plain - ours);
        let (behind, worst) =
            (gaps.clone().filter(|gap| *gap > 1.0).count(), gaps.fold(0.0, f64::max));
        let (worlds, mean) = (ours.len(), |of: &[f64]| of.iter().sum::<f64>() / of.len() as f64);
        let (ours, plain) = (mean(&ours), mean(&plain));
        println!("| {kind} | {ours:.1} | {plain:.1} | {behind} of {worlds} | {worst:.1} |");
    }
}
