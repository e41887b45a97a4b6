//! Outcomes under faults, for the real crates over simulated servers: `scenarios [PART [FIRST_SEED]]`.
//!
//! The parts are faults, budgets, silence, limits, vendors, replicas, hedging, worlds and plots, which run by default on
//! tokio's paused clock, and peers, which takes about a quarter of an hour on the real one.

mod aws;
mod contenders;
mod faults;
mod groups;
mod hedging;
mod limits;
mod plain;
mod plot;
mod random;
mod replicas;
mod silence;
mod vendors;
mod world;

use benches::table;
use contenders::Contender::{self, *};
use random::Drawn;
use vendors::PLAIN_LIMITS;

type Seeds = std::ops::Range<u64>;
/// Gives its figures for a contender and a seed, on the paused clock or not.
type Scenario = Box<dyn Fn(Contender, u64, bool) -> Vec<f64> + Sync>;

fn mean(figures: Vec<f64>) -> f64 {
    figures.iter().sum::<f64>() / figures.len() as f64
}

/// The mean of each figure.
fn cell(runs: impl Iterator<Item = Vec<f64>>) -> String {
    let runs: Vec<_> = runs.collect();
    let figure = |n: usize| match mean(runs.iter().map(|run| run[n]).collect()) {
        f64::INFINITY => "never".to_owned(),
        0.0 => "0".to_owned(),
        small @ ..4.5 => format!("{small:.3}"),
        nearly_all @ 99.0..100.0 => format!("{nearly_all:.2}"),
        large @ 100.0.. => format!("{large:.0}"),
        other => format!("{other:.1}"),
    };
    (0..runs[0].len()).map(figure).collect::<Vec<_>>().join(" / ")
}

/// With no `seeds` it runs once on the real clock, with every cell on a thread of its own.
fn compare(
    title: &str,
    contenders: &[Contender],
    rows: Vec<(&str, Scenario)>,
    seeds: Option<&Seeds>,
) {
    let figures = |scenario: &Scenario, who| match seeds {
        Some(seeds) => cell(seeds.clone().map(|seed| scenario(who, seed, true))),
        None => cell([scenario(who, 1, false)].into_iter()),
    };
    let columns: Vec<_> =
        ["Scenario"].into_iter().chain(contenders.iter().map(|who| who.name())).collect();
    table(title, &columns);
    for rows in rows.chunks(if seeds.is_some() { 1 } else { rows.len() }) {
        std::thread::scope(|scope| {
            let start = |scenario| {
                contenders.iter().map(move |&who| scope.spawn(move || figures(scenario, who)))
            };
            let started: Vec<Vec<_>> =
                rows.iter().map(|(_, scenario)| start(scenario).collect()).collect();
            for ((name, _), cells) in rows.iter().zip(started) {
                let cells: Vec<_> = cells.into_iter().map(|cell| cell.join().unwrap()).collect();
                println!("| {name} | {} |", cells.join(" | "));
            }
        });
    }
}

/// For a scenario with few calls.
fn over_8_seeds(scenario: Scenario) -> Scenario {
    Box::new(move |who, seed, paused| {
        vec![mean((0..8).map(|n| scenario(who, seed * 8 + n, paused)[0]).collect())]
    })
}

fn print_faults(seeds: &Seeds, with_peers: bool) {
    use faults::*;
    let rows = vec![
        ("60 s outage at 1000/s: attempts per call / seconds to fail", outage(1000.0, 60.0)),
        ("1 s blip at 200/s: % saved", blip(200.0, 1.0, 0.02)),
        ("3 s blip", blip(200.0, 3.0, 0.02)),
        ("9 s blip", blip(200.0, 9.0, 0.02)),
        ("15 s blip", blip(200.0, 15.0, 0.02)),
        ("30 s blip", blip(200.0, 30.0, 0.02)),
        ("3 s blip, answers take 0.3 s", blip(200.0, 3.0, 0.3)),
        ("3 s blip, answers take 1 s", blip(200.0, 3.0, 1.0)),
        ("3 s blip, answers take 2 s", blip(200.0, 3.0, 2.0)),
        ("3 s blip at 5/s, with 8 seeds for each", over_8_seeds(blip(5.0, 3.0, 0.02))),
        ("3 s blip at 20/s", blip(20.0, 3.0, 0.02)),
        ("3 s blip at 3000/s", blip(3000.0, 3.0, 0.02)),
        ("9 s blip, then shedding: % success", blip_then_shedding()),
        ("30% get 503 at 1000/s: % success / load", flaky(1000.0, 0.3, 503)),
        ("50% get 503 at 1/s", flaky(1.0, 0.5, 503)),
        ("50% get 502 at 1000/s", flaky(1000.0, 0.5, 502)),
        ("50% get 503 at 1000/s", flaky(1000.0, 0.5, 503)),
        ("5% get 429 at 1000/s", flaky(1000.0, 0.05, 429)),
        ("20% get 429 at 1000/s", flaky(1000.0, 0.2, 429)),
        ("Twice a shedding server's capacity", overload()),
        ("200 at once, each fails once: % success", each_fails_once(200)),
        ("Beside a route that answers 500", broken_route(500)),
        ("Beside a route that answers 429", broken_route(429)),
        (
            "Beside one that answers 500, at a rate limit: steady / a batch",
            broken_route_at_a_limit(),
        ),
        ("One caller, 30% time out", sequential_timeouts()),
        ("10 s stall: seconds to recover", stall(1)),
        ("The same over 10 clients", stall(10)),
        ("The same over 100 clients", stall(100)),
        ("The same over 800 clients", stall(800)),
        ("500 at once into 50/s: completed / refused", limits::at_once(500)),
    ];
    let peers = [
        OursWithoutPasses,
        NoRetries,
        TowerTps,
        TowerGrpcThrottle,
        ResilienceBucket,
        ResilienceAimd,
        Backon,
    ];
    let contenders = if with_peers { &peers[..] } else { &[Ours, WithBreaker, Tower] };
    compare("Faults", contenders, rows, Some(seeds));
}

