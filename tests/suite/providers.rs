//! Members with a prefix and a key of their own. A key must reach its member, and nothing else.

use http::{HeaderValue, request::Parts};

use crate::{endpoints::Hosts, support::*};

fn providers() -> Endpoints {
    Endpoints::in_order([
        Endpoint::new("http://a.test/v1").header("authorization", "secret-a"),
        Endpoint::new("http://b.test/openai/v1/").header("x-own", "secret-b"),
    ])
    .unwrap()
}

fn layer() -> RetryLayer {
    steady().endpoints(providers())
}

fn at(uri: &str) -> Request<Body> {
    request(Method::GET, uri, Body::empty())
}

/// Each request's URI, and every secret that it carried.
fn sent(hosts: &Hosts) -> Vec<String> {
    let describe = |head: Parts| {
        let values = head.headers.values().map(|value| value.to_str().unwrap());
        let mut secrets = Vec::from_iter(values.filter(|value| value.contains("secret")));
        secrets.sort();
        format!("{} {}", head.uri, secrets.join(" ")).trim().to_owned()
    };
    hosts.seen.take().into_iter().map(describe).collect()
}

const A_THEN_B: [&str; 2] = ["http://a.test/v1/x secret-a", "http://b.test/openai/v1/x secret-b"];

#[tokio::test(start_paused = true)]
async fn a_retry_or_a_copy_moves_under_the_next_prefix_with_the_next_key() {
    for failure in [status(503), status(429), refused(), hang()] {
        for uri in ["http://a.test/v1/x", "/x", "http://b.test/openai/v1/x"] {
            let hosts = Hosts::new([('a', failure.clone())]);
            layer().layer(hosts.service()).send(at(uri)).await.unwrap();
            assert_eq!(sent(&hosts), A_THEN_B);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_callers_own_secrets_stay_at_the_origin_that_it_named() {
    let hosts = Hosts::new([('a', status(503))]);
    let mut request = with_header(at("http://a.test/v1?q"), "accept", "text/plain");
    let mut marked = HeaderValue::from_static("secret-marked");
    marked.set_sensitive(true);
    request.headers_mut().insert("x-custom", marked);
    for name in ["authorization", "cookie", "x-api-key", "api-key"] {
        request = with_header(request, name, "secret-mine");
    }
    layer().layer(hosts.service()).send(request).await.unwrap();
    assert_eq!(hosts.seen.map(|head| head.headers["accept"].clone()), ["text/plain"; 2]);
    let first = "http://a.test/v1?q secret-a secret-marked secret-mine secret-mine secret-mine";
    assert_eq!(sent(&hosts), [first, "http://b.test/openai/v1?q secret-b"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_outside_the_prefixes_gets_no_key() {
    let hosts = Hosts::new([]);
    for path in [
        "/v10/x",
        "/admin",
        "/v1/../admin",
        "/v1/./x",
        "/v1/%2e%2E/admin",
        "/v1/.%2e%2fadmin",
        "/v1/%252e%252e/admin",
        "/v1/..%5cadmin",
        "/v1/..;/admin",
    ] {
        let uri = format!("http://a.test{path}");
        layer().layer(hosts.service()).send(at(&uri)).await.unwrap();
        assert_eq!(sent(&hosts), [uri]);
    }
    layer().layer(hosts.service()).send(at("http://a.test/v1/a..b/.c?d=../e")).await.unwrap();
    assert_eq!(sent(&hosts), ["http://a.test/v1/a..b/.c?d=../e secret-a"]);
}

#[tokio::test(start_paused = true)]
async fn the_longest_prefix_counts_and_keys_may_share_an_origin() {
    let group = Endpoints::in_order([
        Endpoint::new("http://a.test/v1").header("api-key", "secret-1"),
        Endpoint::new("http://a.test/v1/eu").header("api-key", "secret-2"),
    ]);
    let hosts = Hosts::new([('a', status(503))]);
    let client = steady().retries(1).endpoints(group.unwrap()).layer(hosts.service());
    client.send(at("http://a.test/v1/eu/x")).await.unwrap_err();
    assert_eq!(sent(&hosts), ["http://a.test/v1/x secret-1", "http://a.test/v1/eu/x secret-2"]);
}

#[tokio::test(start_paused = true)]
async fn a_hook_never_sees_a_key_and_cannot_take_one_elsewhere() {
    for (moved_to, expected) in [
        ("http://x.test/openai/v1/x", "http://x.test/openai/v1/x"),
        ("http://b.test/other", "http://b.test/other"),
        ("http://b.test/openai/v1/../x", "http://b.test/openai/v1/../x"),
        ("http://b.test/openai/v1/y", "http://b.test/openai/v1/y secret-b"),
    ] {
        let hosts = Hosts::new([('a', status(503))]);
        let layer = layer().prepare_retry(move |mut head, _| async move {
            assert!(head.headers.is_empty());
            head.uri = http::Uri::from_static(moved_to);
            Ok(head)
        });
        layer.layer(hosts.service()).send(at("/x")).await.unwrap();
        assert_eq!(sent(&hosts), [A_THEN_B[0], expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_stays_with_its_key() {
    let hosts = Hosts::new([('a', status(200).after(secs(1)))]);
    let hedge = HedgeLayer::default().fixed_delay(ms(50)).max_extra_load(1.0);
    layer().layer(hedge.layer(hosts.service())).send(at("/x")).await.unwrap();
    assert_eq!(sent(&hosts), [A_THEN_B[0]; 2]);

    let keyed = Endpoint::new("http://a.test").header("x-own", "secret-a");
    let mixed = Endpoints::in_order([keyed, "http://b.test".into()]).unwrap();
    steady().endpoints(mixed).layer(hedge.layer(hosts.service())).send(at("/x")).await.unwrap();
    assert_eq!(sent(&hosts), ["http://a.test/x secret-a"; 2]);

    let keyed = Endpoint::new("http://b.test").header("x-own", "secret-b");
    let mixed = Endpoints::in_order(["http://a.test".into(), keyed]).unwrap();
    steady().endpoints(mixed).layer(hedge.layer(hosts.service())).send(at("/x")).await.unwrap();
    assert_eq!(sent(&hosts), ["http://a.test/x"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_replace_has_only_the_new_key() {
    let (hosts, group) = (Hosts::new([('a', reset().after(secs(1)))]), providers());
    let call =
        tokio::spawn(steady().endpoints(group.clone()).layer(hosts.service()).send(at("/x")));
    sleep(ms(10)).await;
    group.replace([Endpoint::new("http://c.test").header("api-key", "secret-c")]).unwrap();
    call.await.unwrap().unwrap();
    assert_eq!(sent(&hosts), [A_THEN_B[0], "http://c.test/x secret-c"]);
}

#[tokio::test(start_paused = true)]
async fn a_download_stays_with_the_mirror_that_began_it() {
    let start = status(200).header("content-length", "4").header("etag", "\"b\"");
    let hosts = Hosts::new([('a', status(503)), ('b', start.body([data("01"), CUT]))]);
    let client = ResumeLayer::default().layer(layer().layer(hosts.service()));
    let response = client.oneshot(at("/x")).await.unwrap();
    assert_eq!(sent(&hosts), A_THEN_B);

    let rest = |etag| status(206).header("content-range", "bytes 2-3/4").header("etag", etag);
    let steps = [('a', rest("\"a\"")), ('b', rest("\"b\"").body([data("23")]))];
    hosts.steps.lock().unwrap().extend(steps);
    assert_eq!(text(response.into_body()).await, "0123");
    assert_eq!(sent(&hosts), [A_THEN_B[1]]);
}

#[tokio::test(start_paused = true)]
async fn a_download_is_never_joined_from_mirrors_whose_bytes_differ() {
    for (tail, expected) in [("0123", Some("0123")), ("xx23", None)] {
        let file = || status(200).header("content-length", "4").header("etag", "\"same\"");
        let hosts = Hosts::new([('a', file().body([data("01"), CUT]))]);
        let client = ResumeLayer::default().layer(layer().layer(hosts.service()));
        let body = client.oneshot(at("/x")).await.unwrap().into_body();
        hosts.steps.lock().unwrap().extend([('a', refused()), ('b', file().body([data(tail)]))]);
        let got = body.collect().await.ok().map(|body| body.to_bytes());
        assert_eq!(got, expected.map(Bytes::from));
    }
}

#[tokio::test(start_paused = true)]
async fn no_key_is_printed() {
    let (hosts, printed) = (Hosts::new([('a', status(503)), ('b', refused())]), Log::new());
    let log = printed.clone();
    let layer =
        layer().on_attempt(move |it, verdict| _ = log.push(format!("{it} {it:?} {verdict:?}")));
    let error = layer.layer(hosts.service()).send(at("/x")).await.unwrap_err();
    let member = Endpoint::new("http://a.test/secret").header("api-key", "secret");
    printed.push(format!("{error} {error:?} {layer:?} {:?} {member:?}", layer.hosts()));
    printed.push(format!("{:?}", hosts.seen.take()));
    assert!(printed.take().iter().all(|text| !text.contains("secret")));

    let bad = [member.clone().header("api-key", "secret\n"), member.header("secret name", "x")];
    for (bad, why) in bad.into_iter().zip(["a line break", "name is invalid"]) {
        let error = Endpoints::balanced(["http://a.test".into(), bad]).unwrap_err().to_string();
        assert!(
            error.starts_with("endpoint 2") && error.contains(why) && !error.contains("secret")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_goes_back_to_its_group_after_a_hook_has_moved_one_retry() {
    let hosts = Hosts::new([('a', status(503)), ('x', status(503))]);
    let layer = layer().prepare_retry(|mut head, failed| {
        if failed.number() == 1 {
            head.uri = http::Uri::from_static("http://x.test/");
        }
        async { Ok(head) }
    });
    layer.layer(hosts.service()).send(at("/x")).await.unwrap();
    assert_eq!(sent(&hosts), [A_THEN_B[0], "http://x.test/", A_THEN_B[1]]);
}

#[tokio::test(start_paused = true)]
async fn a_mirror_that_ignores_the_range_and_gives_no_length_finishes_the_download() {
    let whole = || status(200).header("etag", "\"1\"");
    let part = status(206).header("etag", "\"1\"").header("content-range", "bytes 0-3/8");
    for (first, range, expected) in
        [(whole().header("content-length", "8"), "0-", "01234567"), (part, "0-3", "0123")]
    {
        let hosts = Hosts::new([('a', first.body([data("01"), CUT]))]);
        let client = ResumeLayer::default().layer(layer().layer(hosts.service()));
        let response = client
            .oneshot(with_header(at("/x"), "range", &format!("bytes={range}")))
            .await
            .unwrap();
        let chunked = whole().body([data("012"), data("345"), data("67")]);
        hosts.steps.lock().unwrap().extend([('a', refused()), ('b', chunked)]);
        assert_eq!(text(response.into_body()).await, expected);
        assert_eq!(hosts.asked().matches('b').count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_the_rest_is_asked_of_the_same_mirror_unless_that_stays_down() {
    let whole = || status(200).header("etag", "\"1\"").header("content-length", "4");
    let rest = status(206).header("etag", "\"1\"").header("content-range", "bytes 2-3/4");
    let run = async |steps: [Step; 2], request| {
        let hosts = Hosts::new(['a', 'b'].into_iter().zip(steps));
        let client =
            ServiceBuilder::new()
                .layer(ResumeLayer::default())
                .layer(steady().endpoints(
                    Endpoints::in_order(["https://a.test/f", "https://b.test/f"]).unwrap(),
                ))
                .layer(tower_http::follow_redirect::FollowRedirectLayer::new());
        (client.service(hosts.service()).oneshot(request).await.unwrap(), hosts.asked())
    };
    let (start, _) = run([refused(), whole()], at("https://a.test/f")).await;
    let held = ResumeFrom::new(2, ResumeFrom::validator(start.headers()).unwrap());
    for (second, expected) in [(rest.body([data("23")]), (206, "b")), (refused(), (200, "bbba"))] {
        let (response, asked) =
            run([whole(), second], with(at("https://a.test/f"), held.clone())).await;
        assert_eq!((response.status().as_u16(), &*asked), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_path_moves_between_a_member_with_a_prefix_and_one_without() {
    for (members, asked, moved) in [
        (["http://a.test/v1", "http://b.test"], "http://a.test/v1/x?q", "http://b.test/x?q"),
        (["http://a.test/v1", "http://b.test"], "http://a.test/v1?q", "http://b.test/?q"),
        (["http://a.test", "http://b.test/v1"], "http://a.test/x", "http://b.test/v1/x"),
        (["http://a.test", "http://b.test"], "http://a.test/x/../y", "http://b.test/x/../y"),
        (["http://a.test", "http://b.test/v1"], "http://a.test/../y", "http://a.test/../y"),
    ] {
        let hosts = Hosts::new([('a', status(503))]);
        let layer = steady().retries(1).endpoints(Endpoints::in_order(members).unwrap());
        _ = layer.layer(hosts.service()).send(at(asked)).await;
        assert_eq!(sent(&hosts), [asked, moved]);
    }
}

#[tokio::test(start_paused = true)]
async fn replicas_with_no_headers_of_their_own_get_the_callers_key() {
    let hosts = Hosts::new([('a', status(503))]);
    let replicas = Endpoints::in_order(["http://a.test", "http://b.test"]).unwrap();
    let request = with_header(get(), "authorization", "secret-mine");
    steady().endpoints(replicas).layer(hosts.service()).send(request).await.unwrap();
    assert_eq!(sent(&hosts), ["http://a.test/ secret-mine", "http://b.test/ secret-mine"]);
}

#[tokio::test(start_paused = true)]
async fn a_members_limit_is_its_keys_whatever_credential_the_caller_gave() {
    let hosts = Hosts::new([('a', status(429).header("retry-after", "600"))]);
    let client = layer().throttle().layer(hosts.service());
    for token in ["one", "two"] {
        client.send(with_header(at("/x"), "authorization", token)).await.unwrap();
    }
    assert_eq!(hosts.asked(), "abb");
}
