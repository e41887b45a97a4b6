//! Downloads a file, and resumes when the connection is cut or the program is run again.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use bytes::Bytes;
use clap::Parser;
use http::{HeaderValue, Request, StatusCode, Uri};
use http_body::Body;
use http_body_util::{BodyExt, Empty};
use indicatif::{ProgressBar, ProgressStyle};
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http_retry::{
    DefaultPolicy, Endpoints, Policy, ResumeFrom, ResumeLayer, RetryError, RetryLayer,
};

mod common;

/// Downloads URL to FILE. FILE is created or replaced only once the download is whole.
///
/// If it is interrupted, run it again and it fetches only the rest. Given several mirrors, it
/// stays with one while that works, and starts over if the next has another version.
#[derive(Parser)]
struct Args {
    /// The file's http or https URL at each mirror, best first
    #[arg(required = true)]
    url: Vec<String>,
    /// Where to put the download
    file: PathBuf,
}

#[tokio::main]
async fn main() -> ExitCode {
    common::exit_code(run(Args::parse()).await)
}

async fn run(Args { url, file }: Args) -> Result<(), BoxError> {
    let urls = url.iter().map(|url| common::url(url)).collect::<Result<Vec<_>, _>>()?;
    let mut retry = RetryLayer::default();
    if urls.len() > 1 {
        // Each whole path is a prefix, so the mirrors need have nothing in common.
        retry = retry
            .endpoints(Endpoints::in_order(&urls)?)
            .retries(urls.len() as u32 + 2)
            .retry_if(|attempt| match attempt.status() {
                Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND | StatusCode::GONE) => true,
                _ => DefaultPolicy::default().classify(attempt).is_transient(),
            });
    }
    let cannot_write =
        |why: &dyn std::fmt::Display| format!("cannot write {}: {why}", file.display());
    if file.exists() && !file.is_file() {
        return Err(cannot_write(&"it is not a regular file").into());
    }
    let partial = Partial::beside(&file, &urls);
    let opened = File::options().create(true).append(true).open(&partial.bytes);
    let mut lock = fd_lock::RwLock::new(opened.map_err(|error| cannot_write(&error.kind()))?);
    let mut bytes =
        lock.try_write().map_err(|_| cannot_write(&"another download is writing it"))?;

    let bar = ProgressBar::no_length();
    let downloads = async {
        for _ in 1..urls.len() {
            match download(&urls[0], &retry, &partial, &mut bytes, &bar).await {
                Err(error) if partial.validator().is_none() && bytes.metadata()?.len() > 0 => {
                    bar.suspend(|| eprintln!("starting over: {error}"));
                    bytes.set_len(0)?;
                }
                result => return result,
            }
        }
        download(&urls[0], &retry, &partial, &mut bytes, &bar).await
    };
    let result = tokio::select! {
        result = downloads => result,
        _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
    };
    bar.finish_and_clear();
    if let Ok(resumes) = result {
        bytes.sync_all()?;
        if let Ok(existing) = file.metadata() {
            bytes.set_permissions(existing.permissions())?;
        }
        fs::rename(&partial.bytes, &file)?;
        println!("{}: {} bytes, resumed {resumes} times", file.display(), bar.position());
    } else if partial.validator().is_some() && bytes.metadata()?.len() > 0 {
        return result.map(drop).map_err(|error| format!("{error}\nrun it again to go on").into());
    }
    _ = (fs::remove_file(&partial.bytes), partial.set_validator(None));
    result.map(drop)
}

/// Appends what is missing to `bytes`, and gives the number of resumes.
async fn download(
    url: &Uri,
    retry: &RetryLayer,
    partial: &Partial,
    bytes: &mut File,
    bar: &ProgressBar,
) -> Result<u32, BoxError> {
    let (mut request, mut held) = (Request::get(url), bytes.metadata()?.len());
    if let Some(validator) = partial.validator() {
        request = request.extension(ResumeFrom::new(held, validator));
    }
    let lines = bar.clone();
    let resume = ResumeLayer::default().on_resume(move |offset, cause| {
        lines.suspend(|| eprintln!("resuming at byte {offset}: {cause}"));
    });
    let client = ServiceBuilder::new()
        .layer(resume)
        .layer(retry)
        // Below the group, so that a relative redirect stays at the mirror that gave it.
        .layer(FollowRedirectLayer::new())
        .service(common::client()?);
    let (head, mut body) = client.oneshot(request.body(Empty::<Bytes>::new())?).await?.into_parts();

    let delimited =
        head.version >= http::Version::HTTP_2 || head.headers.contains_key("transfer-encoding");
    match head.status {
        StatusCode::PARTIAL_CONTENT if held > 0 && partial.validator().is_some() => {
            eprintln!("going on from byte {held}")
        }
        StatusCode::OK if body.size_hint().exact().is_some() || delimited => {
            // In this order, the bytes never belong to another version than the validator says.
            bytes.set_len(0)?;
            partial.set_validator(ResumeFrom::validator(&head.headers))?;
            held = 0;
        }
        StatusCode::OK => {
            return Err(
                "the server gives no length, so a cut download could not be told from a whole one"
                    .into(),
            );
        }
        status => return Err(format!("the server answered {status}").into()),
    }

    bar.set_style(ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    )?);
    body.size_hint().exact().into_iter().for_each(|rest| bar.set_length(held + rest));
    bar.set_position(held);
    bar.reset_eta();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| {
            // Unless the server just could not be reached, these bytes lead nowhere.
            if RetryError::find(&*error).is_none() {
                _ = partial.set_validator(None);
            }
            common::body_error(error)
        })?;
        if let Some(data) = frame.data_ref() {
            bytes.write_all(data)?;
            bar.inc(data.len() as u64);
        }
    }
    Ok(body.resumes())
}

/// The hidden files of an unfinished download. They are beside it, so that the rename is atomic.
struct Partial {
    bytes: PathBuf,
    /// It holds `source`, and then the validator of the bytes.
    note: PathBuf,
    /// A hash, since the URL may hold a secret.
    source: String,
}

impl Partial {
    fn beside(file: &Path, urls: &[Uri]) -> Self {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let [bytes, note] =
            ["part", "part-of"].map(|kind| file.with_file_name(format!(".{name}.{kind}")));
        let mut hasher = DefaultHasher::new();
        Uri::hash_slice(urls, &mut hasher);
        Self { bytes, note, source: format!("{:016x} ", hasher.finish()) }
    }

    fn validator(&self) -> Option<HeaderValue> {
        fs::read(&self.note).ok()?.strip_prefix(self.source.as_bytes())?.try_into().ok()
    }

    fn set_validator(&self, validator: Option<HeaderValue>) -> io::Result<()> {
        match validator {
            Some(validator) => {
                fs::write(&self.note, [self.source.as_bytes(), validator.as_bytes()].concat())
            }
            None if self.note.exists() => fs::remove_file(&self.note),
            None => Ok(()),
        }
    }
}
