//! Rate limits as real APIs count them and tell of them, and batches that run into them.

use std::{
    collections::HashMap,
    time::{Duration, UNIX_EPOCH},
};

use http::{Request, request::Builder};

use super::world::{Answer, Client, Hit, Run, World};

/// The Unix time at which every world starts. It is a whole hour.
const EPOCH: f64 = 1_800_000_000.0;

#[derive(Clone, Copy, Debug)]
pub enum Meter {
    /// So much in each window of so many seconds.
    Window { size: f64, seconds: f64 },
    /// It starts with `level`, and refills at `rate` a second.
    Bucket { size: f64, rate: f64, level: f64 },
}

pub const fn window(size: u32, seconds: u32) -> Meter {
    Meter::Window { size: size as f64, seconds: seconds as f64 }
}

pub const fn bucket(size: u32, rate: f64) -> Meter {
    Meter::Bucket { size: size as f64, rate, level: size as f64 }
}

/// How an API refuses, and what it says of its quota.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    /// This status and nothing else, as from nginx, Stripe or AWS.
    Bare(u16),
    /// `Retry-After` and no quota, as from Slack.
    Slack,
    /// `Retry-After`, and on every answer what is left and the seconds until the reset.
    Kong,
    /// A 403. Every answer says what is left, and the Unix time of the reset.
    GitHub,
    /// As GitHub with a 429, but the reset is when more is added to a bucket.
    Auth0,
    /// `Retry-After`. What is left comes with every answer, but the reset only with a refusal.
    Laravel,
    /// The same, with a date for the reset.
    Jira,
    /// No delay. Every answer has the size, what is left, and the time until it is full.
    OpenAi,
    /// The same for a limit on tokens, beside a far larger one on requests, and with `Retry-After`.
    AnthropicTokens,
}

#[derive(Clone, Copy, Debug)]
pub struct Batch {
    pub calls: usize,
    pub workers: usize,
    pub clients: usize,
    pub head: fn(usize) -> Builder,
    /// How much of the limit each call uses.
    pub cost: fn(usize) -> f64,
    pub dialect: Dialect,
    pub meter: Meter,
    /// Which requests share a limit. A path that has `None` has a roomy one.
    pub scope: fn(&str) -> Option<&str>,
    /// How long an answer takes, and how long a refusal.
    pub latency: (f64, f64),
    /// No quota is announced. A delay that only the quota would have given is in `Retry-After`.
    pub hidden: bool,
}

pub const USUAL: Batch = Batch {
    calls: 5000,
    workers: 200,
    clients: 1,
    head: |_| Request::get("http://a.test/"),
    cost: |_| 1.0,
    dialect: Dialect::Slack,
    meter: bucket(100, 100.0),
    scope: |_| Some(""),
    latency: (0.02, 0.02),
    hidden: false,
};

/// What a meter says of one request. Times are from now.
struct Reading {
    admitted: bool,
    size: f64,
    left: u64,
    until_more: f64,
    until_full: f64,
}

impl Meter {
    /// `state` is what is left, and when that was.
    fn charge(self, (left, last): &mut (f64, f64), cost: f64, at: f64) -> Reading {
        let size = match self {
            Self::Window { size, seconds } => {
                *left =
                    if (at / seconds).floor() > (*last / seconds).floor() { size } else { *left };
                size
            }
            Self::Bucket { size, rate, .. } => {
                *left = (*left + (at - *last) * rate).min(size);
                size
            }
        };
        let admitted = *left >= cost;
        (*left, *last) = (*left - if admitted { cost } else { 0.0 }, at);
        let (until_more, until_full) = match self {
            Self::Window { seconds, .. } => (seconds - at % seconds, seconds - at % seconds),
            Self::Bucket { rate, .. } => {
                let missing =
                    if admitted { 1.0 - left.fract() } else { cost.min(size + 1.0) - *left };
                (missing / rate, (size - *left) / rate)
            }
        };
        Reading { admitted, size, left: *left as u64, until_more, until_full }
    }

    fn at_first(self) -> f64 {
        let (Self::Window { size: level, .. } | Self::Bucket { level, .. }) = self;
        level
    }
}

