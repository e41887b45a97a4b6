//! Reads and writes [`RetrySettings`] with serde.
//!
//! Every value is read through its text, since in the environment there is nothing else, and so
//! that each error can name its key in any format.

use std::{fmt, time::Duration};

use jiff::fmt::friendly::{SpanParser, SpanPrinter};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, Visitor},
};

use super::{Jitter, RetryAfter, RetrySettings, UnsafeMethods};

/// A value as a file holds it.
#[derive(Deserialize, Serialize)]
#[serde(untagged, expecting = "expected a string, a number or a boolean")]
enum Scalar {
    Flag(bool),
    Number(i64),
    Large(u64),
    Fraction(f64),
    Text(String),
}

impl Scalar {
    fn into_text(self) -> String {
        match self {
            Self::Flag(flag) => flag.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Large(number) => number.to_string(),
            Self::Fraction(number) => number.to_string(),
            Self::Text(text) => text.trim().to_ascii_lowercase(),
        }
    }
}

/// How one kind of setting is spelled.
struct Spelling<T> {
    expected: &'static str,
    read: fn(&str) -> Option<T>,
    write: fn(T) -> Scalar,
}

const FLAG: Spelling<bool> = Spelling {
    expected: "true or false",
    read: |text| match text {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    },
    write: Scalar::Flag,
};

const DURATION: Spelling<Duration> = Spelling {
    expected: r#"a duration with a unit and no sign, such as "300ms", "1.5s" or "2m""#,
    read: |text| SpanParser::new().parse_unsigned_duration(text).ok(),
    write: |duration| Scalar::Text(SpanPrinter::new().unsigned_duration_to_string(&duration)),
};

/// A duration that can be lifted. For any other, "none" could as well mean zero.
const LIMIT: Spelling<Duration> = Spelling {
    expected: r#"a duration with a unit and no sign, such as "300ms", "1.5s" or "2m", or "none""#,
    read: |text| if text == "none" { Some(Duration::MAX) } else { (DURATION.read)(text) },
    write: |limit| {
        if limit == Duration::MAX { Scalar::Text("none".into()) } else { (DURATION.write)(limit) }
    },
};

fn number<T: std::str::FromStr + TryInto<i64> + ToString + Copy>() -> Spelling<T> {
    Spelling {
        expected: "a whole number that is neither negative nor too large",
        read: |text| text.parse().ok(),
        // TOML has no larger numbers.
        write: |n| n.try_into().map_or_else(|_| Scalar::Text(n.to_string()), Scalar::Number),
    }
}

macro_rules! choice {
    ($($variant:path => $name:literal),*) => {
        Spelling {
            expected: concat!("one of:" $(, " ", $name)*),
            read: |text| match text {
                $($name => Some($variant),)*
                _ => None,
            },
            write: |value| Scalar::Text(match value { $($variant => $name,)* }.into()),
        }
    };
}

const JITTER: Spelling<Jitter> =
    choice!(Jitter::Full => "full", Jitter::Equal => "equal", Jitter::None => "none");
const RETRY_AFTER: Spelling<RetryAfter> = choice!(
    RetryAfter::Capped => "capped", RetryAfter::Strict => "strict", RetryAfter::Ignore => "ignore"
);
const UNSAFE_METHODS: Spelling<UnsafeMethods> = choice!(
    UnsafeMethods::Never => "never",
    UnsafeMethods::WhenUnprocessed => "when_unprocessed",
    UnsafeMethods::WhenRefused => "when_refused",
    UnsafeMethods::WithIdempotencyKey => "with_idempotency_key",
    UnsafeMethods::Always => "always"
);

macro_rules! keys {
    ($($key:ident: $spelling:expr,)*) => {
        const KEYS: &[&str] = &[$(stringify!($key)),*];

        fn read_value<'de, M: MapAccess<'de>>(
            settings: &mut RetrySettings,
            key: &str,
            map: &mut M,
        ) -> Result<(), M::Error> {
            match key {
                $(stringify!($key) => read(&mut settings.$key, stringify!($key), $spelling, map),)*
                _ => Err(Error::unknown_field(&key.escape_debug().to_string(), KEYS)),
            }
        }

        fn given(settings: &RetrySettings) -> Vec<(&'static str, Scalar)> {
            // With no `..`, a new field cannot be forgotten here.
            let RetrySettings { $($key),* } = *settings;
            [$($key.map(|value| (stringify!($key), ($spelling.write)(value)))),*].into_iter().flatten().collect()
        }
    };
}

keys! {
    retries: number(),
    attempt_timeout: LIMIT,
    deadline: LIMIT,
    base_delay: DURATION,
    max_delay: LIMIT,
    jitter: JITTER,
    jitter_seed: number(),
    retry_after: RETRY_AFTER,
    unsafe_methods: UNSAFE_METHODS,
    generate_idempotency_keys: FLAG,
    redirects_disabled: FLAG,
    replay_limit: number(),
    passes: number(),
    patience: DURATION,
    no_budget: FLAG,
    throttle: FLAG,
    circuit_breaker: FLAG,
    return_last_response: FLAG,
    record_stats: FLAG,
    record_metrics: FLAG,
}

fn read<'de, T, M: MapAccess<'de>>(
    field: &mut Option<T>,
    key: &'static str,
    spelling: Spelling<T>,
    map: &mut M,
) -> Result<(), M::Error> {
    if field.is_some() {
        return Err(Error::duplicate_field(key));
    }
    let invalid = || Error::custom(format_args!("`{key}` must be {}", spelling.expected));
    let value: Option<Scalar> =
        map.next_value().map_err(|error| Error::custom(format_args!("`{key}`: {error}")))?;
    // Docker passes a variable that is not set as a blank one.
    let text = value.map(Scalar::into_text).filter(|text| !text.is_empty());
    *field = text.map(|text| (spelling.read)(&text).ok_or_else(invalid)).transpose()?;
    Ok(())
}

impl<'de> Deserialize<'de> for RetrySettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Table;

        impl<'de> Visitor<'de> for Table {
            type Value = RetrySettings;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a table of retry settings")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<RetrySettings, M::Error> {
                let mut settings = RetrySettings::default();
                while let Some(key) = map.next_key::<String>()? {
                    read_value(&mut settings, &key, &mut map)?;
                }
                Ok(settings)
            }
        }

        deserializer.deserialize_map(Table)
    }
}

impl Serialize for RetrySettings {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(given(self))
    }
}
