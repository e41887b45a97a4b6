//! Reads the delay that a server asks for and the quota that it announces, as servers spell them.

use std::{
    cmp::Reverse,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use http::{HeaderMap, header};
use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};

/// A number of seconds this large is a Unix time: as a delay it would be 31 years.
const EPOCH_SECONDS: u64 = 1_000_000_000;
const EPOCH_MILLISECONDS: u64 = 1000 * EPOCH_SECONDS;

/// How a quota is counted.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// In requests, of which more come at the reset.
    Window,
    /// In requests that come back steadily. The reset is when it is full, and this header its size.
    Bucket(&'static str),
    /// In a model's tokens, which say nothing of how many requests fit.
    Tokens,
}

/// Each header that says how much of a quota is left, with those that may say when it is reset.
const QUOTAS: [(&str, &[&str], Kind); 9] = [
    ("ratelimit-remaining", &["ratelimit-reset"], Kind::Window),
    ("x-ratelimit-remaining", &["x-ratelimit-reset-after", "x-ratelimit-reset"], Kind::Window),
    ("x-rate-limit-remaining", &["x-rate-limit-reset"], Kind::Window),
    (
        "x-ratelimit-remaining-requests",
        &["x-ratelimit-reset-requests"],
        Kind::Bucket("x-ratelimit-limit-requests"),
    ),
    ("x-ratelimit-remaining-tokens", &["x-ratelimit-reset-tokens"], Kind::Tokens),
    (
        "anthropic-ratelimit-requests-remaining",
        &["anthropic-ratelimit-requests-reset"],
        Kind::Bucket("anthropic-ratelimit-requests-limit"),
    ),
    ("anthropic-ratelimit-tokens-remaining", &["anthropic-ratelimit-tokens-reset"], Kind::Tokens),
    (
        "anthropic-ratelimit-input-tokens-remaining",
        &["anthropic-ratelimit-input-tokens-reset"],
        Kind::Tokens,
    ),
    (
        "anthropic-ratelimit-output-tokens-remaining",
        &["anthropic-ratelimit-output-tokens-reset"],
        Kind::Tokens,
    ),
];

/// How many requests a host still allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Quota {
    pub(crate) left: u64,
    pub(crate) reset: Duration,
    /// The reset was a date, and so counts from the answer. A delay may count from the request.
    pub(crate) is_dated: bool,
    /// Its size, if it refills steadily and `reset` is the time until it is full.
    pub(crate) bucket: Option<u64>,
}

/// The delay that a response's headers ask for, if there is one and it is positive.
///
/// The first of these that gives a delay decides, and of repeated values the largest wins:
///
/// 1. `retry-after-ms`, then `x-ms-retry-after-ms`: milliseconds.
/// 2. `retry-after`: seconds (with decimals, or a list), a duration such as `1m30s`, a Unix time
///    in seconds or milliseconds, or a date (HTTP, RFC 2822 or RFC 3339).
/// 3. `ratelimit`: the reset time of a quota that is used up.
/// 4. `ratelimit-reset`, `x-ratelimit-reset`, `x-ratelimit-reset-after`, `x-rate-limit-reset`,
///    OpenAI's `x-ratelimit-reset-*` and Anthropic's `anthropic-ratelimit-*-reset`: spelled as
///    `retry-after`, and only if the matching `remaining` header is 0.
///
/// Dates count from the response's `Date` header, so that a wrong clock does no harm, and from
/// `now` if there is none. In a policy, [`Attempt::retry_after`](crate::Attempt::retry_after)
/// calls this with the layer's clock.
///
/// ```
/// # use std::time::{Duration, SystemTime};
/// let mut headers = http::HeaderMap::new();
/// headers.insert("retry-after", "1.5".parse().unwrap());
/// let delay = tower_http_retry::parse_retry_after(&headers, SystemTime::now());
/// assert_eq!(delay, Some(Duration::from_millis(1500)));
/// ```
pub fn parse_retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    named_delay(headers, || now, false)
}

/// With `windows_only`, the time until a bucket is full is no delay. It may be a day, though the
/// next request fits in seconds.
pub(crate) fn named_delay(
    headers: &HeaderMap,
    now: impl FnOnce() -> SystemTime,
    windows_only: bool,
) -> Option<Duration> {
    let now = (may_hold_quota(headers) || may_hold_advice(headers)).then(now)?;
    let millis = |text: &str| Some(numbers(text)? / 1000);
    let used_up = |quota: Quota| (quota.left == 0).then_some(quota.reset);
    let paired =
        || paired_quotas(headers, now).filter(|(_, kind)| !windows_only || *kind == Kind::Window);
    largest(headers, "retry-after-ms", millis)
        .or_else(|| largest(headers, "x-ms-retry-after-ms", millis))
        .or_else(|| largest(headers, "retry-after", |text| delay(text, headers, now)))
        .or_else(|| listed_quotas(headers).filter_map(used_up).max())
        .or_else(|| paired().filter_map(|(quota, _)| used_up(quota)).max())
}

