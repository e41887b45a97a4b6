//! A download gives the exact file or an error, and nothing else.

use crate::support::*;

const FILE: &str = "0123456789";
const V1: &str = "\"v1\"";

fn file(pieces: impl Into<Vec<Piece>>) -> Step {
    status(200).header("content-length", "10").body(pieces)
}

/// A 200 that is cut after four bytes.
fn cut() -> Step {
    file([data("0123"), CUT]).header("etag", V1)
}

fn bare_part(range: &str, pieces: impl Into<Vec<Piece>>) -> Step {
    status(206).header("content-range", range).body(pieces)
}

fn part(range: &str, pieces: impl Into<Vec<Piece>>) -> Step {
    bare_part(range, pieces).header("etag", V1)
}

fn rest() -> Step {
    part("bytes 4-9/10", [data("456789")])
}

async fn download(server: &Mock, request: Request<Body>) -> Result<Bytes, String> {
    let response = ResumeLayer::default().layer(server.clone()).oneshot(request).await.unwrap();
    Ok(response.into_body().collect().await.map_err(|error| error.to_string())?.to_bytes())
}

#[tokio::test(start_paused = true)]
async fn cuts_stalls_and_short_parts_make_one_unbroken_body() {
    let short = part("bytes 6-7/10", [data("67"), Piece::Trailers(checksum())]);
    let server = mock([
        cut(),
        part("bytes 4-9/10", [data("45"), STALL]),
        short,
        part("Bytes=8-9/10", [data("89"), CUT]),
    ]);
    let offsets = Log::new();
    let log = offsets.clone();
    let layer = ResumeLayer::default().on_resume(move |offset, _| _ = log.push(offset));
    let mut body = layer
        .layer(server.clone())
        .oneshot(with_header(get(), "x-key", "k"))
        .await
        .unwrap()
        .into_body();
    assert_eq!(body.size_hint().exact(), Some(10));
    assert_eq!(
        Read::all(&mut body).await,
        Read { bytes: FILE.into(), trailers: None, clean_end: true }
    );
    assert_eq!(
        (body.resumes(), offsets.take(), server.times()),
        (3, vec![4, 6, 8], vec![0, 0, 30_000, 30_000])
    );
    assert_eq!(server.headers("range"), ["", "bytes=4-9", "bytes=6-9", "bytes=8-9"]);
    assert_eq!(
        (server.headers("if-range")[3].as_str(), server.headers("x-key")[3].as_str()),
        (V1, "k")
    );
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_does_not_fit_ends_the_body_and_names_the_cause() {
    let tail = [data("456789")];
    for (reply, cause) in [
        (file([data(FILE)]), "no ETag"),
        (file([data(FILE)]).header("etag", V1).header("content-encoding", "br"), "content coding"),
        (file([data(FILE)]).header("etag", "\"v2\""), "file changed"),
        (bare_part("bytes 4-9/10", tail.clone()).header("etag", "\"v2\""), "file changed"),
        (bare_part("bytes 4-9/10", tail.clone()), "no ETag"),
        (status(416), "416"),
        (status(404), "404"),
        (
            status(206)
                .header("etag", V1)
                .header("content-type", "Multipart/Byteranges; boundary=x"),
            "multipart",
        ),
        (rest().header("content-encoding", "gzip"), "content coding"),
        (rest().header("content-length", "10"), "Content-Range"),
        (rest().header("content-range", "bytes 0-5/10"), "Content-Range"),
        (part("bytes 4-9/11", tail.clone()), "length changed"),
        (part("bytes 0-3/10", [data("0123")]), "another range"),
        (part("bytes 5-9/10", tail.clone()), "another range"),
        (part("bytes 4-8/10", tail.clone()), "more bytes"),
        (part("bytes 4-9/10", [data("456789"), data("x")]), "more bytes"),
    ] {
        let server = mock([cut(), reply]);
        let error = download(&server, get()).await.unwrap_err();
        assert!(error.contains(cause) && server.sent() == 2, "{cause}: {error}");
    }
    for range in [
        "bytes */10",
        "bytes 4-3/10",
        "bytes 4-10/10",
        "items 4-9/10",
        "bytes +4-9/10",
        "bytes 4-18446744073709551615/0",
    ] {
        assert!(
            download(&mock([cut(), part(range, tail.clone())]), get())
                .await
                .unwrap_err()
                .contains("Content-Range"),
            "{range}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_strong_validator_the_body_keeps_its_own_error() {
    let (broken, modified) = (|| file([data("0123"), CUT]), "Mon, 02 Mar 2026 12:00:00 GMT");
    let dated = |date| broken().header("last-modified", modified).header("date", date);
    let later = "Mon, 02 Mar 2026 12:00:01 GMT";
    let marked = with(get(), RetryOptions::new().safe_to_repeat(false));
    let firsts = [
        broken(),
        dated(modified),
        dated(later).header("etag", "W/\"v1\""),
        cut().header("accept-ranges", "none"),
    ];
    for (first, request) in
        firsts.map(|first| (first, get())).into_iter().chain([(cut(), post()), (cut(), marked)])
    {
        let server = mock([first, rest()]);
        assert_eq!(
            (download(&server, request).await, server.sent()),
            (Err("the source broke".into()), 1)
        );
    }
    assert!(
        download(&mock([file([data("0123"), STALL])]), get())
            .await
            .unwrap_err()
            .contains("nothing for 120s")
    );
    assert!(
        download(&mock([file([data("0123")])]), get()).await.unwrap_err().contains("ended before")
    );

    let server = mock([
        dated(later),
        bare_part("bytes 4-9/10", [data("456789")]).header("content-encoding", "identity"),
    ]);
    assert_eq!(download(&server, get()).await.unwrap(), FILE);
    assert_eq!(server.headers("if-range")[1], modified);
}

#[tokio::test(start_paused = true)]
async fn an_uncut_body_keeps_its_trailers_and_a_failed_one_stays_failed() {
    let layer = ResumeLayer::default();
    let whole = mock([file([data(FILE), Piece::Trailers(checksum())]).header("etag", V1)]);
    assert_eq!(
        Read::all(layer.layer(whole).oneshot(get()).await.unwrap().into_body()).await.trailers,
        Some(checksum())
    );
    let mut body =
        layer.layer(mock([cut(), status(416)])).oneshot(get()).await.unwrap().into_body();
    assert!(!Read::all(&mut body).await.clean_end && !Read::all(&mut body).await.clean_end);
}

#[tokio::test(start_paused = true)]
async fn the_callers_own_range_is_respected() {
    let first = part("bytes 2-7/10", [data("23"), CUT]);
    let server = mock([first.clone(), part("bytes 4-7/10", [data("4567")])]);
    assert_eq!(
        download(&server, with_header(get(), "range", "bytes=2-7")).await.unwrap(),
        "234567"
    );
    assert_eq!(server.headers("range"), ["bytes=2-7", "bytes=4-7"]);
    let generous = mock([first, rest()]);
    assert_eq!(
        download(&generous, with_header(get(), "range", "bytes=2-7")).await.unwrap(),
        "234567"
    );
}

#[tokio::test(start_paused = true)]
async fn every_reply_that_provably_holds_the_missing_bytes_is_taken() {
    let zipped = |step: Step| step.header("content-encoding", "gzip");
    let modified = |step: Step| {
        step.header("last-modified", "Mon, 02 Mar 2026 12:00:00 GMT")
            .header("date", "Mon, 02 Mar 2026 13:00:00 GMT")
    };
    for (first, reply) in [
        (cut(), part("bytes 1-9/10", [data("12"), data("3456789")])),
        (cut(), part("bytes 4-9/*", [data("456789")])),
        (cut(), file([data(FILE)]).header("etag", V1)),
        (cut(), status(200).header("etag", V1).body([data(FILE)])),
        (zipped(cut()), rest()),
        (modified(cut()), modified(bare_part("bytes 4-9/10", [data("456789")]))),
    ] {
        assert_eq!(download(&mock([first, reply]), get()).await.unwrap(), FILE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_of_unknown_length_is_joined_only_where_the_bytes_match() {
    let whole = pattern(300);
    let first = || status(200).header("etag", V1).body([data(whole.slice(..100)), CUT]);
    let tail = |total: &str| {
        part(&format!("bytes 36-299/{total}"), [data(whole.slice(36..50)), data(whole.slice(50..))])
    };
    for (script, ranges) in [
        (vec![tail("300")], vec!["", "bytes=36-"]),
        (
            vec![tail("*"), status(416).header("content-range", "bytes */300")],
            vec!["", "bytes=36-", "bytes=300-"],
        ),
        (vec![status(200).header("etag", V1).body([data(whole.clone())])], vec!["", "bytes=36-"]),
    ] {
        let server = mock([first()].into_iter().chain(script));
        assert_eq!(download(&server, get()).await.unwrap(), whole);
        assert_eq!(server.headers("range"), ranges);
    }
    for (reply, cause) in [
        (part("bytes 36-299/300", [data(whole.slice(..264))]), "bytes differ"),
        (part("bytes 36-59/60", [data(whole.slice(36..60))]), "length"),
        (status(200).header("etag", V1).body([data(whole.slice(..90))]), "shorter"),
        (status(416), "416"),
    ] {
        let error = download(&mock([first(), reply]), get()).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_keeps_asking_until_its_patience_is_over_and_a_new_byte_renews_that() {
    let empty = part("bytes 4-9/10", [data(""), CUT]);
    for (failure, below) in [reset(), status(503), empty, hang(), part("bytes 4-9/10", [STALL])]
        .into_iter()
        .flat_map(|step| [(step.clone(), 0), (step, 1)])
    {
        let server = mock([cut(), failure]);
        let error = match below {
            0 => download(&server, get()).await.unwrap_err(),
            _ => {
                let response = ResumeLayer::default()
                    .layer(steady().layer(server.clone()))
                    .oneshot(get())
                    .await;
                response.unwrap().into_body().collect().await.unwrap_err().to_string()
            }
        };
        assert!(error.contains("no new byte within its `patience`"), "{error}");
        assert!(
            (secs(115)..=secs(120)).contains(&server.elapsed()) && server.sent() < 70,
            "{:?} {}",
            server.elapsed(),
            server.sent()
        );
    }
    let byte = |n: usize| part(&format!("bytes {n}-9/10"), [data(&FILE[n..=n]), CUT]);
    let server =
        mock([cut()].into_iter().chain(
            (4..10).flat_map(|n| [reset(), status(429).header("retry-after", "50"), byte(n)]),
        ));
    let response =
        ResumeLayer::default().layer(steady().layer(server.clone())).oneshot(get()).await;
    assert_eq!(text(response.unwrap().into_body()).await, FILE);
    assert!((secs(300)..secs(335)).contains(&server.elapsed()));

    let response =
        ResumeLayer::default().patience(secs(1)).layer(mock([cut(), reset()])).oneshot(get()).await;
    let (body, started) = (response.unwrap().into_body(), Instant::now());
    assert!(!Read::all(body).await.clean_end && started.elapsed() <= secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_gives_a_byte_at_a_time_is_not_hammered() {
    let (requests, file) = (Log::new(), pattern(50_000));
    let log = requests.clone();
    let server = service_fn(move |request: Request<Body>| {
        log.push(());
        ranged(&file, request.headers(), 1, |_| 50_000).header("etag", V1).run()
    });
    let body = ResumeLayer::default().layer(server).oneshot(get()).await.unwrap().into_body();
    tokio::time::timeout(secs(60), body.collect()).await.unwrap_err();
    assert!((10..50).contains(&requests.len()), "{}", requests.len());
}

#[tokio::test(start_paused = true)]
async fn the_request_for_the_rest_is_a_retry_of_the_layer_below() {
    let (server, seen) = (mock([cut(), status(401), rest()]), Log::new());
    let log = seen.clone();
    let retry = steady()
        .return_last_response()
        .retry_if(|attempt| attempt.status() == Some(StatusCode::UNAUTHORIZED))
        .on_give_up(|_, _| panic!("the download goes on"))
        .prepare_retry(move |mut head, previous| {
            head.headers
                .append("signature", log.push((previous.number(), previous.to_string())).into());
            async { Ok(head) }
        });
    let response = ResumeLayer::default().layer(retry.layer(server.clone())).oneshot(get()).await;
    assert_eq!(text(response.unwrap().into_body()).await, FILE);
    assert_eq!(server.headers("signature"), ["", "0", "1"]);
    assert_eq!(
        seen.take(),
        [(1, "connection reset".to_owned()), (2, "401 Unauthorized".to_owned())]
    );
    assert_eq!(
        server.seen.map(|seen| seen.head.extensions.get().copied())[2],
        Some(ResendCount(2))
    );
}

fn link(url: &str) -> Step {
    status(302).header("location", url)
}

async fn follow(server: &Mock, request: Request<Body>) -> Response<ResumeBody<Body>> {
    let follower = tower_http::follow_redirect::FollowRedirectLayer::new();
    let client = ResumeLayer::default().layer(follower.layer(steady().layer(server.clone())));
    client.oneshot(request).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn above_the_redirect_follower_it_gets_a_fresh_link() {
    let server =
        mock([link("http://cdn.test/f?old"), cut(), link("http://cdn.test/f?new"), rest()]);
    assert_eq!(text(follow(&server, get()).await.into_body()).await, FILE);
    assert_eq!(server.seen.map(|seen| seen.head.uri.to_string())[3], "http://cdn.test/f?new");
    assert_eq!(server.headers("range")[3], "bytes=4-9");
}

#[tokio::test(start_paused = true)]
async fn a_redirect_to_another_url_is_joined_only_if_its_name_and_an_overlap_match() {
    for (second, bytes, expected) in [
        ("/v2.img", FILE, Err("another file")),
        ("/v2/v1.img", "0x23456789", Err("bytes differ")),
        ("http://mirror.test/v1.img", "0x23456789", Err("bytes differ")),
        ("http://mirror.test/pub/v1.img", FILE, Ok(FILE)),
    ] {
        let whole = part("bytes 0-9/10", [data(bytes)]);
        let server = mock([link("/v1.img"), cut(), link(second), rest(), link(second), whole]);
        match (follow(&server, get()).await.into_body().collect().await, expected) {
            (Ok(body), Ok(expected)) => assert_eq!(body.to_bytes(), expected),
            (Err(error), Err(cause)) => assert!(error.to_string().contains(cause), "{error}"),
            (result, _) => panic!("{second}: {result:?}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn held_bytes_are_gone_on_from_only_at_the_url_that_gave_them() {
    let first = follow(&mock([link("/v1.img?a"), cut()]), get()).await;
    let held = ResumeFrom::new(4, ResumeFrom::validator(first.headers()).unwrap());
    let whole = || file([data(FILE)]).header("etag", V1);
    for (script, code) in [
        (vec![link("/v1.img?b"), rest()], 206),
        (vec![link("/v2.img"), rest(), link("/v2.img"), whole()], 200),
        (vec![rest(), whole()], 200),
    ] {
        let server = mock(script);
        assert_eq!(follow(&server, with(get(), held.clone())).await.status(), code);
        assert_eq!(server.headers("if-range")[0], V1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_only_paused_still_finishes_if_its_rest_cannot_be_had() {
    let paused =
        || file([data("0123"), Piece::Pause(secs(100)), data("456789")]).header("etag", V1);
    for reply in [status(403), paused(), hang()] {
        let server = mock([paused(), reply]);
        assert_eq!(
            (download(&server, get()).await.unwrap(), server.elapsed()),
            (FILE.into(), secs(100))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_room_for_a_range_is_an_error() {
    let mut request = get();
    for n in 0..1 << 15 {
        let name = http::HeaderName::try_from(format!("x-{n}")).unwrap();
        request.headers_mut().try_insert(name, 0.into()).ok();
    }
    assert!(download(&mock([cut(), rest()]), request).await.unwrap_err().contains("no room"));
}

#[tokio::test(start_paused = true)]
async fn it_goes_on_from_bytes_that_the_caller_holds_or_starts_over() {
    let whole = || file([data(FILE)]).header("etag", "\"v2\"");
    let first = mock([cut()]).oneshot(get()).await.unwrap();
    let held = ResumeFrom::new(4, ResumeFrom::validator(first.headers()).unwrap());
    for (script, code, expected) in [
        (vec![rest()], 206, "456789"),
        (
            vec![part("bytes 2-5/10", [data("2345")]), part("bytes 6-9/10", [data("6789")])],
            206,
            "456789",
        ),
        (vec![whole()], 200, FILE),
        (vec![status(416), whole()], 200, FILE),
        (vec![rest().header("content-encoding", "gzip"), whole()], 200, FILE),
        (
            vec![bare_part("bytes 4-9/10", [data("xxxxxx")]).header("etag", "\"v2\""), whole()],
            200,
            FILE,
        ),
    ] {
        let server = mock(script);
        let response = ResumeLayer::default()
            .layer(server.clone())
            .oneshot(with(get(), held.clone()))
            .await
            .unwrap();
        assert_eq!(
            (response.status().as_u16(), &response.headers()["content-length"]),
            (code, &expected.len().into())
        );
        assert_eq!(text(response.into_body()).await, expected);
        assert_eq!(
            (&server.headers("range")[0][..], &server.headers("if-range")[0][..]),
            ("bytes=4-", V1)
        );
    }
    for unusable in
        [cut().header("content-encoding", "gzip"), status(200).header("etag", V1), file([])]
    {
        assert_eq!(ResumeFrom::validator(unusable.run().await.unwrap().headers()), None);
    }
}

#[tokio::test(start_paused = true)]
async fn time_that_the_caller_spends_not_reading_is_not_a_stall() {
    let server =
        mock([file([data("01234"), Piece::Pause(secs(4)), data("56789")]).header("etag", V1)]);
    let client = ServiceBuilder::new()
        .layer(ResumeLayer::default().stall_timeout(secs(5)))
        .concurrency_limit(1)
        .service(server.clone());
    let mut body = client.clone().oneshot(get()).await.unwrap().into_body();
    body.frame().await;
    sleep(secs(3600)).await;
    // An unread body holds no permit either.
    client.oneshot(get()).await.unwrap();
    assert_eq!((text(body).await.as_str(), server.sent()), ("56789", 2));
}

/// Serves `Range` requests for `file`, cut after `most` bytes.
pub fn ranged(
    file: &Bytes,
    headers: &HeaderMap,
    most: usize,
    end: impl FnOnce(usize) -> usize,
) -> Step {
    let asked = headers
        .get("range")
        .map(|range| range.to_str().unwrap()[6..].split('-').next().unwrap().parse().unwrap());
    let (step, bytes) = match asked.map(|start| (start, end(start))) {
        None => (status(200), file.clone()),
        Some((start, end)) => (
            status(206)
                .header("content-range", &format!("bytes {start}-{}/{}", end - 1, file.len())),
            file.slice(start..end),
        ),
    };
    let step = step.header("content-length", &bytes.len().to_string());
    if bytes.len() > most {
        step.body([data(bytes.slice(..most)), Piece::Pause(ms(5)), CUT])
    } else {
        step.body([data(bytes)])
    }
}

#[tokio::test]
async fn real_connections_are_resumed() {
    for version in BOTH {
        let file = pattern(500_000);
        let server = serve(move |_, request| {
            ranged(&file, request.headers(), 60_000, |_| 500_000).header("etag", V1).run()
        });
        let response = ResumeLayer::default()
            .layer(quick().layer(client(version)))
            .oneshot(server.get())
            .await
            .unwrap();
        let mut body = response.into_body();
        assert!(Read::all(&mut body).await.bytes == pattern(500_000) && body.resumes() >= 8);
    }
}

#[tokio::test(start_paused = true)]
async fn random_cuts_and_answers_give_the_exact_file_or_an_error() {
    let mut whole = 0;
    for seed in cases(3000) {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (len, honest) = (rng.random_range(1..300), seed % 2 == 0);
        let (original, replaced) = (pattern(len), pattern(len + 1).slice(1..));
        let (rng, expected) = (Arc::new(Mutex::new(rng)), original.clone());
        let server = service_fn(move |request: Request<Body>| {
            let (mut rng, headers) = (rng.lock().unwrap(), request.headers());
            let fault =
                if honest || !headers.contains_key("range") { 99 } else { rng.random_range(0..20) };
            let (most, shorter) =
                (rng.random_range(honest.into()..len + 2), rng.random_range(1..2 * len + 1));
            let end = |start: usize| (start + shorter).min(len);
            let from_the_start =
                HeaderMap::from_iter([(http::header::RANGE, "bytes=0-".parse().unwrap())]);
            match fault {
                0 => ranged(&replaced, headers, most, end).header("etag", "\"v2\""),
                1 => ranged(&replaced, headers, most, end),
                2 => ranged(&replaced, headers, most, end)
                    .header("etag", V1)
                    .header("content-encoding", "br"),
                3 => ranged(&original, &HeaderMap::new(), most, end).header("etag", V1),
                4 => ranged(&original, &from_the_start, most, end).header("etag", V1),
                5 => ranged(&original, headers, most, end).header("etag", V1).body([]),
                6..11 => {
                    [status(416), status(503), status(304), reset(), hang()][fault - 6].clone()
                }
                _ => ranged(&original, headers, most, end).header("etag", V1),
            }
            .run()
        });
        let read = Read::all(
            ResumeLayer::default().layer(server).oneshot(get()).await.unwrap().into_body(),
        )
        .await;
        assert!(
            expected.starts_with(&read.bytes) && read.clean_end == (read.bytes == expected),
            "seed {seed}"
        );
        assert!(read.clean_end || !honest, "seed {seed}");
        whole += usize::from(read.clean_end && !honest);
    }
    assert!(whole as u64 > cases(3000).end / 30, "faulty servers are survived too");
}

#[tokio::test(start_paused = true)]
async fn a_body_that_may_have_been_decoded_has_every_join_checked() {
    let (decoded, coded) = (pattern(300), pattern(400).slice(200..));
    let whole = |cut_at| status(200).header("etag", V1).body([data(decoded.slice(..cut_at)), CUT]);
    let too_far = |etag| status(416).header("content-range", "bytes */150").header("etag", etag);
    let open_ended = part("bytes 36-149/*", [data(decoded.slice(36..150))]);
    for script in [
        [whole(0), whole(150), part("bytes 86-199/200", [data(coded.slice(86..))])],
        [whole(0), whole(150), too_far(V1)],
        [whole(100), open_ended.clone(), too_far("\"v2\"")],
        [whole(100), open_ended, status(416)],
    ] {
        assert!(download(&mock(script), get()).await.unwrap_err().starts_with("cannot resume"));
    }
}

#[tokio::test(start_paused = true)]
async fn the_answer_to_a_post_may_be_silent_for_ten_minutes() {
    let server = mock([file([data("0123"), Piece::Pause(secs(590)), data("456789")])]);
    assert_eq!(download(&server, post()).await.unwrap(), FILE);
}

#[tokio::test(start_paused = true)]
async fn requests_for_the_rest_keep_to_the_budget() {
    let layer = steady().budget(Budget::default().passes(0));
    let servers = [(); 100].map(|()| mock([cut(), refused()]));
    let downloads = servers.iter().map(async |server| {
        let client = ResumeLayer::default().layer(layer.layer(server.clone()));
        client.oneshot(get()).await.unwrap().into_body().collect().await.unwrap_err()
    });
    futures_util::future::join_all(downloads).await;
    let rests: usize = servers.iter().map(|server| server.sent() - 1).sum();
    assert!(rests < 200, "{rests}");
}

#[tokio::test(start_paused = true)]
async fn time_in_which_the_process_is_frozen_does_not_use_up_the_patience() {
    let dead = || file([data("0123"), STALL]).header("etag", V1);
    for script in [vec![dead(), rest()], vec![cut(), hang(), rest()], vec![cut(), reset(), rest()]]
    {
        let server = mock(script);
        let reader = tokio::spawn(async move { download(&server, get()).await });
        tokio::task::yield_now().await;
        tokio::time::advance(secs(600)).await;
        assert_eq!(reader.await.unwrap().unwrap(), FILE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_request_for_the_rest_is_kept_beside_the_next() {
    let server = mock([cut(), rest().after(secs(45))]);
    assert_eq!(download(&server, get()).await.unwrap(), FILE);
    assert_eq!((server.times(), server.elapsed()), (vec![0, 0, 30_000], secs(45)));
}

#[tokio::test(start_paused = true)]
async fn a_file_that_is_already_whole_is_not_fetched_again() {
    let whole = || status(416).header("content-range", "bytes */10");
    for (script, expected) in [
        (vec![whole().header("etag", V1)], (206, "")),
        (vec![whole(), part("bytes 9-9/10", [data("9")])], (206, "")),
        (vec![whole(), file([data(FILE)]).header("etag", "\"v2\"")], (200, FILE)),
    ] {
        let (requests, server) = (script.len(), mock(script));
        let request = with(get(), ResumeFrom::new(10, V1.try_into().unwrap()));
        let response = ResumeLayer::default().layer(server.clone()).oneshot(request).await.unwrap();
        assert_eq!((response.status().as_u16(), &*text(response.into_body()).await), expected);
        assert_eq!(server.sent(), requests);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stall_timeout_is_exact_and_drops_the_silent_response() {
    let paused = file([data("0123"), Piece::Pause(secs(8)), data("xxxxxx")]).header("etag", V1);
    let server = mock([paused, rest().after(secs(4))]);
    let layer = ResumeLayer::default().stall_timeout(secs(5));
    let response = layer.layer(server.clone()).oneshot(get()).await.unwrap();
    assert_eq!((text(response.into_body()).await.as_str(), server.times()), (FILE, vec![0, 5000]));
}

#[tokio::test(start_paused = true)]
async fn a_stall_counts_from_the_last_byte_even_one_that_the_caller_has_had() {
    let slowly = FILE.bytes().flat_map(|byte| [Piece::Pause(secs(20)), data(vec![byte])]);
    let server = mock([cut(), file(Vec::from_iter(slowly)).header("etag", V1)]);
    assert_eq!((download(&server, get()).await.unwrap(), server.sent()), (FILE.into(), 2));
}

#[tokio::test(start_paused = true)]
async fn only_a_get_whose_body_can_be_sent_again_is_resumed_or_gone_on_from() {
    let stream = request(Method::GET, "http://a.test/", streamed([data("query")]));
    for request in [post(), put(Body::empty()), stream] {
        let (server, held) = (mock([cut(), rest()]), ResumeFrom::new(4, V1.parse().unwrap()));
        download(&server, with(request, held)).await.unwrap_err();
        assert_eq!(server.headers("range"), [""]);
    }
}

#[tokio::test(start_paused = true)]
async fn held_bytes_need_a_strong_validator_which_may_be_a_date() {
    const DATE: &str = "Wed, 21 Oct 2015 07:28:00 GMT";
    for (offset, validator, range) in [(4, DATE, "bytes=4-"), (4, "W/\"v1\"", ""), (0, V1, "")] {
        let rest = bare_part("bytes 4-9/10", [data("456789")]).header("last-modified", DATE);
        let server = mock([if range.is_empty() { file([data(FILE)]) } else { rest }]);
        let held = ResumeFrom::new(offset, validator.parse().unwrap());
        let got = download(&server, with(get(), held)).await.unwrap();
        assert_eq!(server.headers("range"), [range]);
        assert_eq!(got, if range.is_empty() { FILE } else { "456789" });
    }
}

#[tokio::test(start_paused = true)]
async fn the_head_of_the_rest_describes_all_of_it() {
    for (offset, first, range) in [
        (4, part("bytes 2-5/10", [data("2345")]), "bytes 4-9/10"),
        (10, status(416).header("content-range", "bytes */10").header("etag", V1), "bytes */10"),
    ] {
        let request = with(get(), ResumeFrom::new(offset, V1.parse().unwrap()));
        let response = ResumeLayer::default().layer(mock([first])).oneshot(request).await.unwrap();
        assert_eq!(response.headers()["content-range"], range);
    }
}

#[tokio::test(start_paused = true)]
async fn held_bytes_are_not_the_whole_file_if_a_416_gives_another_length() {
    let shorter = status(416).header("content-range", "bytes */8").header("etag", V1);
    let server = mock([shorter, file([data(FILE)])]);
    let request = with(get(), ResumeFrom::new(12, V1.parse().unwrap()));
    assert_eq!(download(&server, request).await.unwrap(), FILE);
}

#[tokio::test(start_paused = true)]
async fn a_whole_file_in_answer_must_show_its_version_and_coding() {
    let dated = |pieces: Vec<Piece>| {
        file(pieces)
            .header("last-modified", "Wed, 21 Oct 2015 07:28:00 GMT")
            .header("date", "Thu, 22 Oct 2015 07:28:00 GMT")
    };
    for script in [
        [dated(vec![data("0123"), CUT]), file([data("xxxxxxxxxx")])],
        [cut().header("content-encoding", "gzip"), file([data("xxxxxxxxxx")]).header("etag", V1)],
    ] {
        download(&mock(script), get()).await.unwrap_err();
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_holds_more_than_the_callers_range_is_cut_to_it() {
    let server =
        mock([part("bytes 2-6/10", [data("23"), CUT]), file([data(FILE)]).header("etag", V1)]);
    assert_eq!(download(&server, with_header(get(), "range", "bytes=2-6")).await.unwrap(), "23456");
}

#[tokio::test(start_paused = true)]
async fn a_long_run_of_bytes_that_the_caller_has_had_is_skipped() {
    let (all, head) =
        (pattern(5000), || status(200).header("content-length", "5000").header("etag", V1));
    let bytewise = Vec::from_iter(all.iter().map(|&byte| data(vec![byte])));
    let server = mock([head().body([data(all.slice(..4000)), CUT]), head().body(bytewise)]);
    assert_eq!((download(&server, get()).await.unwrap(), server.elapsed()), (all, Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn parts_of_a_fair_size_are_asked_for_without_a_wait() {
    let (all, size) = (pattern(20 << 16), 1 << 16);
    let parts = (0..20).map(|n| {
        part(
            &format!("bytes {}-{}/{}", n * size, 20 * size - 1, 20 * size),
            [data(all.slice(n * size..(n + 1) * size)), CUT],
        )
    });
    let server = mock(parts);
    assert_eq!((download(&server, get()).await.unwrap(), server.elapsed()), (all, Duration::ZERO));
}
