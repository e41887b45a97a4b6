//! Failing over between replicas.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::support::*;

const MEMBERS: [&str; 3] = ["http://a.test", "http://b.test", "https://c.test:8443"];

/// Hosts that answer 200 after 10 ms, unless they have been given another step.
#[derive(Clone)]
pub struct Hosts {
    pub steps: Arc<Mutex<BTreeMap<char, Step>>>,
    pub seen: Log<http::request::Parts>,
}

impl Hosts {
    pub fn new(steps: impl IntoIterator<Item = (char, Step)>) -> Self {
        Self { steps: Arc::new(Mutex::new(steps.into_iter().collect())), seen: Log::new() }
    }

    pub fn service(
        &self,
    ) -> tower::util::BoxCloneSyncService<Request<Body>, Response<Body>, BoxError> {
        let hosts = self.clone();
        tower::util::BoxCloneSyncService::new(service_fn(move |request: Request<Body>| {
            let step = hosts.steps.lock().unwrap().get(&initial(request.uri())).cloned();
            hosts.seen.push(request.into_parts().0);
            step.unwrap_or(status(200).after(ms(10))).run()
        }))
    }

    /// The hosts that were asked since the last look, as in "abc".
    pub fn asked(&self) -> String {
        self.seen.take().iter().map(|head| initial(&head.uri)).collect()
    }
}

fn initial(uri: &http::Uri) -> char {
    uri.host().unwrap().chars().next().unwrap()
}

fn balanced() -> RetryLayer {
    steady().endpoints(Endpoints::balanced(MEMBERS).unwrap())
}

fn in_order() -> RetryLayer {
    steady().endpoints(Endpoints::in_order(MEMBERS).unwrap())
}

#[test]
fn a_bad_list_is_an_error_that_names_the_entry_and_no_secret() {
    for (bad, why) in [
        ("b.test:80", "needs a scheme and a host, as in http://host:8080"),
        ("/path", "needs a scheme and a host, as in http://host:8080"),
        ("http://b.test/v1/%2e%2E/secret", "must not have . or .. in its path"),
        ("http://b.test?secret", "must not have a query"),
        ("http://me:secret@b.test", "must not have userinfo"),
        ("http://b.test:99999", "has a bad port"),
        ("http://:80", "has no host"),
        (&format!("http://{}", "b".repeat(256)), "has a host that is too long"),
        ("not a uri", "is not a URI"),
    ] {
        let error = Endpoints::balanced(["http://a.test/", bad]).unwrap_err();
        assert_eq!(error.to_string(), format!("endpoint 2 {why}"));
    }
    assert!(Endpoints::in_order(Vec::<String>::new()).unwrap_err().to_string().contains("empty"));
}

#[tokio::test(start_paused = true)]
async fn equals_take_turns_and_a_busy_member_is_passed_over() {
    let hosts = Hosts::new([]);
    let client = balanced().layer(hosts.service());
    for _ in 0..6 {
        client.send(get()).await.unwrap();
    }
    assert_eq!(hosts.asked(), "abcabc");
    hosts.steps.lock().unwrap().insert('a', hang());
    let _hung = tokio::spawn(client.send(post()));
    sleep(ms(1)).await;
    for _ in 0..4 {
        client.send(get()).await.unwrap();
    }
    assert_eq!(hosts.asked(), "abcbc");
}

#[tokio::test(start_paused = true)]
async fn a_retry_moves_at_once_and_only_the_origin_changes() {
    let hosts = Hosts::new([('a', refused()), ('b', status(503).header("retry-after", "60"))]);
    let blamed = Log::new();
    let log = blamed.clone();
    let layer = in_order().on_attempt(move |attempt, _| {
        _ = log.push((initial(attempt.sent_to()), attempt.request().uri().host().is_some()))
    });
    let request = with_header(request(Method::GET, "/p?q=1", Body::empty()), "host", "shop.test");
    let response = layer.layer(hosts.service()).send(request).await.unwrap();
    assert_eq!(
        (stats(&response).elapsed(), blamed.take()),
        (ms(10), vec![('a', false), ('b', false), ('c', false)])
    );
    assert_eq!(
        stats(&response)
            .history()
            .iter()
            .map(|attempt| attempt.sent_to().unwrap())
            .collect::<Vec<_>>(),
        MEMBERS
    );
    let last = hosts.seen.take().pop().unwrap();
    assert!(last.uri == "https://c.test:8443/p?q=1" && last.headers["host"] == "shop.test");
}

