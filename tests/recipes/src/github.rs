//! octocrab. A client that starts from `new_empty` has no retries of its own.

use http::{HeaderValue, Request, Uri, header::USER_AGENT};
use hyper_util::client::legacy::{Client, connect::Connect};
use octocrab::{
    AuthState, OctoBody, Octocrab, OctocrabBuilder,
    service::middleware::{base_uri::BaseUriLayer, extra_headers::ExtraHeadersLayer},
};
use tower::{Layer, ServiceExt};
use tower_http_retry::{ReplayBody, RetryLayer};

/// GitHub refuses a request with no `User-Agent`, so `agent` names your program.
pub fn client<C>(
    http: Client<C, ReplayBody>,
    base: Uri,
    agent: HeaderValue,
    auth: AuthState,
) -> Octocrab
where
    C: Connect + Clone + Send + Sync + 'static,
{
    let retry = RetryLayer::default().throttle().return_last_response().layer(http);
    let service = retry.map_request(|request: Request<OctoBody>| request.map(ReplayBody::new));
    let agent = ExtraHeadersLayer::new(vec![(USER_AGENT, agent)].into());
    let builder = OctocrabBuilder::new_empty().with_service(service).with_layer(&agent);
    let Ok(client) = builder.with_layer(&BaseUriLayer::new(base)).with_auth(auth).build();
    client
}
