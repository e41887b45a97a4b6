//! The first event of a stream does not depend on how the stream is split.
#![no_main]

#[path = "../../../src/buffer/events.rs"]
mod events;

use events::Scanner;

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let mut scanner = Scanner::default();
    let bytewise = (0..=stream.len()).find_map(|len| scanner.scan(&stream[..len]));
    assert_eq!(bytewise, Scanner::default().scan(stream));
});
