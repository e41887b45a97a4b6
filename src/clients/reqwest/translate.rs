//! Between reqwest's requests and responses and `http`'s, with nothing lost.

use std::time::Duration;

use http::{Extensions, Request, Uri};
use reqwest::{Body, Response, ResponseBuilderExt, Url};
use tower::BoxError;

use crate::{
    call::{Inspect, Reply},
    policy::{Outcome, ResponseHead},
    settings::RetryOptions,
};

/// Turns the attempts of one request back into reqwest's requests.
#[derive(Clone)]
pub(super) struct Translator {
    /// The caller's own URL, which spares the first attempt a parse.
    url: Option<Url>,
    has_body: bool,
    pub(super) timeout: Option<Duration>,
}

impl Translator {
    /// `shared` are a middleware chain's extensions, which the request then has as well as its own.
    #[inline(always)]
    pub(super) fn new(
        request: reqwest::Request,
        shared: &Extensions,
    ) -> reqwest::Result<(Request<Body>, Self)> {
        let (url, has_body) = (request.url().clone(), request.body().is_some());
        let timeout = request.timeout().copied();
        // This is the only way to reach a request's own extensions.
        let mut request = Request::try_from(request)?;
        if !shared.is_empty() {
            let options = RetryOptions::of(shared).or(RetryOptions::of(request.extensions()));
            request.extensions_mut().extend(shared.clone());
            if options != RetryOptions::new() {
                request.extensions_mut().insert(options);
            }
        }
        Ok((request, Self { url: Some(url), has_body, timeout }))
    }

    #[inline(always)]
    pub(super) fn translate(
        &mut self,
        request: Request<Body>,
    ) -> reqwest::Result<reqwest::Request> {
        let url = self.url.take().filter(|url| is_same(url, request.uri()));
        let mut translated = match url {
            Some(url) if request.extensions().is_empty() => {
                let (head, body) = request.into_parts();
                let mut translated = reqwest::Request::new(head.method, url);
                (*translated.version_mut(), *translated.headers_mut()) =
                    (head.version, head.headers);
                *translated.body_mut() = Some(body);
                translated
            }
            _ => request.try_into()?,
        };
        translated.body_mut().take_if(|_| !self.has_body);
        Ok(translated)
    }
}

/// A first attempt's URI differs from the caller's URL in its origin or prefix, if at all.
fn is_same(url: &Url, uri: &Uri) -> bool {
    uri.scheme_str() == Some(url.scheme())
        && uri.authority().map(|a| a.as_str()) == Some(url.authority())
        && uri.path() == url.path()
}

/// The URL travels in the extensions, where reqwest looks for it on the way back.
pub(super) fn to_http(response: Response) -> http::Response<Body> {
    let mut with_url = http::Response::builder().url(response.url().clone());
    let mut response = http::Response::from(response);
    response
        .extensions_mut()
        .extend(with_url.extensions_mut().map(std::mem::take).unwrap_or_default());
    response
}

/// Unwraps reqwest's own error, and drops its URL, which may hold a secret.
pub(super) fn without_url(error: BoxError) -> BoxError {
    let error = match error.downcast().map(|error| *error) {
        Ok(reqwest_middleware::Error::Reqwest(error)) => error.into(),
        Ok(reqwest_middleware::Error::Middleware(error)) => {
            error.reallocate_into_boxed_dyn_error_without_backtrace()
        }
        Err(error) => error,
    };
    error
        .downcast::<reqwest::Error>()
        .map_or_else(|other| other, |error| error.without_url().into())
}

impl Inspect for Response {
    #[inline]
    fn outcome(&self) -> Outcome<'_> {
        Outcome::Response(ResponseHead {
            status: self.status(),
            version: self.version(),
            headers: self.headers(),
            extensions: self.extensions(),
        })
    }

    #[inline]
    fn answered_by(&self) -> Option<&str> {
        Some(self.url().as_str())
    }

    fn attach(&mut self, extension: impl Clone + Send + Sync + 'static) {
        self.extensions_mut().insert(extension);
    }
}

impl Reply for Response {
    type Body = Body;

    fn discard(self) -> http::Response<Body> {
        self.into()
    }
}
