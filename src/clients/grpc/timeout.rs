//! The `grpc-timeout` header: at most eight digits, then a unit.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
const MAX_DIGITS: u32 = 8;
const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(60 * 60)),
];

/// Says how much time is `left`, unless the header is still true to a millisecond.
pub(super) fn tell(headers: &mut HeaderMap, left: Duration) {
    if of(headers).is_none_or(|told| told.abs_diff(left) >= Duration::from_millis(1))
        && let Some(left) = format(left)
    {
        _ = headers.try_insert(TIMEOUT, left);
    }
}

pub(super) fn of(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(TIMEOUT)?.to_str().ok()?;
    let (digits, unit) =
        UNITS.iter().find_map(|&(symbol, unit)| Some((text.strip_suffix(symbol)?, unit)))?;
    let valid = digits.len() <= MAX_DIGITS as usize && !digits.starts_with('+');
    Some(unit * digits.parse::<u32>().ok().filter(|_| valid)?)
}

/// Uses the finest unit that fits and rounds down, so that the server never outlasts the caller.
fn format(timeout: Duration) -> Option<HeaderValue> {
    let mut counts =
        UNITS.iter().map(|(symbol, unit)| (timeout.as_nanos() / unit.as_nanos(), symbol));
    let (count, symbol) = counts.find(|(count, _)| *count < 10u128.pow(MAX_DIGITS))?;
    format!("{count}{symbol}").try_into().ok()
}
