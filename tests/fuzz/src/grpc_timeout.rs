#![no_main]

#[path = "../../../src/clients/grpc/timeout.rs"]
mod timeout;

libfuzzer_sys::fuzz_target!(|input: (u32, &[u8])| {
    let Some(whole) = input.1.try_into().ok().and_then(|value| timeout::parse(&value)) else {
        return;
    };
    let left = whole.saturating_sub(std::time::Duration::from_nanos(input.0.into()));
    let written = timeout::parse(&timeout::format(left).unwrap()).unwrap();
    assert!(written <= left && left - written <= left / 10_000);
});
