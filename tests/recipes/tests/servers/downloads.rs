//! Downloads from nginx and the S3 server: over hyper with the `download` example, and over reqwest.

use std::{fs, path::Path, time::Duration};

use aws_sdk_s3::presigning::PresigningConfig;
use reqwest_middleware::ClientBuilder;
use tokio::time::sleep;
use tower_http_retry::{ResumeLayer, RetryLayer};

use crate::support::*;

const MIB: usize = 1 << 20;

async fn download(url: &str, file: &Path) -> (bool, String) {
    let output = example("download").arg(url).arg(file).output().await.unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

/// Both clients get exactly `original`, and the example leaves nothing else. Gives its resumes.
async fn both_clients_get(url: &str, original: &[u8]) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    let client = ClientBuilder::new(reqwest())
        .with_init(ResumeLayer::default())
        .with(RetryLayer::default())
        .build();
    let by_reqwest = async { client.get(url).send().await.unwrap().bytes().await.unwrap() };
    let ((succeeded, stderr), bytes) = tokio::join!(download(url, &file), by_reqwest);
    assert!(succeeded, "{stderr}");
    assert!(fs::read(file).unwrap() == original && bytes == original);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    stderr.matches("resuming at byte").count()
}

#[tokio::test]
async fn a_link_that_is_cut_again_and_again_is_survived() {
    let nginx = Nginx::new("").await;
    let original = publish(&nginx.file("big"), 64 * MIB, 100);
    let url = link(nginx.port, |n| Fault::CutAfter([3_000_001, 100, 1_234_567][n % 3])).await;
    assert!(both_clients_get(&(url + "/big"), &original).await >= 20);
}

#[tokio::test]
async fn a_restart_of_nginx_is_survived() {
    let mut nginx = Nginx::new("limit_rate 4m;").await;
    let (original, url) = (publish(&nginx.file("big"), 20 * MIB, 100), nginx.url("big"));
    let restart = async {
        sleep(Duration::from_secs(2)).await;
        nginx.kill().await;
        sleep(Duration::from_secs(3)).await;
        nginx.start().await;
    };
    let (resumes, ()) = tokio::join!(both_clients_get(&url, &original), restart);
    assert!(resumes > 1 && nginx.answered(206) == 2);
}

#[tokio::test]
async fn a_presigned_url_is_resumed() {
    let (direct, original) =
        (s3_client(format!("http://127.0.0.1:{}", s3_port())), random_bytes(8 * MIB));
    direct.create_bucket().bucket("downloads").send().await.unwrap();
    direct
        .put_object()
        .bucket("downloads")
        .key("big")
        .body(original.clone().into())
        .send()
        .await
        .unwrap();
    let cutting = s3_client(link(s3_port(), |_| Fault::CutAfter(1_500_000)).await);
    let lifetime = PresigningConfig::expires_in(Duration::from_secs(300)).unwrap();
    let signed =
        cutting.get_object().bucket("downloads").key("big").presigned(lifetime).await.unwrap();
    assert!(both_clients_get(signed.uri(), &original).await >= 5);
}

#[tokio::test]
async fn a_killed_download_fetches_only_the_rest_unless_the_file_has_changed() {
    for changed in [false, true] {
        let (nginx, folder) = (Nginx::new("limit_rate 4m;").await, tempfile::tempdir().unwrap());
        let (mut original, file) =
            (publish(&nginx.file("big"), 12 * MIB, 100), folder.path().join("file"));
        let mut first = example("download").arg(nginx.url("big")).arg(&file).spawn().unwrap();
        let held = || fs::metadata(folder.path().join(".file.part")).map_or(0, |part| part.len());
        for _ in (0..1000).take_while(|_| held() < MIB as u64) {
            sleep(Duration::from_millis(10)).await;
        }
        let (succeeded, stderr) = download(&nginx.url("big"), &file).await;
        assert!(!succeeded && stderr.contains("another download is writing it"), "{stderr}");
        first.kill().await.unwrap();
        let expected = format!("going on from byte {}", held());
        if changed {
            original = publish(&nginx.file("big"), 12 * MIB, 50);
        }

        let (succeeded, stderr) = download(&nginx.url("big"), &file).await;
        assert!(succeeded && stderr.contains(&expected) != changed, "{stderr}");
        assert!(fs::read(&file).unwrap() == original);
        assert_eq!(
            (nginx.answered(206), fs::read_dir(&folder).unwrap().count()),
            (usize::from(!changed), 1)
        );
    }
}

#[tokio::test]
async fn a_file_that_is_replaced_in_mid_download_is_an_error_that_harms_nothing() {
    let (nginx, folder) = (Nginx::new("").await, tempfile::tempdir().unwrap());
    let changing = nginx.file("changing");
    publish(&changing, 8 * MIB, 100);
    let url = link(nginx.port, move |n| {
        if n == 2 {
            publish(&changing, 8 * MIB, 50);
        }
        Fault::CutAfter(1_000_000)
    });
    let file = folder.path().join("file");
    fs::write(&file, "precious").unwrap();
    let (succeeded, stderr) = download(&(url.await + "/changing"), &file).await;
    assert!(!succeeded && stderr.contains("the file changed on the server"), "{stderr}");
    assert_eq!(
        (fs::read_to_string(file).unwrap().as_str(), fs::read_dir(&folder).unwrap().count()),
        ("precious", 1)
    );
}

#[tokio::test]
async fn mirrors_are_passed_over_until_one_gives_the_whole_file() {
    let (nginx, folder) = (Nginx::new("").await, tempfile::tempdir().unwrap());
    fs::create_dir(nginx.file("pub")).unwrap();
    publish(&nginx.file("old.iso"), 4 * MIB, 100);
    let (original, file) =
        (publish(&nginx.file("pub/new.iso"), 4 * MIB, 50), folder.path().join("file"));
    let dying = link(nginx.port, |n| Fault::CutAfter(if n == 0 { 1_000_000 } else { 0 })).await;
    let mirrors = [nginx.url("missing.iso"), dying + "/old.iso", nginx.url("pub/new.iso")];
    let output = example("download").args(mirrors).arg(&file).output().await.unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && stderr.contains("starting over"), "{stderr}");
    assert!(fs::read(file).unwrap() == original);
}
