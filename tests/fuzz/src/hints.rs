#![no_main]

#[path = "../../../src/policy/hints.rs"]
mod hints;

const NAMES: [&str; 7] = [
    "retry-after",
    "date",
    "retry-after-ms",
    "ratelimit",
    "x-ratelimit-reset",
    "x-ratelimit-remaining",
    "x-ratelimit-reset-after",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let lines = NAMES.into_iter().cycle().zip(input.split(|&byte| byte == b'\n'));
    let headers = lines
        .filter_map(|(name, value)| Some((name.parse().ok()?, value.try_into().ok()?)))
        .collect();
    let hint = hints::parse_retry_after(&headers, std::time::UNIX_EPOCH);
    assert!(hint.is_none_or(|hint| !hint.is_zero()));
    let quota = hints::parse_quota(&headers, || std::time::UNIX_EPOCH);
    assert!(quota.is_none_or(|quota| !quota.reset.is_zero()));
});