#[tokio::test(start_paused = true)]
async fn other_hosts_are_left_alone_and_a_post_stays() {
    let hosts = Hosts::new([('a', refused()), ('x', refused())]);
    for other in ["http://x.test/", "http://a.test:81/", "https://a.test/"] {
        in_order()
            .layer(hosts.service())
            .send(request(Method::GET, other, Body::empty()))
            .await
            .unwrap_err();
        assert_eq!(hosts.seen.take().iter().filter(|head| head.uri == other).count(), 4);
    }
    in_order().layer(hosts.service()).send(post()).await.unwrap_err();
    in_order()
        .unsafe_methods(UnsafeMethods::WhenUnprocessed)
        .layer(hosts.service())
        .send(post())
        .await
        .unwrap();
    in_order().retries(0).layer(hosts.service()).send(get()).await.unwrap_err();
    assert_eq!(hosts.asked(), "aaba");
}

#[tokio::test(start_paused = true)]
async fn after_a_429_a_call_moves_at_once_and_keeps_its_last_retry_for_the_delay() {
    let limited = || status(429).header("retry-after", "5");
    for layer in [in_order(), in_order().throttle()] {
        let hosts = Hosts::new([('a', limited())]);
        let client = layer.layer(hosts.service());
        assert_eq!(stats(&client.send(get()).await.unwrap()).elapsed(), ms(10));
        client.send(get()).await.unwrap();
        assert_eq!(hosts.asked(), "abb");
    }

    // The members share one quota, which is back after 5 s.
    let hosts = Hosts::new(['a', 'b', 'c'].map(|host| (host, limited())));
    let call = tokio::spawn(in_order().retries(2).layer(hosts.service()).send(get()));
    sleep(secs(4)).await;
    assert_eq!(hosts.asked(), "ab");
    hosts.steps.lock().unwrap().clear();
    call.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn hedges_leave_a_dead_second_member_for_the_third() {
    let hosts = Hosts::new([('a', status(200).after(ms(200))), ('b', refused())]);
    let hedge = HedgeLayer::default().fixed_delay(ms(50)).max_extra_load(1.0);
    let client = in_order().layer(hedge.layer(hosts.service()));
    for _ in 0..10 {
        client.send(get()).await.unwrap();
    }
    let asked = hosts.asked();
    assert!(asked.matches('b').count() <= 5 && asked.contains("ac"), "{asked}");
}

#[tokio::test(start_paused = true)]
async fn a_request_for_a_first_member_still_belongs_to_the_group_after_it_has_left() {
    let (hosts, group) = (Hosts::new([]), Endpoints::in_order(["http://a.test/v1"]).unwrap());
    group.replace(["http://d.test/v2"]).unwrap();
    let request = request(Method::GET, "http://a.test/v1/x", Body::empty());
    steady().endpoints(group).layer(hosts.service()).send(request).await.unwrap();
    assert_eq!(hosts.seen.take()[0].uri, "http://d.test/v2/x");
}

#[tokio::test(start_paused = true)]
async fn five_failures_put_a_member_aside_and_a_trial_brings_it_back() {
    let (hosts, layer) = (Hosts::new([('a', refused())]), in_order());
    let client = layer.layer(hosts.service());
    for _ in 0..8 {
        client.send(get()).await.unwrap();
    }
    assert_eq!(hosts.asked(), "abababababbbb");
    assert!(
        layer.hosts().iter().any(|state| state.host == "http://a.test" && state.down_for.is_some())
    );

    // A trial waits for a request that can be repeated.
    for _ in 0..1000 {
        client.send(get()).await.unwrap();
        for _ in 0..5 {
            client.send(post()).await.unwrap();
        }
    }
    let trials = hosts.asked().matches('a').count();
    assert!((35..70).contains(&trials), "{trials}");

    hosts.steps.lock().unwrap().clear();
    for _ in 0..600 {
        client.send(post()).await.unwrap();
    }
    assert!(hosts.asked().ends_with("aaaa"), "with only POSTs it comes back too");
}

#[tokio::test(start_paused = true)]
async fn a_crowd_on_a_member_that_dies_or_hangs_moves_together() {
    for (step, took) in [(reset().after(secs(1)), ms(1010)), (hang(), ms(10_010))] {
        let (hosts, started) = (Hosts::new([('a', step)]), Instant::now());
        let client = in_order().layer(hosts.service());
        assert!(
            join_all((0..300).map(|_| tokio::spawn(client.send(get()))))
                .await
                .iter()
                .flatten()
                .all(Result::is_ok)
        );
        assert_eq!(started.elapsed(), took);
    }
}

#[tokio::test(start_paused = true)]
async fn when_all_are_down_the_budget_applies_and_any_member_ends_the_wait() {
    let hosts = Hosts::new(['a', 'b', 'c'].map(|host| (host, refused().after(ms(1)))));
    let (client, mut calls) = (balanced().layer(hosts.service()), tokio::task::JoinSet::new());
    for _ in 0..4000 {
        calls.spawn(client.send(get()));
        sleep(ms(1)).await;
    }
    assert!(hosts.asked().len() < 4120);
    hosts.steps.lock().unwrap().remove(&'c');
    assert!(calls.join_all().await.iter().filter(|result| result.is_err()).count() < 20);
}

#[tokio::test(start_paused = true)]
async fn members_can_be_replaced_while_calls_run() {
    let (hosts, group) = (
        Hosts::new([('a', reset().after(secs(1)))]),
        Endpoints::in_order(["http://a.test"]).unwrap(),
    );
    let call = tokio::spawn(steady().endpoints(group.clone()).layer(hosts.service()).send(get()));
    sleep(ms(10)).await;
    group.replace(["http://b.test/?nope"]).unwrap_err();
    group.replace(["http://d.test"]).unwrap();
    call.await.unwrap().unwrap();
    assert_eq!(hosts.asked(), "ad");
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_to_another_member_which_then_owns_the_attempt() {
    let (hosts, hedge) = (
        Hosts::new([('a', hang())]),
        HedgeLayer::default().fixed_delay(ms(50)).max_extra_load(1.0),
    );
    let client = in_order().record_stats().layer(hedge.layer(hosts.service()));
    for _ in 0..7 {
        let response = client.send(get()).await.unwrap();
        assert_eq!(stats(&response).history()[0].sent_to(), Some("http://b.test"));
    }
    assert_eq!(hosts.asked(), "abababababbb");
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_a_hook_moves_belongs_to_its_new_host() {
    let (hosts, blamed) = (Hosts::new([('a', status(503).after(ms(5)))]), Log::new());
    let log = blamed.clone();
    let layer = steady()
        .budget(Budget::default().patience(Duration::ZERO))
        .on_attempt(move |attempt, _| {
            _ = log.push((initial(attempt.sent_to()), attempt.status().unwrap().as_u16()))
        })
        .prepare_retry(|mut head, _| async {
            head.uri = http::Uri::from_static("http://c.test/");
            Ok(head)
        });
    let client = layer.layer(hosts.service());
    assert!(join_all((0..500).map(|_| client.send(get()))).await.iter().all(Result::is_ok));
    assert!(blamed.take().iter().all(|attempt| [('a', 503), ('c', 200)].contains(attempt)));
    assert_eq!(
        layer.hosts().iter().map(|state| &state.host[..]).collect::<Vec<_>>(),
        ["http://a.test"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_that_a_layer_below_reroutes_is_not_hedged_into_the_group() {
    let hosts = Hosts::new([('x', status(200).after(secs(1)))]);
    let reroute = |mut request: Request<Body>| {
        *request.uri_mut() = http::Uri::from_static("http://x.test/signed");
        request
    };
    let client = ServiceBuilder::new()
        .layer(balanced())
        .map_request(reroute)
        .layer(HedgeLayer::default().fixed_delay(ms(50)));
    client.service(hosts.service()).send(get()).await.unwrap();
    assert_eq!(hosts.asked(), "xx");
}

#[tokio::test]
async fn a_member_that_can_never_be_reached_is_passed_over() {
    let good = mock([status(200)]).serve();
    let unusable = good.url.replace("http", "https");
    let send = |members: &[&String]| {
        let layer = quick().endpoints(Endpoints::in_order(members.iter().copied()).unwrap());
        layer.layer(client(Http::One)).send(request(Method::GET, "/", Body::empty()))
    };
    assert_eq!(stats(&send(&[&unusable, &good.url]).await.unwrap()).attempts(), 2);
    let error = send(&[&unusable]).await.unwrap_err();
    assert_eq!((error.attempts(), error.reason()), (1, StopReason::Permanent));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn calls_on_several_threads_do_not_deadlock() {
    let calls = (0..8).map(async |_| {
        for _ in 0..200 {
            let client = balanced().base_delay(Duration::ZERO).layer(
                Hosts::new([('a', refused()), ('b', status(200)), ('c', status(200))]).service(),
            );
            let calls: tokio::task::JoinSet<_> = (0..8).map(|_| client.send(get())).collect();
            assert!(calls.join_all().await.iter().all(Result::is_ok));
        }
    });
    join_all(calls).await;
}

#[tokio::test(start_paused = true)]
async fn a_member_is_not_blamed_for_a_retry_that_a_hook_sends_elsewhere() {
    let hosts = Hosts::new([('a', refused()), ('x', refused())]);
    let layer = in_order().retries(1).prepare_retry(|mut head, _| async {
        head.uri = http::Uri::from_static("http://x.test/");
        Ok(head)
    });
    let client = layer.layer(hosts.service());
    for _ in 0..5 {
        client.send(get()).await.unwrap_err();
    }
    client.send(get()).await.unwrap();
    assert_eq!(hosts.asked(), "axaxaxaxaxb");
}

#[tokio::test(start_paused = true)]
async fn a_retry_prefers_a_member_that_has_not_failed_lately() {
    let (layer, hosts) = (balanced(), Hosts::new([('a', status(500)), ('b', status(500))]));
    let client = layer.layer(hosts.service());
    client.send(get()).await.unwrap();
    assert_eq!(hosts.asked(), "abc");
    client.send(get()).await.unwrap();
    assert_eq!(hosts.asked(), "ac");

    let mut states: Vec<_> =
        layer.hosts().into_iter().map(|state| (state.host, state.failures_in_a_row)).collect();
    states.sort();
    let expected = [(MEMBERS[0].into(), 2), (MEMBERS.join(","), 0), (MEMBERS[1].into(), 1)];
    assert_eq!(states, expected);
    assert!(format!("{layer:?}").contains(&MEMBERS.join(",")));
}

#[tokio::test(start_paused = true)]
async fn an_error_that_no_member_could_help_is_not_moved() {
    let shed = fail(|| tower::load_shed::error::Overloaded::new().into());
    let hosts = Hosts::new([('a', shed)]);
    let error = in_order().layer(hosts.service()).send(get()).await.unwrap_err();
    assert_eq!((error.reason(), hosts.asked()), (StopReason::Permanent, "a".into()));
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_a_trial_only_when_it_has_nowhere_new_to_go() {
    let hosts = Hosts::new([('a', refused())]);
    let client = in_order().layer(hosts.service());
    for _ in 0..5 {
        client.send(get()).await.unwrap();
    }
    // The trial falls due while the first attempt is out.
    hosts.steps.lock().unwrap().extend([('b', refused().after(secs(5))), ('c', refused())]);
    hosts.steps.lock().unwrap().remove(&'a');
    hosts.asked();
    client.send(get()).await.unwrap();
    assert_eq!(hosts.asked(), "bca");
}

#[tokio::test(start_paused = true)]
async fn a_member_whose_reads_need_copies_is_put_aside() {
    let hosts = Hosts::new([('a', hang())]);
    let client = in_order().layer(hosts.service());
    for _ in 0..7 {
        client.send(get()).await.unwrap();
    }
    assert_eq!(hosts.asked(), "abababababbb");
}

#[tokio::test(start_paused = true)]
async fn hooks_see_the_member_whose_hedge_won_and_the_other_is_blamed() {
    let (log, hedge) = (Log::new(), HedgeLayer::default().fixed_delay(ms(50)).max_extra_load(1.0));
    let seen = log.clone();
    let layer = in_order().on_attempt(move |attempt, _| _ = seen.push(initial(attempt.sent_to())));
    let hosts = Hosts::new([('a', hang())]);
    layer.layer(hedge.layer(hosts.service())).send(get()).await.unwrap();
    assert_eq!(log.take(), ['b']);
    assert_eq!(Vec::from_iter(layer.hosts().into_iter().map(|it| it.host)), ["http://a.test"]);
}

#[tokio::test(start_paused = true)]
async fn with_the_throttle_a_call_leaves_a_member_that_has_asked_for_a_pause() {
    let hosts = Hosts::new([('a', status(429).header("retry-after", "600"))]);
    let (client, started) = (in_order().throttle().layer(hosts.service()), Instant::now());
    for _ in 0..3 {
        client.send(get()).await.unwrap();
    }
    assert_eq!((hosts.asked().as_str(), started.elapsed()), ("abbb", ms(30)));
}

#[tokio::test(start_paused = true)]
async fn a_member_that_is_listed_twice_counts_once() {
    let hosts = Hosts::new([]);
    let twice = Endpoints::balanced(["http://a.test", "http://A.test:80/", "http://b.test"]);
    let client = steady().endpoints(twice.unwrap()).layer(hosts.service());
    for _ in 0..4 {
        client.send(get()).await.unwrap();
    }
    assert_eq!(hosts.asked(), "abab");
}
