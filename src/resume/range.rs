//! The rules for joining parts of a download (RFC 9110, sections 13.1.5, 14 and 15.3.7).

use std::{ops::Range, time::Duration};

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{
        ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, DATE, ETAG,
        IF_RANGE, LAST_MODIFIED, RANGE, TRANSFER_ENCODING,
    },
};

use crate::policy::hints::date;

/// The bytes of a file that a response holds.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Span {
    pub(super) bytes: Range<u64>,
    pub(super) total: u64,
}

impl Span {
    /// What a response holds, if it says so. `exact` is its body's size, if the client knows it.
    pub(super) fn of(status: StatusCode, headers: &HeaderMap, exact: Option<u64>) -> Option<Self> {
        let declared =
            only(headers, &CONTENT_LENGTH).filter(|_| !headers.contains_key(TRANSFER_ENCODING));
        let length = declared.and_then(|value| number(value.to_str().ok()?)).or(exact);
        match status {
            StatusCode::OK => length.map(|total| Self { bytes: 0..total, total }),
            StatusCode::PARTIAL_CONTENT => {
                Self::parse(only(headers, &CONTENT_RANGE)?.to_str().ok()?).filter(|span| {
                    length.is_none_or(|length| length == span.bytes.end - span.bytes.start)
                })
            }
            _ => None,
        }
    }

    /// Reads `bytes 0-9/10`. Some servers write `bytes=` or `bytes:`, as in a request.
    fn parse(text: &str) -> Option<Self> {
        let (unit, rest) = text.trim().split_once([' ', '=', ':'])?;
        let (first, rest) = rest.split_once('-')?;
        let (last, total) = rest.split_once('/')?;
        let (first, last, total) = (number(first)?, number(last)?, number(total)?);
        (unit.eq_ignore_ascii_case("bytes") && first <= last && last < total)
            .then(|| Self { bytes: first..last + 1, total })
    }
}

/// What tells one version of a file from another.
pub(super) struct Version {
    /// `ETag` or `Last-Modified`.
    field: HeaderName,
    validator: HeaderValue,
    coding: Vec<u8>,
}

impl Version {
    /// The response's version, if it has a strong validator and does not refuse ranges.
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        if only(headers, &ACCEPT_RANGES)
            .is_some_and(|units| units.as_bytes().eq_ignore_ascii_case(b"none"))
        {
            return None;
        }
        let (field, strong) = if headers.contains_key(ETAG) {
            (ETAG, !matches!(only(headers, &ETAG)?.as_bytes(), [] | [b'W' | b'w', b'/', ..]))
        } else {
            // The file could have changed again within the second of its modification time.
            let time = |name| date(only(headers, name)?.to_str().ok()?);
            (
                LAST_MODIFIED,
                time(&DATE)?.checked_sub(time(&LAST_MODIFIED)?)? >= Duration::from_secs(1),
            )
        };
        let validator = only(headers, &field).filter(|_| strong)?.clone();
        Some(Self { field, validator, coding: coding(headers) })
    }

    /// Turns the original request's headers into those that ask for `rest`.
    pub(super) fn ask(&self, rest: &Span, headers: &mut HeaderMap) {
        let range = format!("bytes={}-{}", rest.bytes.start, rest.bytes.end - 1);
        headers.insert(RANGE, range.try_into().expect("digits make a header value"));
        headers.insert(IF_RANGE, self.validator.clone());
    }

    /// Checks the answer to [`ask`](Self::ask). Gives where its part ends, or what is wrong with it.
    pub(super) fn check(
        &self,
        rest: &Span,
        status: StatusCode,
        headers: &HeaderMap,
        exact: Option<u64>,
    ) -> Result<u64, String> {
        // After If-Range, a 206 must repeat an ETag but may leave out Last-Modified.
        let validator = headers.get_all(&self.field);
        let changed = validator.iter().any(|value| value != self.validator);
        let multipart = headers.get(CONTENT_TYPE).is_some_and(|value| {
            value.as_bytes().to_ascii_lowercase().starts_with(b"multipart/byteranges")
        });
        let problem = match (status, Span::of(status, headers, exact)) {
            (StatusCode::OK | StatusCode::PARTIAL_CONTENT, _) if changed => {
                "the file changed on the server"
            }
            (StatusCode::OK, _) => "the server ignored the range and answered 200 OK",
            (StatusCode::PARTIAL_CONTENT, _) if multipart => "the server sent a multipart reply",
            (StatusCode::PARTIAL_CONTENT, None) => {
                "the server's Content-Range is missing or invalid"
            }
            (_, None) => return Err(format!("the server answered {status}")),
            _ if self.field == ETAG && !headers.contains_key(ETAG) => {
                "the server's reply has no ETag"
            }
            _ if coding(headers) != self.coding => "the content coding changed",
            (_, Some(part)) if part.total != rest.total => {
                "the file's length changed on the server"
            }
            (_, Some(part))
                if part.bytes.start != rest.bytes.start || part.bytes.end > rest.bytes.end =>
            {
                "the server sent another range than was asked for"
            }
            (_, Some(part)) => return Ok(part.bytes.end),
        };
        Err(problem.to_owned())
    }
}

/// A header's value, unless it is repeated with another.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    headers.get(name).filter(|first| headers.get_all(name).iter().all(|value| value == first))
}

fn coding(headers: &HeaderMap) -> Vec<u8> {
    let values =
        headers.get_all(CONTENT_ENCODING).iter().map(|value| value.as_bytes().to_ascii_lowercase());
    values.filter(|value| value != b"identity").flatten().collect()
}

fn number(text: &str) -> Option<u64> {
    Some(text.trim()).filter(|text| !text.starts_with('+'))?.parse().ok()
}
