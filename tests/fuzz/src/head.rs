#![no_main]

#[macro_use]
#[allow(unused_macros)]
#[path = "../../../src/macros.rs"]
mod macros;
#[path = "../../../src/replay/head.rs"]
mod head;

use http::{HeaderMap, HeaderName, HeaderValue, Request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut lines = input.split(|&byte| byte == b'\n');
    let Some(mut request) = lines.next().and_then(|uri| Request::get(uri).body(()).ok()) else {
        return;
    };
    while let (Some(name), Some(value)) = (lines.next(), lines.next()) {
        if let (Ok(name), Ok(mut value)) =
            (HeaderName::from_bytes(name), HeaderValue::from_bytes(value))
        {
            value.set_sensitive(value.len() % 2 == 1);
            request.headers_mut().append(name, value);
        }
    }
    let head = head::RequestHead::of(&request);
    let listed = |map: &HeaderMap| {
        map.iter().map(|(n, v)| (n.clone(), v.clone(), v.is_sensitive())).collect::<Vec<_>>()
    };
    let mut visited = 0;
    head.each_header(|_, _| visited += 1);
    assert_eq!(visited, request.headers().len());
    let parts = head.to_parts();
    assert_eq!((parts.uri.to_string(), &parts.uri), (request.uri().to_string(), request.uri()));
    assert!(
        listed(&parts.headers) == listed(request.headers()) && head.headers() == request.headers()
    );
});
