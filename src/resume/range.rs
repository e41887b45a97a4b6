//! The rules for joining parts of a download (RFC 9110, sections 13.1.5, 14 and 15.3.7).

use std::time::Duration;

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{
        ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, DATE, ETAG,
        IF_RANGE, LAST_MODIFIED, RANGE, TRANSFER_ENCODING,
    },
};

use crate::policy::hints::date;

/// A run of a file's bytes. Its end, and the file's length, may be unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) end: Option<u64>,
    pub(super) total: Option<u64>,
}

impl Span {
    /// What a response holds, if it is a file or a part of one. `exact` is its body's size, if the
    /// client knows it.
    pub(super) fn of(status: StatusCode, headers: &HeaderMap, exact: Option<u64>) -> Option<Self> {
        let length = declared_length(headers).or(exact);
        match status {
            StatusCode::OK => Some(Self { start: 0, end: length, total: length }),
            StatusCode::PARTIAL_CONTENT => {
                let span = Self::parse(only(headers, &CONTENT_RANGE)?.to_str().ok()?)?;
                (length.is_none() || length == span.len()).then_some(span)
            }
            _ => None,
        }
    }

    /// From `start` to the end.
    pub(super) fn from(start: u64) -> Self {
        Self { start, ..Self::default() }
    }

    pub(super) fn len(&self) -> Option<u64> {
        Some(self.end?.saturating_sub(self.start))
    }

    /// Reads `bytes 0-9/10` or `bytes 0-9/*`. Some servers write `bytes=` or `bytes:`.
    fn parse(text: &str) -> Option<Self> {
        let (unit, rest) = text.trim().split_once([' ', '=', ':'])?;
        let (first, rest) = rest.split_once('-')?;
        let (last, total) = rest.split_once('/')?;
        let total = if total.trim() == "*" { None } else { Some(number(total)?) };
        let (start, end) = (number(first)?, number(last)?.checked_add(1)?);
        (unit.eq_ignore_ascii_case("bytes")
            && start < end
            && total.is_none_or(|total| end <= total))
        .then_some(Self { start, end: Some(end), total })
    }
}

/// What tells one version of a file from another. It has at least one strong validator.
pub(super) struct Version {
    etag: Option<HeaderValue>,
    last_modified: Option<HeaderValue>,
    coding: Vec<u8>,
}

