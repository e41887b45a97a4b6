//! The layers in a reqwest-middleware chain.
//!
//! `handle` is written as `async_trait` would write it, but boxes only what it needs: an `async fn`
//! would also hold spare copies of the request.

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture, lock::Mutex};
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{
    ClientBuilder, ClientWithMiddleware, Error, Middleware, Next, RequestBuilder,
    RequestInitialiser,
};
use tower::{BoxError, service_fn};

use super::{Attempts, Translated, buffer, resume, retry, translate::Translator};
use crate::{
    buffer::BufferResponseLayer, call::ResendCount, hedge::HedgeLayer, layer::RetryLayer,
    policy::Policy, resume::ResumeLayer,
};

type Handled<'a> = BoxFuture<'a, Result<Response, Error>>;

macro_rules! handle {
    (|$layer:ident, $request:ident, $extensions:ident, $next:pat_param| $future:expr) => {
        fn handle<'layer: 'call, 'extensions: 'call, 'next: 'call, 'call>(
            &'layer self,
            $request: Request,
            $extensions: &'extensions mut Extensions,
            $next: Next<'next>,
        ) -> Handled<'call> {
            let $layer = self;
            Box::pin($future)
        }
    };
}

/// Pass [`RetryOptions`](crate::RetryOptions) with `with_extension`, and get the error back with
/// [`RetryError::find`](crate::RetryError::find).
/// A request's own `timeout` becomes its attempt timeout.
impl<P: Policy + Send + Sync + 'static> Middleware for RetryLayer<P> {
    handle!(|layer, request, extensions, next| {
        let (translated, shared) = translate(request, extensions, next);
        retry(&layer.setup, translated, true)
            .map(move |result| result.map(|won| adopt(won, &shared)).map_err(Error::middleware))
    });
}

/// Add it after the [`RetryLayer`].
impl Middleware for HedgeLayer {
    handle!(|layer, request, extensions, next| {
        let (translated, shared) = translate(request, extensions, next);
        async move {
            let (request, _, mut chain) = translated?;
            let won = layer.send(&mut chain, request).await.map_err(unbox)?;
            Ok(adopt(won, &shared))
        }
    });
}

/// Add it last.
impl Middleware for BufferResponseLayer {
    handle!(|layer, request, extensions, next| {
        buffer(*layer, request.method().clone(), next.run(request, extensions).err_into())
            .map_err(unbox)
    });
}

/// Add it with `with_init`, and it runs before all middleware.
///
/// It cannot be added with `with`: a middleware loses its chain when it returns the response, and a
/// download needs the chain for as long as its body is read. `ClientWithMiddleware::execute` skips
/// initialisers, so for that wrap the client in the layer instead.
impl RequestInitialiser for ResumeLayer {
    fn init(&self, mut builder: RequestBuilder) -> RequestBuilder {
        let Some((client, Ok(request))) = builder.try_clone().map(RequestBuilder::build_split)
        else {
            return builder;
        };
        let outer = ClientBuilder::new(client.as_ref().clone());
        let outer = outer.with(Resuming { layer: self.clone(), client }).build();
        let mut resuming = RequestBuilder::from_parts(outer, request);
        *resuming.extensions() = std::mem::take(builder.extensions());
        resuming
    }
}

/// The whole of a chain, which sends everything through the user's own client.
struct Resuming {
    layer: ResumeLayer,
    client: ClientWithMiddleware,
}

impl Middleware for Resuming {
    handle!(|resuming, request, extensions, _| {
        let (client, shared) = (resuming.client.clone(), extensions.clone());
        let translated = Translator::new(request, extensions).map(|(request, mut translator)| {
            let service = service_fn(move |request| {
                let (request, client, mut shared) =
                    (translator.translate(request), client.clone(), shared.clone());
                async move { Ok(client.execute_with_extensions(request?, &mut shared).await?) }
            });
            (request, None, service)
        });
        resume(resuming.layer.clone(), translated).map_err(unbox)
    });
}

/// The chain's extensions. An attempt borrows them for as long as it lives.
type Shared<'a> = Arc<Mutex<&'a mut Extensions>>;

/// On the response of an attempt that ran beside another, and so wrote to extensions of its own.
#[derive(Clone)]
struct OwnExtensions(Extensions);

/// The request with the rest of the chain as a service, and the chain's extensions.
#[inline(always)]
fn translate<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> (Translated<impl Attempts + 'a>, Shared<'a>) {
    let (translated, shared) =
        (Translator::new(request, extensions), Arc::new(Mutex::new(extensions)));
    let lent = shared.clone();
    let translated = translated.map(|(request, mut translator)| {
        let timeout = translator.timeout;
        let service = service_fn(move |request: http::Request<reqwest::Body>| {
            let mut lent = lent.try_lock_owned().ok_or_else(|| request.extensions().clone());
            let resends = request.extensions().get::<ResendCount>().copied();
            let (request, next) = (translator.translate(request), next.clone());
            async move {
                let extensions = lent.as_mut().map_or_else(|own| own, |lent| &mut ***lent);
                match resends {
                    Some(resends) => extensions.insert(resends),
                    None => extensions.remove(),
                };
                let mut response = next.run(request?, extensions).await?;
                if let Err(own) = lent {
                    response.extensions_mut().insert(OwnExtensions(own));
                }
                Ok(response)
            }
        });
        (request, timeout, service)
    });
    (translated, shared)
}

/// Makes the chain's extensions those of the attempt that `won`.
#[inline]
fn adopt(mut won: Response, shared: &Shared<'_>) -> Response {
    if let Some(OwnExtensions(own)) = won.extensions_mut().remove()
        && let Some(mut shared) = shared.try_lock()
    {
        **shared = own;
    }
    won
}

/// Gives an error from below its own type back.
fn unbox(error: BoxError) -> Error {
    let error = error.downcast::<reqwest::Error>().map(|error| Error::Reqwest(*error));
    let error = error.or_else(|error| error.downcast::<Error>().map(|error| *error));
    error.unwrap_or_else(|error| Error::Middleware(anyhow::Error::from_boxed(error)))
}
