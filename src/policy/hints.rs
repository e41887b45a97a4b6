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

/// Each header that says how much of a quota is left, with those that may say when it is reset.
const QUOTAS: [(&str, &[&str]); 9] = [
    ("ratelimit-remaining", &["ratelimit-reset"]),
    ("x-ratelimit-remaining", &["x-ratelimit-reset-after", "x-ratelimit-reset"]),
    ("x-rate-limit-remaining", &["x-rate-limit-reset"]),
    ("x-ratelimit-remaining-requests", &["x-ratelimit-reset-requests"]),
    ("x-ratelimit-remaining-tokens", &["x-ratelimit-reset-tokens"]),
    ("anthropic-ratelimit-requests-remaining", &["anthropic-ratelimit-requests-reset"]),
    ("anthropic-ratelimit-tokens-remaining", &["anthropic-ratelimit-tokens-reset"]),
    ("anthropic-ratelimit-input-tokens-remaining", &["anthropic-ratelimit-input-tokens-reset"]),
    ("anthropic-ratelimit-output-tokens-remaining", &["anthropic-ratelimit-output-tokens-reset"]),
];

/// How much a host still allows, until when.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Quota {
    pub(crate) left: u64,
    pub(crate) reset: Duration,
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
    let millis = |text: &str| Some(numbers(text)? / 1000);
    let used_up = |quota: Quota| (quota.left == 0).then_some(quota.reset);
    largest(headers, "retry-after-ms", millis)
        .or_else(|| largest(headers, "x-ms-retry-after-ms", millis))
        .or_else(|| largest(headers, "retry-after", |text| delay(text, headers, now)))
        .or_else(|| listed_quotas(headers).filter_map(used_up).max())
        .or_else(|| paired_quotas(headers, now).filter_map(used_up).max())
}

/// Of the quotas that the headers announce, the one with the least left.
pub(crate) fn parse_quota(headers: &HeaderMap, now: impl FnOnce() -> SystemTime) -> Option<Quota> {
    may_hold_quota(headers).then_some(())?;
    listed_quotas(headers)
        .chain(paired_quotas(headers, now()))
        .min_by_key(|quota| (quota.left, Reverse(quota.reset)))
}

/// One pass over the names is far quicker than looking each spelling up.
fn may_hold_quota(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().contains("limit"))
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
        Some(Quota { left: field(left)?.as_secs(), reset })
    }
    values(headers, "ratelimit").flat_map(|text| {
        let items = text.split(',').filter_map(|item| quota(item, ';', "r=", "t="));
        items.chain(quota(text, ',', "remaining=", "reset="))
    })
}

fn paired_quotas(headers: &HeaderMap, now: SystemTime) -> impl Iterator<Item = Quota> {
    let pairs = if may_hold_quota(headers) { &QUOTAS[..] } else { &[] };
    pairs.iter().filter_map(move |(left, resets)| {
        let left = values(headers, left).filter_map(number).min()?.as_secs();
        let reset = |name| largest(headers, name, |text| delay(text, headers, now));
        Some(Quota { left, reset: resets.iter().copied().find_map(reset)? })
    })
}
