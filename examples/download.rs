//! Downloads a file, and resumes whenever the connection is cut.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use bytes::Bytes;
use clap::Parser;
use http::{Request, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Empty};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::io::AsyncWriteExt;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http_retry::{ResumeLayer, RetryLayer};

mod common;

/// Downloads URL to FILE. FILE is created or replaced only once the download is whole.
#[derive(Parser)]
struct Args {
    /// An http or https URL
    url: String,
    /// Where to put the download
    file: PathBuf,
}

#[tokio::main]
async fn main() -> ExitCode {
    let (args, bar) = (Args::parse(), ProgressBar::no_length());
    // Dropping the download deletes its temporary file.
    let result = tokio::select! {
        result = download(&args, &bar) => result,
        _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
    };
    bar.finish_and_clear();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

async fn download(Args { url, file }: &Args, bar: &ProgressBar) -> Result<(), BoxError> {
    let request = Request::get(common::url(url)?).body(Empty::<Bytes>::new())?;
    if file.exists() && !file.is_file() {
        return Err(format!("cannot write {}: it is not a regular file", file.display()).into());
    }
    // In the same folder, so that the rename is atomic, and with an ordinary file's permissions.
    let (partial, partial_path) = tempfile::Builder::new()
        .suffix(".part")
        .make_in(file.parent().unwrap_or(Path::new(".")), |path| std::fs::File::create_new(path))
        .map_err(|error| format!("cannot write {}: {}", file.display(), error.kind()))?
        .into_parts();
    let mut partial =
        tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(partial));

    let lines = bar.clone();
    let resume = ResumeLayer::default().on_resume(move |offset, cause| {
        lines.suspend(|| eprintln!("resuming at byte {offset}: {cause}"));
    });
    let client = ServiceBuilder::new()
        .layer(FollowRedirectLayer::new())
        .layer(resume)
        .layer(RetryLayer::default())
        .service(common::client()?);
    let response = client.oneshot(request).await?;
    if response.status() != StatusCode::OK {
        return Err(format!("the server answered {}", response.status()).into());
    }
    let delimited = response.version() >= http::Version::HTTP_2
        || response.headers().contains_key("transfer-encoding");
    let mut body = response.into_body();
    match body.size_hint().exact() {
        Some(length) => bar.set_length(length),
        None if delimited => {}
        None => {
            return Err(
                "the server gives no length, so a cut download could not be told from a whole one"
                    .into(),
            );
        }
    }

    bar.set_style(ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?);
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame.map_err(common::body_error)?.into_data() {
            partial.write_all(&data).await?;
            bar.inc(data.len() as u64);
        }
    }
    partial.flush().await?;
    partial.get_ref().sync_all().await?;
    if let Ok(existing) = file.metadata() {
        partial.get_ref().set_permissions(existing.permissions()).await?;
    }
    partial_path.persist(file)?;
    bar.finish_and_clear();
    println!("{}: {} bytes, resumed {} times", file.display(), bar.position(), body.resumes());
    Ok(())
}
