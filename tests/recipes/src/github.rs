//! octocrab. A client that starts from `new_empty` has no retries of its own.

use http::{Request, Uri};
use hyper_util::client::legacy::{Client, connect::Connect};
use octocrab::{
    AuthState, OctoBody, Octocrab, OctocrabBuilder, service::middleware::base_uri::BaseUriLayer,
};
use tower::{Layer, ServiceExt};
use tower_http_retry::{ReplayBody, RetryLayer};

/// GitHub also wants a `User-Agent`, which octocrab's `ExtraHeadersLayer` adds.
pub fn client<C>(http: Client<C, ReplayBody>, base: Uri, auth: AuthState) -> Octocrab
where
    C: Connect + Clone + Send + Sync + 'static,
{
    let retry = RetryLayer::default().throttle().return_last_response().layer(http);
    let service = retry.map_request(|request: Request<OctoBody>| request.map(ReplayBody::new));
    let builder = OctocrabBuilder::new_empty().with_service(service);
    let Ok(client) = builder.with_layer(&BaseUriLayer::new(base)).with_auth(auth).build();
    client
}
