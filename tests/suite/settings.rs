//! Settings as data, and as files.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn only_the_given_settings_are_applied() {
    let settings =
        RetrySettings { retries: Some(2), base_delay: Some(ms(50)), ..Default::default() };
    let server = mock([status(503)]);
    server.via(steady().max_delay(ms(70)).settings(settings), get()).await.unwrap_err();
    assert_eq!(server.times(), [0, 50, 120]);

    let (server, off) = (
        mock([status(503)]),
        RetrySettings { return_last_response: Some(false), ..Default::default() },
    );
    server.via(steady().return_last_response().settings(off), get()).await.unwrap_err();
}

#[cfg(feature = "serde")]
mod files {
    use super::*;

    /// Users keep files like this one, so it must always open, and mean the same.
    const EVERY_KEY: &str = include_str!("every-setting.toml");

    fn every_setting() -> RetrySettings {
        RetrySettings {
            retries: Some(5),
            attempt_timeout: Some(ms(1500)),
            deadline: Some(Duration::MAX),
            base_delay: Some(ms(250)),
            max_delay: Some(secs(120)),
            jitter: Some(Jitter::Equal),
            jitter_seed: Some(7),
            retry_after: Some(RetryAfter::Strict),
            unsafe_methods: Some(UnsafeMethods::WhenRefused),
            generate_idempotency_keys: Some(true),
            redirects_disabled: Some(true),
            replay_limit: Some(65_536),
            passes: Some(2),
            patience: Some(secs(30)),
            no_budget: Some(true),
            throttle: Some(true),
            circuit_breaker: Some(true),
            return_last_response: Some(true),
            record_stats: Some(true),
            record_metrics: Some(false),
        }
    }

    #[test]
    fn a_file_with_every_key_does_what_the_setters_do() {
        let settings: RetrySettings = toml::from_str(EVERY_KEY).unwrap();
        assert_eq!(settings, every_setting());
        let by_hand = RetryLayer::default()
            .retries(5)
            .attempt_timeout(ms(1500))
            .deadline(None)
            .base_delay(ms(250))
            .max_delay(secs(120))
            .jitter(Jitter::Equal)
            .retry_after(RetryAfter::Strict)
            .generate_idempotency_keys()
            .unsafe_methods(UnsafeMethods::WhenRefused)
            .replay_limit(65_536)
            .budget(Budget::default().passes(2).patience(secs(30)))
            .no_budget()
            .throttle()
            .circuit_breaker()
            .return_last_response()
            .record_stats();
        let from_file =
            RetryLayer::default().settings(RetrySettings { redirects_disabled: None, ..settings });
        assert_eq!(format!("{from_file:?}"), format!("{by_hand:?}"));
    }

    #[test]
    fn what_it_writes_it_reads_back() {
        let extreme = RetrySettings {
            retries: Some(u32::MAX),
            jitter_seed: Some(u64::MAX),
            replay_limit: Some(usize::MAX),
            base_delay: Some(Duration::MAX),
            patience: Some(Duration::ZERO),
            deadline: Some(Duration::new(90_061, 1_001_001)),
            ..Default::default()
        };
        for settings in [every_setting(), extreme, RetrySettings::default()] {
            assert_eq!(
                toml::from_str::<RetrySettings>(&toml::to_string(&settings).unwrap()).unwrap(),
                settings
            );
            assert_eq!(
                serde_json::from_value::<RetrySettings>(serde_json::to_value(&settings).unwrap())
                    .unwrap(),
                settings
            );
        }
    }

    #[test]
    fn the_environment_has_only_strings() {
        let table: toml::Table = EVERY_KEY.parse().unwrap();
        let variables = table.iter().map(|(key, value)| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            (format!("RETRY_{}", key.to_uppercase()), format!("{} ", text.to_uppercase()))
        });
        let environment =
            config::Environment::with_prefix("RETRY").source(Some(variables.collect()));
        let config = config::Config::builder().add_source(environment).build().unwrap();
        assert_eq!(config.try_deserialize::<RetrySettings>().unwrap(), every_setting());
    }

    #[test]
    fn an_error_names_its_key() {
        for (key, value) in [
            ("retrys", "3"),
            ("retries", "-1"),
            ("retries", "4294967296"),
            ("retries", "1.5"),
            ("retries", "[3]"),
            ("deadline", "30"),
            ("deadline", "\"30\""),
            ("deadline", "\"-5s\""),
            ("deadline", "\"5s ago\""),
            ("patience", "\"none\""),
            ("jitter", "\"some\""),
            ("throttle", "\"maybe\""),
        ] {
            let from_json =
                serde_json::from_str::<RetrySettings>(&format!("{{\"{key}\": {value}}}"));
            let from_toml = toml::from_str::<RetrySettings>(&format!("{key} = {value}"));
            for message in
                [from_json.unwrap_err().to_string(), from_toml.unwrap_err().message().to_owned()]
            {
                assert!(message.contains(&format!("`{key}`")), "{message}");
            }
        }
        assert_eq!(
            serde_json::from_str::<RetrySettings>(
                r#"{"deadline": null, "retries": "", "jitter": " "}"#
            )
            .unwrap(),
            RetrySettings::default()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn generated_keys_make_a_post_safe_to_repeat() {
    let settings = RetrySettings { generate_idempotency_keys: Some(true), ..Default::default() };
    let server = mock([status(503), status(200)]);
    server.via(steady().settings(settings), post()).await.unwrap();
    let keys = server.headers("idempotency-key");
    assert!(keys.len() == 2 && keys[0] == keys[1] && !keys[0].is_empty());
}