impl Batch {
    pub fn server(self) -> impl FnMut(Hit<'_>) -> Answer + Send + 'static {
        let mut limits = HashMap::new();
        move |mut hit| {
            let scope = (self.scope)(hit.request.uri().path()).map(str::to_owned);
            let meter = if scope.is_some() { self.meter } else { window(5000, 3600) };
            let state = limits.entry(scope).or_insert((meter.at_first(), 0.0));
            let reading = meter.charge(state, (self.cost)(hit.call), hit.at);
            let answer = match (reading.admitted, self.dialect) {
                (true, _) => hit.answer_in(200, self.latency.0),
                (false, Dialect::Bare(status)) => hit.answer_in(status, self.latency.1),
                (false, Dialect::GitHub) => hit.answer_in(403, self.latency.1),
                (false, _) => hit.answer_in(429, self.latency.1),
            };
            self.with_headers(answer, &reading, EPOCH + hit.at)
        }
    }

    fn with_headers(&self, mut answer: Answer, reading: &Reading, now: f64) -> Answer {
        use Dialect::*;
        let &Reading { admitted, size, left, until_more, until_full } = reading;
        let in_quota_only = matches!(self.dialect, GitHub | Auth0) && !self.hidden;
        if !(admitted || in_quota_only || matches!(self.dialect, Bare(_) | OpenAi)) {
            answer = answer.header("retry-after", until_more.ceil());
        }
        let date = UNIX_EPOCH + Duration::from_secs_f64(now + answer.latency);
        let (answer, reset) =
            (answer.header("date", httpdate::fmt_http_date(date)), (now + until_more).ceil());
        let timestamp = |time: f64| jiff::Timestamp::from_second(time.ceil() as i64).unwrap();
        let remaining = |answer: Answer| answer.header("x-ratelimit-remaining", left);
        match self.dialect {
            _ if self.hidden => answer,
            Bare(_) | Slack => answer,
            Kong => answer
                .header("ratelimit-remaining", left)
                .header("ratelimit-reset", until_more.ceil()),
            Laravel | Jira if admitted => remaining(answer),
            GitHub | Auth0 | Laravel => remaining(answer).header("x-ratelimit-reset", reset),
            Jira => remaining(answer).header("x-ratelimit-reset", timestamp(reset)),
            OpenAi => answer
                .header("x-ratelimit-limit-requests", size)
                .header("x-ratelimit-remaining-requests", left)
                .header("x-ratelimit-reset-requests", format!("{until_full:.3}s")),
            AnthropicTokens => answer
                .header("anthropic-ratelimit-requests-limit", 4000)
                .header("anthropic-ratelimit-requests-remaining", 3999)
                .header("anthropic-ratelimit-requests-reset", timestamp(now + 0.015))
                .header("anthropic-ratelimit-tokens-remaining", (left + 500) / 1000 * 1000)
                .header("anthropic-ratelimit-tokens-reset", timestamp(now + until_full)),
        }
    }

    pub fn world(&self, seed: u64) -> World {
        World {
            clients: self.clients,
            head: self.head,
            ..World::batch(self.calls, self.workers, seed)
        }
    }

    pub fn run(self, wrap: impl Fn(Client, u64) -> Client, seed: u64) -> Run {
        self.world(seed).run(wrap, self.server())
    }

    /// The least time in which the limit lets every call through that can ever fit.
    pub fn ideal(&self) -> f64 {
        let (Meter::Window { size, .. } | Meter::Bucket { size, .. }) = self.meter;
        let mut totals = HashMap::<String, f64>::new();
        for call in (0..self.calls).filter(|&call| (self.cost)(call) <= size) {
            if let Some(scope) = (self.scope)((self.head)(call).uri_ref().unwrap().path()) {
                *totals.entry(scope.to_owned()).or_default() += (self.cost)(call);
            }
        }
        let total = totals.into_values().fold(0.0, f64::max);
        self.latency.0
            + match self.meter {
                Meter::Window { seconds, .. } => ((total - 1.0) / size).floor() * seconds,
                Meter::Bucket { rate, level, .. } => (total - level).max(0.0) / rate,
            }
    }
}

const BY_THE_MINUTE: Batch = Batch { calls: 3000, workers: 50, meter: window(600, 60), ..USUAL };
const BURST_5: Batch = Batch { meter: bucket(5, 100.0), ..USUAL };
const BY_THE_SECOND: Batch = Batch { meter: window(100, 1), ..USUAL };

/// Limits with no quirks.
pub const PLAIN_LIMITS: [(&str, Batch); 9] = [
    ("100 a second, burst of 100", USUAL),
    ("Burst of 5", BURST_5),
    ("Burst of 5, no `Retry-After`", Batch { dialect: Dialect::Bare(429), ..BURST_5 }),
    (
        "10 a second, answers take 2 s",
        Batch { calls: 2000, workers: 100, latency: (2.0, 2.0), meter: bucket(10, 10.0), ..USUAL },
    ),
    ("Windows of 600 a minute", BY_THE_MINUTE),
    ("Windows of 100 a second", BY_THE_SECOND),
    ("Burst of 100, four clients", Batch { calls: 10_000, clients: 4, ..USUAL }),
    ("600 a minute, with quota headers", Batch { dialect: Dialect::Kong, ..BY_THE_MINUTE }),
    ("100 a second, with quota headers", Batch { dialect: Dialect::Kong, ..BY_THE_SECOND }),
];

const OPENAI: Batch = Batch {
    calls: 3000,
    workers: 300,
    dialect: Dialect::OpenAi,
    meter: bucket(500, 500.0 / 60.0),
    latency: (20.0, 0.05),
    ..USUAL
};
const TOKENS: Batch =
    Batch { workers: 50, dialect: Dialect::AnthropicTokens, latency: (3.0, 0.05), ..USUAL };

fn post(_: usize) -> Builder {
    Request::post("http://a.test/")
}

/// Only the last of these may lose a call.
pub const VENDORS: [(&str, Batch); 16] = [
    ("OpenAI: 3000 calls, 300 workers, 500 a minute, answers of 20 s", OPENAI),
    (
        "120 calls into a nearly empty daily bucket that refills every 9 s",
        Batch {
            calls: 120,
            workers: 10,
            latency: (2.0, 0.05),
            meter: Meter::Bucket { size: 10_000.0, rate: 10_000.0 / 86_400.0, level: 9.0 },
            ..OPENAI
        },
    ),
    (
        "300 calls of 7000 tokens, 30,000 tokens a minute",
        Batch { calls: 300, cost: |_| 7000.0, meter: bucket(30_000, 500.0), ..TOKENS },
    ),
    (
        "2000 calls of 300 to 14,000 tokens, a million a minute",
        Batch {
            calls: 2000,
            cost: |call| (300 + call * 7919 % 13_700) as f64,
            meter: bucket(1_000_000, 1e6 / 60.0),
            ..TOKENS
        },
    ),
    (
        "Auth0: 1000 calls, a bucket whose reset says when more is added",
        Batch {
            calls: 1000,
            workers: 50,
            dialect: Dialect::Auth0,
            meter: bucket(50, 1000.0 / 60.0),
            latency: (0.2, 0.05),
            ..USUAL
        },
    ),
    (
        "Laravel: 3000 calls, a window whose reset comes only with the 429",
        Batch {
            dialect: Dialect::Laravel,
            meter: window(60, 60),
            latency: (0.2, 0.05),
            ..BY_THE_MINUTE
        },
    ),
    (
        "Jira: the same, with a bucket",
        Batch { dialect: Dialect::Jira, meter: bucket(20, 100.0), ..BY_THE_MINUTE },
    ),
    (
        "nginx: 10,000 PUTs, 16 workers, a bare 503 above 100 a second",
        Batch {
            calls: 10_000,
            workers: 16,
            head: |_| Request::put("http://a.test/"),
            dialect: Dialect::Bare(503),
            meter: bucket(20, 100.0),
            ..USUAL
        },
    ),
    (
        "GitHub: 300 searches among 300 other calls",
        Batch {
            calls: 600,
            workers: 16,
            head: |call| {
                Request::get(if call % 2 == 0 {
                    format!("http://a.test/search?q={call}")
                } else {
                    format!("http://a.test/repos/{call}")
                })
            },
            dialect: Dialect::GitHub,
            meter: window(30, 60),
            scope: |path| path.strip_prefix("/search"),
            latency: (0.3, 0.05),
            ..USUAL
        },
    ),
    (
        "3000 calls to different paths, windows of a minute, no delay named",
        Batch {
            head: |call| Request::get(format!("http://a.test/{call}")),
            dialect: Dialect::Bare(429),
            ..BY_THE_MINUTE
        },
    ),
    (
        "POSTs that are sent once, into an announced window",
        Batch { head: post, dialect: Dialect::GitHub, latency: (0.5, 0.05), ..BY_THE_MINUTE },
    ),
    ("POSTs that are sent once, into OpenAI's bucket", Batch { head: post, ..OPENAI }),
    (
        "2000 calls over 20 paths, each with a window of its own",
        Batch {
            calls: 2000,
            workers: 50,
            head: |call| Request::get(format!("http://a.test/{}", call % 20)),
            dialect: Dialect::Kong,
            meter: window(5, 5),
            scope: |path| Some(path),
            latency: (0.1, 0.05),
            ..USUAL
        },
    ),
    (
        "AWS: 2000 calls, each with a signature of its own",
        Batch {
            calls: 2000,
            head: |call| {
                Request::get("http://a.test/").header("authorization", format!("AWS4-HMAC-SHA256 Credential=AKID/20270115/eu-west-1/s3/aws4_request, SignedHeaders=host, Signature={call}"))
            },
            dialect: Dialect::Bare(429),
            meter: bucket(50, 25.0),
            ..USUAL
        },
    ),
    (
        "Discord: 500 calls, five every 5 s",
        Batch {
            calls: 500,
            workers: 20,
            dialect: Dialect::Kong,
            meter: window(5, 5),
            latency: (0.1, 0.1),
            ..USUAL
        },
    ),
    (
        "1000 calls, one of which is always refused",
        Batch {
            calls: 1000,
            workers: 16,
            cost: |call| if call == 100 { 1e9 } else { 1.0 },
            meter: bucket(10, 10.0),
            latency: (0.2, 0.05),
            ..USUAL
        },
    ),
];
