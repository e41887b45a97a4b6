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

pub(super) fn of(headers: &HeaderMap) -> Option<Duration> {
    parse(headers.get(TIMEOUT)?)
}

/// Says how much time is `left`, unless the header is still true to a millisecond.
pub(super) fn tell(headers: &mut HeaderMap, left: Duration) {
    if of(headers).is_none_or(|told| told.abs_diff(left) >= Duration::from_millis(1))
        && let Some(left) = format(left)
    {
        _ = headers.try_insert(TIMEOUT, left);
    }
}

pub(super) fn parse(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?;
    let (digits, unit) =
        UNITS.iter().find_map(|&(symbol, unit)| Some((text.strip_suffix(symbol)?, unit)))?;
    let valid = digits.len() <= MAX_DIGITS as usize && !digits.starts_with('+');
    Some(unit * digits.parse::<u32>().ok().filter(|_| valid)?)
}

/// Uses the finest unit that fits and rounds down, so that the server never outlasts the caller.
pub(super) fn format(timeout: Duration) -> Option<HeaderValue> {
    let mut counts =
        UNITS.iter().map(|(symbol, unit)| (timeout.as_nanos() / unit.as_nanos(), symbol));
    let (count, symbol) = counts.find(|(count, _)| *count < 10u128.pow(MAX_DIGITS))?;
    format!("{count}{symbol}").try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_every_unit() {
        for (text, nanos) in [
            ("0n", 0),
            ("99999999n", 99_999_999),
            ("100000u", 100_000_000),
            ("100000m", 100_000_000_000),
        ] {
            assert_eq!(parse(&HeaderValue::from_static(text)), Some(Duration::from_nanos(nanos)));
            assert_eq!(format(Duration::from_nanos(nanos)).unwrap(), text);
        }
        for text in ["99999999S", "99999999M", "99999999H"] {
            assert_eq!(format(parse(&HeaderValue::from_static(text)).unwrap()).unwrap(), text);
        }
        assert_eq!(parse(&HeaderValue::from_static("2H")), Some(Duration::from_secs(7200)));
        assert_eq!(parse(&HeaderValue::from_static("2M")), Some(Duration::from_secs(120)));
    }

    #[test]
    fn refuses_what_the_grammar_does() {
        for text in ["", "S", "5", "5s", "+5S", "-5S", "1.5S", "123456789n", "5 S"] {
            assert_eq!(parse(&HeaderValue::from_static(text)), None, "{text}");
        }
    }
}