impl Version {
    /// The response's version, if it has a strong validator and does not refuse ranges.
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        let refuses = |units: &HeaderValue| units.as_bytes().eq_ignore_ascii_case(b"none");
        let etag = only(headers, &ETAG).filter(|etag| is_strong(etag)).cloned();
        if only(headers, &ACCEPT_RANGES).is_some_and(refuses)
            || etag.is_none() && headers.contains_key(ETAG)
        {
            return None;
        }
        // The file could have changed again within the second of its modification time.
        let time = |name| date(only(headers, name)?.to_str().ok()?);
        let age = || time(&LAST_MODIFIED).and_then(|modified| time(&DATE)?.checked_sub(modified));
        let last_modified = only(headers, &LAST_MODIFIED)
            .filter(|_| age() >= Some(Duration::from_secs(1)))
            .cloned();
        (etag.is_some() || last_modified.is_some()).then(|| Self {
            etag,
            last_modified,
            coding: coding(headers),
        })
    }

    /// The version that a [`validator`](Self::validator) stands for, with no content coding.
    pub(super) fn named(validator: &HeaderValue) -> Option<Self> {
        let is_date = validator.to_str().ok().and_then(date).is_some();
        is_strong(validator).then(|| Self {
            etag: (!is_date).then(|| validator.clone()),
            last_modified: is_date.then(|| validator.clone()),
            coding: Vec::new(),
        })
    }

    pub(super) fn validator(&self) -> &HeaderValue {
        self.etag.as_ref().or(self.last_modified.as_ref()).expect("a version has a validator")
    }

    /// Whether the headers hold this version's validator.
    pub(super) fn is_named_by(&self, headers: &HeaderMap) -> bool {
        only(headers, if self.etag.is_some() { &ETAG } else { &LAST_MODIFIED })
            == Some(self.validator())
    }

    pub(super) fn has_another_etag(&self, headers: &HeaderMap) -> bool {
        self.etag.as_ref().is_some_and(|ours| headers.get_all(ETAG).iter().any(|etag| etag != ours))
    }

    pub(super) fn is_encoded(&self) -> bool {
        !self.coding.is_empty()
    }

    /// Turns a request's headers into those that ask for `wanted`.
    pub(super) fn ask(&self, wanted: &Span, headers: &mut HeaderMap) -> Result<(), &'static str> {
        let range = match wanted.end {
            None if wanted.start == 0 => return Ok(_ = headers.remove(RANGE)),
            None => format!("bytes={}-", wanted.start),
            Some(end) => format!("bytes={}-{}", wanted.start, end - 1),
        };
        let range = range.try_into().expect("digits make a header value");
        let full = |_| "the request has no room for a Range header";
        headers.try_insert(RANGE, range).map_err(full)?;
        headers.try_insert(IF_RANGE, self.validator().clone()).map(drop).map_err(full)
    }

    /// Checks that an answer holds the first of the `wanted` bytes, of this version. Gives what it
    /// holds, which may start earlier, or what is wrong with it.
    pub(super) fn check(
        &self,
        wanted: &Span,
        status: StatusCode,
        headers: &HeaderMap,
        exact: Option<u64>,
    ) -> Result<Span, String> {
        let partial = status == StatusCode::PARTIAL_CONTENT;
        if !partial && status != StatusCode::OK {
            return Err(format!("the server answered {status}"));
        }
        let same = |name, ours: &Option<HeaderValue>| {
            let ours = ours.as_ref().filter(|_| headers.contains_key(&name))?;
            Some(only(headers, &name) == Some(ours))
        };
        // After If-Range, a 206 must repeat an ETag, but may leave out Last-Modified and the coding.
        let same_version = same(ETAG, &self.etag)
            .or_else(|| same(LAST_MODIFIED, &self.last_modified))
            .or((partial && self.etag.is_none()).then_some(true));
        let same_coding =
            coding(headers) == self.coding || partial && !headers.contains_key(CONTENT_ENCODING);
        let multipart = headers.get(CONTENT_TYPE).is_some_and(|value| {
            value.as_bytes().to_ascii_lowercase().starts_with(b"multipart/byteranges")
        });
        let problem = match (same_version, Span::of(status, headers, exact)) {
            (Some(false), _) => "the file changed on the server",
            (None, _) => "the server's reply has no ETag or Last-Modified to show its version",
            _ if partial && multipart => "the server sent a multipart reply",
            (_, None) => "the server's Content-Range is missing or invalid",
            _ if !same_coding => "the content coding changed",
            (_, Some(part)) if part.total.zip(wanted.total).is_some_and(|(a, b)| a != b) => {
                "the file's length changed on the server"
            }
            (_, Some(part))
                if part.start > wanted.start || part.end.is_some_and(|end| end <= wanted.start) =>
            {
                "the server sent another range than was asked for"
            }
            (_, Some(part)) => return Ok(part),
        };
        Err(problem.to_owned())
    }
}

/// The length that a 416 gives, as in `bytes */10`.
pub(super) fn unsatisfied_length(headers: &HeaderMap) -> Option<u64> {
    number(only(headers, &CONTENT_RANGE)?.to_str().ok()?.split_once("*/")?.1)
}

pub(super) fn declared_length(headers: &HeaderMap) -> Option<u64> {
    let length =
        only(headers, &CONTENT_LENGTH).filter(|_| !headers.contains_key(TRANSFER_ENCODING));
    number(length?.to_str().ok()?)
}

fn is_strong(validator: &HeaderValue) -> bool {
    !matches!(validator.as_bytes(), [] | [b'W' | b'w', b'/', ..])
}

/// A header's value, unless it is repeated with another.
fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    let mut values = headers.get_all(name).into_iter();
    values.next().filter(|&first| values.all(|value| value == first))
}

fn coding(headers: &HeaderMap) -> Vec<u8> {
    let values =
        headers.get_all(CONTENT_ENCODING).iter().map(|value| value.as_bytes().to_ascii_lowercase());
    values.filter(|value| value != b"identity").flatten().collect()
}

fn number(text: &str) -> Option<u64> {
    Some(text.trim()).filter(|text| !text.starts_with('+'))?.parse().ok()
}
