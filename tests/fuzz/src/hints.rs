#![no_main]

#[path = "../../../src/retry_after.rs"]
mod retry_after;

const NAMES: [&str; 6] = [
    "retry-after",
    "date",
    "retry-after-ms",
    "ratelimit",
    "x-ratelimit-reset",
    "x-ratelimit-remaining",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let lines = NAMES.into_iter().cycle().zip(input.split(|&byte| byte == b'\n'));
    let headers = lines
        .filter_map(|(name, value)| Some((name.parse().ok()?, value.try_into().ok()?)))
        .collect();
    let hint = retry_after::parse_retry_after(&headers, std::time::UNIX_EPOCH);
    assert!(hint.is_none_or(|hint| !hint.is_zero()));
});
