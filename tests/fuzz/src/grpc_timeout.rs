#![no_main]

#[path = "../../../src/clients/grpc/timeout.rs"]
mod timeout;

libfuzzer_sys::fuzz_target!(|input: (u32, &[u8])| {
    let mut headers = http::HeaderMap::new();
    headers.extend(input.1.try_into().ok().map(|value| ("grpc-timeout".parse().ok(), value)));
    let Some(whole) = timeout::of(&headers) else { return };
    let left = whole.saturating_sub(std::time::Duration::from_nanos(input.0.into()));
    headers.clear();
    timeout::tell(&mut headers, left);
    let written = timeout::of(&headers).unwrap();
    assert!(written <= left && left - written <= left / 10_000);
});
