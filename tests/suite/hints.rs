//! The spellings of a server's delay.

use std::time::SystemTime;

use crate::support::*;

/// `lines` are added to a response dated 2 March 2026, 12:00:00 UTC, which is Unix time 1772452800.
fn parse(lines: &str) -> Option<Duration> {
    let lines = ["date: Mon, 02 Mar 2026 12:00:00 GMT"].into_iter().chain(lines.split('\n'));
    let fields = lines.map(|line| line.split_once(':').unwrap());
    let headers = fields
        .map(|(name, value)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap()))
        .collect();
    parse_retry_after(&headers, SystemTime::now())
}

#[test]
fn retry_after_is_read_as_servers_write_it() {
    for (value, millis) in [
        ("45", 45_000),
        ("\t 45 ", 45_000),
        ("0.25", 250),
        ("3.0", 3000),
        ("0,90", 90_000),
        ("700, 3", 700_000),
        ("2m0s", 120_000),
        ("1.5s", 1500),
        ("999999999", 999_999_999_000),
        ("1772452820", 20_000),
        ("1772452820250", 20_250),
        ("Mon, 02 Mar 2026 12:00:41 GMT", 41_000),
        ("Monday, 02-Mar-26 12:00:41 GMT", 41_000),
        ("Mon Mar  2 12:00:41 2026", 41_000),
        ("Mon, 02 Mar 2026 12:00:41 UTC", 41_000),
        ("Fri, 2 Mar 2026 12:00:41 GMT", 41_000),
        ("Mon, 02 Mar 2026 07:00:41 -0500", 41_000),
        ("2026-03-02T12:00:41Z", 41_000),
        ("2026-03-02T13:00:41.5+01:00", 41_500),
    ] {
        assert_eq!(parse(&format!("retry-after:{value}")), Some(ms(millis)), "{value}");
    }
    assert_eq!(parse("retry-after: 12.345678901234"), Some(Duration::new(12, 345_678_901)));
    assert_eq!(parse("retry-after: 99999999999999999999999"), Some(Duration::MAX));
}

#[test]
fn a_zero_past_or_bad_value_is_no_hint() {
    let past = [
        "1772452799",
        "1000000000",
        "1000000000000",
        "Mon, 02 Mar 2026 11:00:00 GMT",
        "1960-01-01T00:00:00Z",
    ];
    let bad = [
        "",
        "0",
        "0s",
        "-7",
        "-7s",
        "+7",
        "7x",
        "7.",
        "1e3",
        "0x20",
        "NaN",
        "inf",
        "rand(5),add(5)",
        "5,soon",
        "12:00:41",
        "é",
    ];
    for value in past.iter().chain(&bad) {
        assert_eq!(parse(&format!("retry-after: {value}")), None, "{value}");
    }
    assert_eq!(parse("retry-after-ms: -1"), None);
}

#[test]
fn headers_are_tried_in_order_and_a_bad_one_falls_through() {
    let all = [
        "retry-after-ms: 1",
        "x-ms-retry-after-ms: 2",
        "retry-after: 0.003",
        "ratelimit: \"a\";r=0;t=0.004",
        "ratelimit-reset: 0.005",
    ];
    for first in 0..all.len() {
        let spoiled = all
            .iter()
            .enumerate()
            .map(|(n, line)| format!("{line}{}", if n < first { "?" } else { "" }));
        let lines: Vec<_> = spoiled.chain(["ratelimit-remaining: 0".into()]).collect();
        assert_eq!(parse(&lines.join("\n")), Some(ms(first as u64 + 1)));
    }
    assert_eq!(
        parse("retry-after: 2\nretry-after: junk\nretry-after: 9\nretry-after: 4"),
        Some(secs(9))
    );
}

#[test]
fn a_reset_counts_only_when_the_quota_is_used_up() {
    for (lines, millis) in [
        ("ratelimit: \"api\";r=0;t=17", Some(17_000)),
        ("ratelimit: \"api\";r=3;t=17", None),
        ("ratelimit: \"day\";r=80;t=900, \"burst\";r=0;t=4", Some(4000)),
        ("ratelimit: limit=100, remaining=0, reset=6", Some(6000)),
        ("ratelimit-reset: 8\nratelimit-remaining: 0", Some(8000)),
        ("x-ratelimit-reset: 1772452811\nx-ratelimit-remaining: 0", Some(11_000)),
        ("x-ratelimit-reset: 1772452811500\nx-ratelimit-remaining: 0.0", Some(11_500)),
        ("x-rate-limit-reset: 11\nx-rate-limit-remaining: 0", Some(11_000)),
        ("x-ratelimit-reset: 11\nx-ratelimit-remaining: 1", None),
        ("x-ratelimit-reset: 11\nratelimit-remaining: 0", None),
    ] {
        assert_eq!(parse(lines), millis.map(ms), "{lines}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_header_never_causes_a_retry() {
    let server =
        mock([status(200).header("ratelimit", "\"api\";r=0;t=5").header("retry-after", "5")]);
    server.via(steady(), get()).await.unwrap();
    assert_eq!(server.sent(), 1);
}

#[test]
fn the_vendors_own_reset_headers_are_read() {
    for (lines, millis) in [
        ("x-ratelimit-reset-requests: 2m30s\nx-ratelimit-remaining-requests: 0", Some(150_000)),
        ("x-ratelimit-reset-tokens: 85ms\nx-ratelimit-remaining-tokens: 0", Some(85)),
        ("x-ratelimit-reset-tokens: 85ms\nx-ratelimit-remaining-requests: 0", None),
        (
            "anthropic-ratelimit-requests-reset: 2026-03-02T12:00:09Z\nanthropic-ratelimit-requests-remaining: 0",
            Some(9000),
        ),
        (
            "x-ratelimit-reset-after: 2.25\nx-ratelimit-reset: 1772452803\nx-ratelimit-remaining: 0",
            Some(2250),
        ),
    ] {
        assert_eq!(parse(lines), millis.map(ms), "{lines}");
    }
}
