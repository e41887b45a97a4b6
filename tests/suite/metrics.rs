//! The metrics agree with what the server saw.

use metrics_exporter_prometheus::PrometheusBuilder;

use crate::support::*;

/// The sum of the series of `name` whose labels hold `label`.
fn sum(text: &str, name: &str, label: &str) -> f64 {
    let series = text
        .lines()
        .filter(|line| line.starts_with(&format!("http_retry_{name}{{")) && line.contains(label));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

// One test, since the bound on hosts is for the whole process.
#[tokio::test(start_paused = true)]
async fn attempts_calls_waits_and_circuits_are_counted_under_bounded_labels() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (_installed, scrape) =
        (::metrics::set_default_local_recorder(&recorder), recorder.handle());
    let layer = steady().record_metrics().circuit_breaker();
    let secret = || request(Method::GET, "http://me:secret@a.test/secret?secret", Body::empty());

    let file = |pieces: [Piece; 2]| {
        status(200).header("etag", "\"1\"").header("content-length", "2").body(pieces)
    };
    let server = mock([
        status(503),
        hang(),
        file([data("a"), CUT]),
        status(206)
            .header("etag", "\"1\"")
            .header("content-range", "bytes 1-1/2")
            .body([data("b")]),
        hang(),
    ]);
    let hedged = HedgeLayer::default().fixed_delay(ms(50)).layer(server.clone());
    let client = ResumeLayer::default().layer(layer.layer(hedged));
    assert_eq!(text(client.clone().oneshot(secret()).await.unwrap().into_body()).await, "ab");
    tokio::time::timeout(ms(10), client.oneshot(secret())).await.unwrap_err();
    mock([status(200)]).via(steady(), get()).await.unwrap();

    let text = scrape.render();
    assert_eq!(
        sum(&text, "attempts_total", "host=\"http://a.test\""),
        server.sent() as f64,
        "{text}"
    );
    for outcome in ["503", "hedge", "200", "206", "cancelled"] {
        assert_eq!(
            sum(&text, "attempts_total", &format!("outcome=\"{outcome}\"")),
            1.0,
            "{outcome}"
        );
    }
    let calls = ["", "success", "cancelled"].map(|reason| sum(&text, "calls_total", reason));
    assert_eq!((calls, sum(&text, "resumes_total", "")), ([2.0, 1.0, 1.0], 1.0));
    assert_eq!(sum(&text, "wait_seconds_sum", ""), 0.3);
    assert!(!text.contains("secret"));

    let gauges = || ["waiting_calls", "open_circuits"].map(|name| sum(&scrape.render(), name, ""));
    let dead = layer.layer(mock([status(500)]));
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..200 {
        calls.spawn(dead.send(get()));
        sleep(ms(10)).await;
    }
    assert!(gauges()[0] > 150.0 && gauges()[1] == 1.0, "{:?}", gauges());
    calls.shutdown().await;
    assert_eq!(gauges(), [0.0, 1.0]);
    mock([status(200)]).via(layer.clone(), get()).await.unwrap();
    assert_eq!(gauges(), [0.0, 0.0]);

    mock([refused(), reset(), hang(), status(200)]).via(layer.clone(), get()).await.unwrap();
    mock([hang()]).via(layer.clone(), post()).await.unwrap_err();
    layer.retrier().run(async || Ok::<_, io::Error>(()), |_| true).await.unwrap();
    let text = scrape.render();
    for outcome in ["unprocessed", "error", "overtaken", "timeout", "success"] {
        assert_eq!(sum(&text, "attempts_total", &format!("outcome=\"{outcome}\"")), 1.0, "{text}");
    }

    // Without the breaker a host that is down has no circuit, but a member that is put aside has.
    let group = Endpoints::in_order(["http://a.test"]).unwrap();
    for (layer, open) in [(steady(), 0.0), (steady().endpoints(group), 1.0)] {
        let layer = layer.record_metrics();
        for _ in 0..4 {
            mock([status(500)]).via(layer.clone(), get()).await.unwrap_err();
        }
        assert_eq!(gauges(), [0.0, open]);
        sleep(secs(3600)).await;
        let other = request(Method::GET, "http://a.test:81/", Body::empty());
        mock([status(204)]).via(layer.clone(), other).await.unwrap();
        assert_eq!(gauges(), [0.0, 0.0], "a host that gets no more calls is forgotten");
    }

    for n in 0..300 {
        let request = request(Method::GET, &format!("http://h{n}.test/"), Body::empty());
        mock([status(204)]).via(layer.clone(), request).await.unwrap();
    }
    let text = scrape.render();
    assert_eq!(
        (text.matches("outcome=\"204\"").count(), sum(&text, "attempts_total", "host=\"other\"")),
        (100, 202.0)
    );
}