/// Of the quotas of requests that the headers announce, the one with the least left. What a cache
/// has kept is out of date.
pub(crate) fn parse_quota(headers: &HeaderMap, now: impl FnOnce() -> SystemTime) -> Option<Quota> {
    (may_hold_quota(headers) && largest(headers, "age", number).is_none()).then_some(())?;
    let of_requests = |(quota, kind)| match kind {
        Kind::Window => Some(quota),
        Kind::Bucket(size) => {
            Some(Quota { bucket: Some(largest(headers, size, number)?.as_secs()), ..quota })
        }
        Kind::Tokens => None,
    };
    listed_quotas(headers)
        .chain(paired_quotas(headers, now()).filter_map(of_requests))
        .min_by_key(|quota| (quota.left, Reverse(quota.reset)))
}

/// Whether the headers ask for a wait or say that a quota is spent, even if the time has just passed.
pub(crate) fn tells_of_a_limit(headers: &HeaderMap) -> bool {
    let is_spent = |left| values(headers, left).filter_map(number).any(|left| left.is_zero());
    headers.contains_key(header::RETRY_AFTER) || QUOTAS.iter().any(|(left, ..)| is_spent(left))
}

/// One pass over the names is far quicker than looking each spelling up.
#[inline]
pub(crate) fn may_hold_quota(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().contains("limit"))
}

/// The same for the headers that say whether or when to retry.
pub(crate) fn may_hold_advice(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().contains("retry"))
}

fn largest(
    headers: &HeaderMap,
    name: &str,
    parse: impl Fn(&str) -> Option<Duration>,
) -> Option<Duration> {
    values(headers, name).filter_map(parse).max().filter(|delay| !delay.is_zero())
}

fn values<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().filter_map(|value| Some(value.to_str().ok()?.trim()))
}

fn delay(text: &str, headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let until = |time: Duration| {
        let sent = values(headers, header::DATE.as_str()).find_map(date);
        time.checked_sub(sent.unwrap_or_else(|| now.duration_since(UNIX_EPOCH).unwrap_or_default()))
    };
    match numbers(text) {
        Some(Duration::MAX) => Some(Duration::MAX),
        Some(n) if n.as_secs() >= EPOCH_MILLISECONDS => until(n / 1000),
        Some(n) if n.as_secs() >= EPOCH_SECONDS => until(n),
        Some(n) => Some(n),
        // A time of day would also parse as a duration.
        None if text.contains(':') => until(date(text)?),
        None => text.parse::<SignedDuration>().ok()?.try_into().ok(),
    }
}

/// The largest of a list of numbers, as seconds. Proxies fold repeated headers into such lists.
fn numbers(text: &str) -> Option<Duration> {
    text.split(',').try_fold(Duration::ZERO, |most, item| Some(most.max(number(item.trim())?)))
}

fn number(text: &str) -> Option<Duration> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    (digits(whole) && digits(fraction)).then(|| {
        let nanos =
            fraction.bytes().chain([b'0'; 9]).take(9).fold(0, |n, d| n * 10 + u32::from(d - b'0'));
        whole.parse().map_or(Duration::MAX, |seconds| Duration::new(seconds, nanos))
    })
}

/// A date, as the time since the Unix epoch.
pub(crate) fn date(text: &str) -> Option<Duration> {
    if let Ok(time) = httpdate::parse_http_date(text) {
        return time.duration_since(UNIX_EPOCH).ok();
    }
    let rfc2822 = DateTimeParser::new().relaxed_weekday(true).parse_timestamp(text);
    rfc2822.or_else(|_| text.parse::<Timestamp>()).ok()?.as_duration().try_into().ok()
}

/// The IETF drafts' `"name";r=0;t=55, ...`, or their earlier `remaining=0, reset=55`.
fn listed_quotas(headers: &HeaderMap) -> impl Iterator<Item = Quota> {
    fn quota(text: &str, separator: char, left: &str, reset: &str) -> Option<Quota> {
        let field =
            |key| number(text.split(separator).find_map(|field| field.trim().strip_prefix(key))?);
        let reset = field(reset).filter(|reset| !reset.is_zero())?;
        Some(Quota { left: field(left)?.as_secs(), reset, is_dated: false, bucket: None })
    }
    values(headers, "ratelimit").flat_map(|text| {
        let items = text.split(',').filter_map(|item| quota(item, ';', "r=", "t="));
        items.chain(quota(text, ',', "remaining=", "reset="))
    })
}

fn paired_quotas(headers: &HeaderMap, now: SystemTime) -> impl Iterator<Item = (Quota, Kind)> {
    let pairs = if may_hold_quota(headers) { &QUOTAS[..] } else { &[] };
    pairs.iter().filter_map(move |&(left, resets, kind)| {
        let left = values(headers, left).filter_map(number).min()?.as_secs();
        let reset = |name| Some((name, largest(headers, name, |text| delay(text, headers, now))?));
        let (name, reset) = resets.iter().copied().find_map(reset)?;
        let is_date = |text: &str| {
            text.contains(':') || numbers(text).is_some_and(|n| n.as_secs() >= EPOCH_SECONDS)
        };
        Some((
            Quota { left, reset, is_dated: values(headers, name).any(is_date), bucket: None },
            kind,
        ))
    })
}
