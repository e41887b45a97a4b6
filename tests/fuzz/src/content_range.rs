#![no_main]

#[path = "../../../src/resume/range.rs"]
mod range;
#[path = "../../../src/policy"]
mod policy {
    pub(crate) mod hints;
}

use http::{HeaderMap, StatusCode};
use range::{Span, Version};

const NAMES: [&str; 6] =
    ["content-range", "etag", "content-length", "last-modified", "date", "content-encoding"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let lines = NAMES
        .into_iter()
        .cycle()
        .zip(input.split(|&byte| byte == b'\n'))
        .filter(|(_, value)| !value.is_empty());
    let headers = lines
        .filter_map(|(name, value)| Some((name.parse().ok()?, value.try_into().ok()?)))
        .collect();
    let Some(span) = Span::of(StatusCode::PARTIAL_CONTENT, &headers, None) else { return };
    assert!(Some(span.start) < span.end && span.total.is_none_or(|total| span.end <= Some(total)));
    range::unsatisfied_length(&headers);
    if let Some(version) = Version::of(&headers) {
        version.ask(&span, &mut HeaderMap::new()).unwrap();
        // A part fits the request for itself, and so does the validator that a user stores.
        assert_eq!(version.check(&span, StatusCode::PARTIAL_CONTENT, &headers, None), Ok(span));
        assert!(Version::named(version.validator()).is_some());
    }
});
