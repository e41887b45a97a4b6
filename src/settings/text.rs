//! Reads and writes [`RetrySettings`] with serde.
//!
//! Every value is read through its text, since in the environment there is nothing else, and so
//! that each error can name its key in any format.

use std::{fmt, time::Duration};

use jiff::fmt::friendly::{SpanParser, SpanPrinter};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, Visitor},
    ser::SerializeMap,
};

use super::{Jitter, RetryAfter, RetrySettings, UnsafeMethods};

/// A value as a file holds it.
enum Scalar {
    Flag(bool),
    Number(i64),
    Text(String),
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
    let Text(text) =
        map.next_value().map_err(|error| Error::custom(format_args!("`{key}`: {error}")))?;
    let parse =
        |text: String| (spelling.read)(&text.trim().to_ascii_lowercase()).ok_or_else(invalid);
    // Docker passes a variable that is not set as a blank one.
    *field = text.filter(|text| !text.trim().is_empty()).map(parse).transpose()?;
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
        let given = given(self);
        let mut map = serializer.serialize_map(Some(given.len()))?;
        for (key, value) in given {
            match value {
                Scalar::Flag(flag) => map.serialize_entry(key, &flag),
                Scalar::Number(number) => map.serialize_entry(key, &number),
                Scalar::Text(text) => map.serialize_entry(key, &text),
            }?;
        }
        map.end()
    }
}

/// Any scalar as its text. A null is a setting that is not given.
struct Text(Option<String>);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

macro_rules! visit_as_text {
    ($($method:ident($kind:ty)),*) => {
        $(fn $method<E>(self, value: $kind) -> Result<Self, E> {
            Ok(Self(Some(value.to_string())))
        })*
    };
}

impl Visitor<'_> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, a number or a boolean")
    }

    visit_as_text!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_none<E>(self) -> Result<Self, E> {
        Ok(self)
    }
}
