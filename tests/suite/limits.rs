//! Each stated limit, just below it and far above it.

use crate::support::*;

fn to(host: &str) -> Request<Body> {
    request(Method::GET, &format!("http://{host}/"), Body::empty())
}

#[tokio::test(start_paused = true)]
async fn up_to_ten_thousand_hosts_and_tenants_are_remembered() {
    type Nth = fn(usize) -> Request<Body>;
    let hosts: (Step, Nth) = (status(500), |n| to(&format!("h{n}")));
    let tenants: (Step, Nth) =
        (status(429), |n| with_header(to("a"), "authorization", &n.to_string()));
    for (step, nth) in [hosts, tenants] {
        let layer = steady().retries(0).throttle();
        let client = layer.layer(service_fn(move |_| step.clone().run()));
        for n in 1..=40_000 {
            client.send(nth(n)).await.unwrap_err();
            match n {
                9999 => assert_eq!(layer.hosts().len(), n),
                10_001 | 40_000 => assert!((5000..=10_000).contains(&layer.hosts().len())),
                _ => {}
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn past_that_the_hosts_that_were_called_longest_ago_are_forgotten() {
    let layer = steady().retries(0);
    let client = layer.layer(service_fn(|_| status(500).run()));
    for n in 0..30_000 {
        let host = if n % 100 == 0 { "busy".to_owned() } else { format!("h{n}") };
        client.send(to(&host)).await.unwrap_err();
    }
    let failures = |name| Some(layer.hosts().iter().find(|it| it.host == name)?.failures_in_a_row);
    assert_eq!(
        ["http://busy", "http://h1", "http://h29999"].map(failures),
        [Some(300), None, Some(1)]
    );
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_more_hosts_than_that_are_all_served() {
    let server = service_fn(|request: Request<Body>| {
        status(if request.extensions().get::<ResendCount>().is_some() { 200 } else { 500 }).run()
    });
    let (layer, mut calls) = (steady(), tokio::task::JoinSet::new());
    let client = layer.layer(server);
    (0..25_000).for_each(|n| _ = calls.spawn(client.send(to(&format!("h{n}")))));
    sleep(ms(100)).await;
    assert_eq!(layer.hosts().len(), 25_000);
    assert!(calls.join_all().await.iter().all(Result::is_ok));
}

#[tokio::test(start_paused = true)]
async fn the_throttle_waits_for_65_minutes_and_no_longer() {
    for (minutes, waits) in [(64, true), (66, false), (1_000_000, false)] {
        let server = mock([status(429).header("retry-after", &format!("{minutes}m")), status(200)]);
        let result = server.via(steady().throttle(), get()).await;
        assert_eq!(result.is_ok(), waits);
        assert_eq!(server.elapsed(), secs(if waits { minutes * 60 } else { 0 }));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_kept_to_for_25_hours_and_no_longer() {
    for (hours, paused) in [(24, 24), (10_000, 25)] {
        let (pause, reset) = (format!("{hours}h"), format!("\"all\";r=0;t={}", hours * 3600));
        for step in
            [status(429).header("retry-after", &pause), status(200).header("ratelimit", &reset)]
        {
            let (layer, server) = (steady().throttle(), mock([step, status(200)]));
            _ = server.via(layer.clone(), get()).await;
            assert_eq!(layer.hosts()[0].paused_for, Some(secs(paused * 3600)));
            sleep(secs(paused * 3600)).await;
            server.via(layer, get()).await.unwrap();
            assert_eq!(server.elapsed(), secs(paused * 3600));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_starts_afresh_after_a_minute() {
    for (step, idle, remembered) in
        [(500, 59, true), (500, 61, false), (429, 59, true), (429, 62, false)]
    {
        let layer = steady().retries(0);
        mock([status(step)]).via(layer.clone(), get()).await.unwrap_err();
        sleep(secs(idle)).await;
        assert_eq!(layer.hosts().len(), usize::from(remembered), "{step} and {idle} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_avoids_the_last_64_members_that_it_has_tried() {
    for members in [60, 300] {
        let uris = (0..members).map(|n| format!("http://h{n}"));
        for group in [Endpoints::balanced(uris.clone()), Endpoints::in_order(uris)] {
            let mut script = vec![refused(); members - 1];
            script.push(status(200));
            let (layer, server) = (steady().retries(1000).endpoints(group.unwrap()), mock(script));
            server.via(layer, to("h0")).await.unwrap();
            let asked = server.seen.map(|seen| seen.head.uri.to_string());
            let differ = |run: &[String]| run[1..].iter().all(|later| *later != run[0]);
            assert!(
                asked.len() == members
                    && (0..members).all(|n| differ(&asked[n..members.min(n + 65)]))
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hosts_name_is_cut_only_past_the_longest_that_dns_allows() {
    for (len, kept) in [(253, 260), (60_000, 300)] {
        let layer = steady().retries(0);
        mock([status(500)]).via(layer.clone(), to(&"a".repeat(len))).await.unwrap_err();
        assert_eq!(layer.hosts()[0].host.len(), kept);
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_or_an_open_circuit_holds_other_paths_once_eight_have_met_it() {
    let at = |path: usize| request(Method::GET, &format!("http://a/{path}"), Body::empty());
    for (paths, holds_others) in [(7, false), (8, true), (20_000, true)] {
        let limited = (steady().throttle(), status(429).header("retry-after", "30"));
        for (layer, step) in [limited, (steady().circuit_breaker(), status(500))] {
            let client =
                layer.clone().retries(0).layer(service_fn(move |request: Request<Body>| {
                    // A circuit opens only for failures that span a second.
                    step.clone().after(secs(1 + request.extensions().get::<u64>().unwrap())).run()
                }));
            let calls = (0..paths.max(20)).map(|n| client.send(with(at(n % paths), n as u64 % 3)));
            calls.collect::<tokio::task::JoinSet<_>>().join_all().await;
            let other = mock([status(200)]);
            _ = other.via(layer, at(paths)).await;
            assert_eq!(other.times() != [0], holds_others, "{paths}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_may_be_refused_nine_times_while_others_are_accepted() {
    for (refusals, attempts, succeeds) in [(9, 10..=10, true), (1000, 10..=11, false)] {
        let (layer, served) = (steady().throttle(), mock([status(200).after(ms(100))]));
        let refusal = status(429).header("retry-after", "1").after(ms(150));
        let server = mock(vec![refusal; refusals].into_iter().chain([status(200)]));
        let others = async {
            for _ in 0..10_000 {
                served.via(layer.clone(), to("a")).await.unwrap();
            }
        };
        let result = tokio::select! {
            result = server.via(layer.clone(), to("a")) => result,
            () = others => panic!("the call never ended"),
        };
        assert!(
            result.is_ok() == succeeds && attempts.contains(&server.sent()),
            "{}",
            server.sent()
        );
    }
}
