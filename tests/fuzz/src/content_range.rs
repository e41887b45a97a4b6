#![no_main]

#[path = "../../../src/resume/range.rs"]
mod range;
#[path = "../../../src/retry_after.rs"]
mod retry_after;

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
    assert!(span.bytes.start < span.bytes.end && span.bytes.end <= span.total);
    if let Some(version) = Version::of(&headers) {
        version.ask(&span, &mut HeaderMap::new());
        // A part fits the request for itself.
        assert_eq!(
            version.check(&span, StatusCode::PARTIAL_CONTENT, &headers, None),
            Ok(span.bytes.end)
        );
    }
});