fn print_limits(seeds: &Seeds) {
    let mut rows = Vec::from(PLAIN_LIMITS.map(|(name, batch)| (name, limits::scenario(batch))));
    rows.push((
        "Steady at twice the limit: seconds to fail / % of it used / load",
        limits::gateway(),
    ));
    compare("Calls lost / refused / time over ideal", &[Throttled, Ours, Tower], rows, Some(seeds));
}

fn print_peers() {
    let rows = vec![
        (
            "60 s outage at 1000/s: attempts per call / seconds to fail",
            faults::outage(1000.0, 60.0),
        ),
        ("3 s blip at 200/s: % saved", faults::blip(200.0, 3.0, 0.02)),
        ("9 s blip", faults::blip(200.0, 9.0, 0.02)),
    ];
    compare("Breakers", &[WithBreaker, Seatbelt, SeatbeltBreaker, ResilienceBreaker], rows, None);
    let rows =
        [0, 1, 3, 5].map(|n| (PLAIN_LIMITS[n].0, limits::scenario(PLAIN_LIMITS[n].1))).into();
    let contenders = [Throttled, AwsAdaptive, ResilienceAdaptive, Seatbelt];
    compare("Calls lost / refused / time over ideal", &contenders, rows, None);
}

fn print_worlds(first: u64) {
    let score = |seed| (Drawn::new(seed, 30_000.0).score(), seed);
    let mut scores: Vec<_> = (first..first + 600).map(score).collect();
    let promised = scores.iter().filter(|(scores, _)| scores.promised).count();
    let short = scores.iter().filter(|(scores, _)| scores.shortfall() > 0.0).count();
    let means =
        |of: fn(&random::Scores) -> Vec<f64>| cell(scores.iter().map(|(scores, _)| of(scores)));
    println!(
        "\n600 worlds, {promised} expected to match plain retrying, {short} short of that or of no retries"
    );
    println!(
        "Mean % success, ours / plain / bare: {}",
        means(|s| vec![s.ours.0, s.plain.0, s.bare])
    );
    println!("Mean attempts per call, ours / plain: {}", means(|s| vec![s.ours.1, s.plain.1]));
    let mut worst = |title: &str, by: fn(&random::Scores) -> f64| {
        scores.sort_by(|a, b| by(&b.0).total_cmp(&by(&a.0)));
        println!("\n{title}");
        for (scores, seed) in scores.iter().take(5) {
            println!("- {scores:.2?} in {:.3?}", Drawn::new(*seed, 30_000.0));
        }
    };
    worst("Furthest short of what is expected", random::Scores::shortfall);
    worst("Furthest behind plain retrying", |scores| scores.plain.0 - scores.ours.0);
}

fn main() {
    let (part, first) = (std::env::args().nth(1), std::env::args().nth(2));
    let first: u64 = first.map_or(20_000, |seed| seed.parse().expect("the seed is a number"));
    let seeds = &(first..first + 5);
    let all = [
        "faults", "budgets", "silence", "limits", "vendors", "replicas", "hedging", "worlds",
        "plots",
    ];
    for part in part.as_deref().map_or(all.to_vec(), |part| vec![part]) {
        match part {
            "faults" | "budgets" => print_faults(seeds, part == "budgets"),
            "silence" => silence::print(seeds),
            "limits" => print_limits(seeds),
            "vendors" => limits::print_vendors(seeds),
            "replicas" => replicas::print(seeds),
            "hedging" => hedging::print(seeds),
            "worlds" => print_worlds(first),
            "plots" => plot::draw(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs"), first).unwrap(),
            "peers" => print_peers(),
            _ => panic!("the parts are {all:?} and peers"),
        }
    }
}
