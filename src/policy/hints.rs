//! Reads the delay that a server asks for, as servers really spell it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::{HeaderMap, header};
use jiff::{SignedDuration, Timestamp, fmt::rfc2822::DateTimeParser};

/// A number of seconds this large is a Unix time: as a delay it would be 31 years.
const EPOCH_SECONDS: u64 = 1_000_000_000;
const EPOCH_MILLISECONDS: u64 = 1000 * EPOCH_SECONDS;

/// Each reset header, with the header that says how much quota is left.
const RESETS: [(&str, &str); 3] = [
    ("ratelimit-reset", "ratelimit-remaining"),
    ("x-ratelimit-reset", "x-ratelimit-remaining"),
    ("x-rate-limit-reset", "x-rate-limit-remaining"),
];

/// The delay that a response's headers ask for, if there is one and it is positive.
///
/// The first of these that gives a delay decides, and of repeated values the largest wins:
///
/// 1. `retry-after-ms`, then `x-ms-retry-after-ms`: milliseconds.
/// 2. `retry-after`: seconds (with decimals, or a list), a duration such as `1m30s`, a Unix time
///    in seconds or milliseconds, or a date (HTTP, RFC 2822 or RFC 3339).
/// 3. `ratelimit`: the reset time of a quota that is used up.
/// 4. `ratelimit-reset`, `x-ratelimit-reset`, `x-rate-limit-reset`: spelled as `retry-after`, and
///    only if the matching `-remaining` header is 0.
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
    let now = || {
        let sent = values(headers, header::DATE.as_str()).find_map(date);
        sent.unwrap_or_else(|| now.duration_since(UNIX_EPOCH).unwrap_or_default())
    };
    let largest = |name, parse: &dyn Fn(&str) -> Option<Duration>| {
        values(headers, name).filter_map(parse).max().filter(|delay| !delay.is_zero())
    };
    let millis = |text: &str| Some(numbers(text)? / 1000);
    let any_spelling = |text: &str| delay(text, now());

    largest("retry-after-ms", &millis)
        .or_else(|| largest("x-ms-retry-after-ms", &millis))
        .or_else(|| largest("retry-after", &any_spelling))
        .or_else(|| largest("ratelimit", &quota_reset))
        .or_else(|| {
            let used_up = RESETS.iter().filter(|(_, left)| values(headers, left).any(is_zero));
            used_up.filter_map(|(reset, _)| largest(reset, &any_spelling)).next()
        })
}

fn values<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().filter_map(|value| Some(value.to_str().ok()?.trim()))
}

/// `now` is a time since the Unix epoch, as every date here is.
fn delay(text: &str, now: Duration) -> Option<Duration> {
    match numbers(text) {
        Some(Duration::MAX) => Some(Duration::MAX),
        Some(n) if n.as_secs() >= EPOCH_MILLISECONDS => (n / 1000).checked_sub(now),
        Some(n) if n.as_secs() >= EPOCH_SECONDS => n.checked_sub(now),
        Some(n) => Some(n),
        // A time of day would also parse as a duration.
        None if text.contains(':') => date(text)?.checked_sub(now),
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

fn is_zero(text: &str) -> bool {
    number(text) == Some(Duration::ZERO)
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
fn quota_reset(text: &str) -> Option<Duration> {
    let reset = |quota: &str, separator, left, reset| {
        let field =
            |key| quota.split(separator).find_map(|field: &str| field.trim().strip_prefix(key));
        field(left).filter(|left| is_zero(left)).and(number(field(reset)?))
    };
    let listed = text.split(',').filter_map(|quota| reset(quota, ';', "r=", "t=")).max();
    listed.or_else(|| reset(text, ',', "remaining=", "reset="))
}
