//! The layers in a reqwest-middleware chain.
//!
//! `handle` is written as `async_trait` would write it, but boxes only what it needs: an `async fn`
//! would also hold spare copies of the request.

use std::sync::Arc;

use futures_util::{TryFutureExt, future::BoxFuture, lock::Mutex};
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
        retry(&layer.setup, translate(request, extensions, next), true).map_err(Error::middleware)
    });
}

/// Add it after the [`RetryLayer`].
impl Middleware for HedgeLayer {
    handle!(|layer, request, extensions, next| {
        let translated = translate(request, extensions, next);
        async move {
            let (request, _, mut chain) = translated?;
            layer.send(&mut chain, request).await.map_err(unbox)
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

/// The request, and the rest of the chain as a service.
#[inline(always)]
fn translate<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> Translated<impl Attempts + 'a> {
    let (request, mut translator) = Translator::new(request, extensions)?;
    let (timeout, shared) = (translator.timeout, Arc::new(Mutex::new(extensions)));
    let service = service_fn(move |request: http::Request<reqwest::Body>| {
        // Each attempt borrows the extensions for as long as it lives. A hedge beside it gets a copy.
        let mut shared = shared.try_lock_owned().ok_or_else(|| request.extensions().clone());
        let resends = request.extensions().get::<ResendCount>().copied();
        let (request, next) = (translator.translate(request), next.clone());
        async move {
            let extensions = shared.as_mut().map_or_else(|copy| copy, |shared| &mut ***shared);
            match resends {
                Some(resends) => extensions.insert(resends),
                None => extensions.remove(),
            };
            Ok(next.run(request?, extensions).await?)
        }
    });
    Ok((request, timeout, service))
}

/// Gives an error from below its own type back.
fn unbox(error: BoxError) -> Error {
    let error = error.downcast::<reqwest::Error>().map(|error| Error::Reqwest(*error));
    let error = error.or_else(|error| error.downcast::<Error>().map(|error| *error));
    error.unwrap_or_else(|error| Error::Middleware(anyhow::Error::from_boxed(error)))
}
